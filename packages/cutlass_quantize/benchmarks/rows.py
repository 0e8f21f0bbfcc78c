"""bf16 in and out, e4m3 between, with fast accumulation."""

from functools import partial

import torch
from torch import Tensor

from oprack.bench import Race, Row, find_peer
from oprack.cutlass_quantize import f8f8bf16_rowwise, quantize_fp8_per_row

GENAI = "fbgemm_gpu.experimental.gen_ai"


def torch_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = (x.abs().amax(1).float() / 448).clamp(min=1 / (512 * 448))
    return (x / scale[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def torch_gemm(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    if not x.is_cuda:
        return (x.float() @ w.float().T * x_scale[:, None] * w_scale).bfloat16()
    return torch._scaled_mm(
        x, w.T, x_scale[:, None], w_scale[None], out_dtype=torch.bfloat16, use_fast_accum=True
    )


def quantize(m: int, k: int, device: str) -> Race:
    return Race(
        inputs=lambda: (torch.randn(m, k, dtype=torch.bfloat16, device=device),),
        sides={
            "oprack": quantize_fp8_per_row,
            "fbgemm": find_peer(GENAI) and torch.ops.fbgemm.quantize_fp8_per_row,
            "torch": torch.compile(torch_quantize, dynamic=False),
        },
        floor_bytes=m * k * 3 + m * 4,
        tolerance=1e-2,  # The rivals' inexact divisions round some ties the other way.
    )


def gemm(m: int, n: int, k: int, device: str) -> Race:
    def inputs() -> tuple[Tensor, ...]:
        (x, x_scale), (w, w_scale) = (
            quantize_fp8_per_row(torch.randn(rows, k, dtype=torch.bfloat16, device=device))
            for rows in (m, n)
        )
        return x, w, x_scale, w_scale

    return Race(
        inputs=inputs,
        sides={
            "oprack": f8f8bf16_rowwise,
            "fbgemm": find_peer(GENAI) and torch.ops.fbgemm.f8f8bf16_rowwise,
            "torch": torch_gemm,
        },
        floor_bytes=(m + n) * (k + 4) + m * n * 2,
        flops=2 * m * n * k,
        tolerance=1e-2,
    )


ROWS = [
    Row("quantize_fp8_per_row", f"M={m} K={k}", partial(quantize, m, k), small=m <= 16)
    for m, k in [(16, 8192), (16384, 8192), (65536, 1024)]
] + [
    Row("f8f8bf16_rowwise", f"M={m} N={n} K={k}", partial(gemm, m, n, k), small=n <= 1280)
    for m, n, k in [
        (1, 8192, 8192),
        (16, 8192, 8192),
        (16, 1280, 8192),
        (16, 4096, 4096),
        (64, 8192, 8192),
        (256, 8192, 8192),
        (1024, 4096, 4096),
        (4096, 8192, 8192),
        (4096, 4096, 14336),
    ]
]
