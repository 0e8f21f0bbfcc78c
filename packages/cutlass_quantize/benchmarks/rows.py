"""bf16 in and out, with fast accumulation where the op has it, and INT4 groups of 128."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from oprack import cutlass_quantize as ours
from oprack.bench import Race, Row, extra, find_peer, host_time, sides_of, size_of
from oprack.core.torch_internals import scaled_mm

GENAI = "fbgemm_gpu.experimental.gen_ai"
TRITON = "fbgemm_gpu.experimental.gemm.triton_gemm.fp8_gemm"
Sides = dict[str, Callable[..., Any] | None]

sides = partial(sides_of, ours, module=GENAI)


def normal(*shape: int, device: str) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def torch_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = (x.abs().amax(1).float() / 448).clamp(min=1 / (512 * 448))
    return (x / scale[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def torch_gemm(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, bias: None = None, fast: bool = True
) -> Tensor:
    if not x.is_cuda:
        return (x.float() @ w.float().T * x_scale[:, None] * w_scale).bfloat16()
    return scaled_mm(
        x, w.T, x_scale[:, None], w_scale[None], out_dtype=torch.bfloat16, use_fast_accum=fast
    )


def quantizer(of: Sides, inputs: Callable[[], tuple[Any, ...]], floor_bytes: int) -> Race:
    # The rivals' inexact divisions round some ties the other way.
    return Race(inputs, of, floor_bytes, tolerance=1e-2)


def quantize_rows(m: int, k: int, device: str) -> Race:
    of = sides("quantize_fp8_per_row") | {"torch": torch.compile(torch_quantize, dynamic=False)}
    return quantizer(of, lambda: (normal(m, k, device=device),), m * k * 3 + m * 4)


def quantize_other(op: str, m: int, k: int, device: str) -> Race:
    def inputs() -> tuple[Any, ...]:
        x, other = normal(2, m, k, device=device)
        arguments: dict[str, tuple[Any, ...]] = {
            "quantize_fp8_per_tensor_fixed_scale": (x, torch.full((1,), 0.01, device=device)),
            "per_tensor_quantize_i8": (x.flatten(), 0.03),
            "per_tensor_dynamic_quantize_i8": (x.flatten(),),
            "silu_mul_quantize_i8": (x, other, 0.03),
            "quantize_fp8_block": (x, 128, 128),
        }
        return arguments.get(op, (x,))

    if op in ("quantize_fp8_block", "quantize_fp8_group"):
        of: Sides = {"oprack": getattr(ours, op), "fbgemm": getattr(find_peer(TRITON), op, None)}
    else:
        of = sides(op)
    bytes_each = {"get_fp8_per_tensor_scale": 2, "silu_mul_quantize_i8": 5}.get(op, 3)
    return quantizer(of, inputs, m * k * bytes_each)


def rowwise(x: Tensor, w: Tensor) -> tuple[Any, ...]:
    (xq, x_scale), (wq, w_scale) = ours.quantize_fp8_per_row(x), ours.quantize_fp8_per_row(w)
    return xq, wq, x_scale, w_scale


def stacked(x: Tensor, w: Tensor) -> tuple[Any, ...]:
    """Each row goes to a random group."""
    sizes = torch.randint(len(w), (len(x),), device=x.device).bincount(minlength=len(w))
    *rest, w_scale = rowwise(x, w)
    return *rest, w_scale.view(w.shape[:2]), sizes


def tensorwise(x: Tensor, w: Tensor) -> tuple[Any, ...]:
    (xq, x_scale), (wq, w_scale) = ours.quantize_fp8_per_tensor(x), ours.quantize_fp8_per_tensor(w)
    return xq, wq, x_scale * w_scale


def blockwise(x: Tensor, w: Tensor) -> tuple[Any, ...]:
    (xq, x_scale), (wq, w_scale) = (ours.quantize_fp8_block(t, 128, 128) for t in (x, w))
    return xq, wq, x_scale, w_scale


def groupwise(x: Tensor, w: Tensor) -> tuple[Any, ...]:
    xq, x_scale = ours.quantize_fp8_group(x, k_major=False)
    wq, w_scale = ours.quantize_fp8_block(w, 128, 128, k_major=False)
    return xq, wq, x_scale, w_scale


def int8(x: Tensor, w: Tensor) -> tuple[Any, ...]:
    return ours.per_tensor_quantize_i8(x, 0.04), ours.per_tensor_quantize_i8(w, 0.04), 0.04**2


def bf16_int4(x: Tensor, w: Tensor) -> tuple[Any, ...]:
    q, scale, zero = ours.int4_row_quantize_zp(w)
    return x, ours.pack_int4(q), scale.bfloat16(), zero.bfloat16()


def fp8_int4(x: Tensor, w: Tensor) -> tuple[Any, ...]:
    (xq, x_scale), (_, packed, *groups) = ours.quantize_fp8_per_row(x), bf16_int4(x, w)
    return xq, packed, x_scale, *groups


OPERANDS: dict[str, Callable[[Tensor, Tensor], tuple[Any, ...]]] = {
    "f8f8bf16_rowwise": rowwise,
    "f8f8bf16_rowwise_batched": rowwise,
    "f8f8bf16_rowwise_grouped_stacked": stacked,
    "f8f8bf16": tensorwise,
    "f8f8bf16_blockwise": blockwise,
    "f8f8bf16_groupwise": groupwise,
    "i8i8bf16": int8,
    "bf16i4bf16_rowwise": bf16_int4,
    "f8i4bf16_rowwise": fp8_int4,
}


def gemm(op: str, m: int, n: int, k: int, groups: int, device: str) -> Race:
    """`m` rows in all."""

    def inputs() -> tuple[Any, ...]:
        x, w = normal(m, k, device=device), normal(groups, n, k, device=device).squeeze(0)
        return OPERANDS[op](x.view(groups, -1, k) if op.endswith("batched") else x, w)

    read = size_of(*(argument for argument in inputs() if isinstance(argument, Tensor)))
    of = sides(op) | {"torch": torch_gemm if op == "f8f8bf16_rowwise" else None}
    # FBGEMM rounds INT4 weights twice on their way to FP8.
    tolerance = 5e-2 if op == "f8i4bf16_rowwise" else 1e-2
    return Race(inputs, of, read + m * n * 2, 2 * m * n * k, tolerance, cold=True)


def precise(m: int, n: int, k: int, device: str) -> Race:
    race = gemm("f8f8bf16_rowwise", m, n, k, 1, device)
    fast_inputs, race.inputs = race.inputs, lambda: (*fast_inputs(), None, False)
    return race


def layer(format: Literal["fp8", "int4"], rows: int, width: int, device: str) -> Race:
    """A quantized layer against the bf16 layer that it replaces."""
    plain = torch.nn.Linear(width, width, False, device, torch.bfloat16).requires_grad_(False)
    of: Sides = {"oprack": ours.quantize_model(copy.deepcopy(plain), format), "torch": plain}
    inputs = partial(normal, rows, width, device=device)
    return Race(lambda: (inputs(),), of, 0, tolerance=0.1, waits=True)


def gemm_row(op: str, m: int, n: int, k: int, groups: int = 1, in_mean: bool = True) -> Row:
    shape = f"M={m} {f'G={groups} ' * (groups > 1)}N={n} K={k}"
    return Row(op, shape, partial(gemm, op, m, n, k, groups), small=n <= 1280, in_mean=in_mean)


ROWS = [
    *(
        Row("quantize_fp8_per_row", f"M={m} K={k}", partial(quantize_rows, m, k), small=m <= 16)
        for m, k in [(16, 8192), (16384, 8192), (65536, 1024)]
    ),
    *(
        gemm_row("f8f8bf16_rowwise", *shape)
        for shape in [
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
    ),
    *(
        gemm_row(op, m, 8192, 8192)
        for m in (16, 4096)
        for op in ("f8f8bf16_groupwise", "i8i8bf16", "bf16i4bf16_rowwise")
    ),
    *(gemm_row("f8f8bf16_rowwise_grouped_stacked", m, 2048, 5120, 16) for m in (128, 16384)),
    *(
        extra(op, "M=8192 K=8192", quantize_other, op, 8192, 8192)
        for op in (
            "quantize_fp8_per_tensor",
            "quantize_fp8_per_col",
            "get_fp8_per_tensor_scale",
            "quantize_fp8_per_tensor_fixed_scale",
            "quantize_fp8_block",
            "quantize_fp8_group",
            "per_tensor_quantize_i8",
            "per_tensor_dynamic_quantize_i8",
            "silu_mul_quantize_i8",
        )
    ),
    *(
        row
        for m in (16, 4096)
        for row in (
            extra("f8f8bf16_rowwise (precise)", f"M={m} N=8192 K=8192", precise, m, 8192, 8192),
            gemm_row("f8f8bf16", m, 8192, 8192, in_mean=False),
            gemm_row("f8f8bf16_blockwise", m, 8192, 8192, in_mean=False),
            gemm_row("f8i4bf16_rowwise", m, 8192, 8192, in_mean=False),
        )
    ),
    *(gemm_row("f8f8bf16_rowwise_batched", m, 2048, 5120, 16, False) for m in (128, 16384)),
    host_time("quantize_fp8_per_row", "M=16 K=2048", quantize_rows, 16, 2048, cpu=False),
    *(
        host_time(op, "M=16 N=2048 K=2048", gemm, op, 16, 2048, 2048, 1, cpu=False)
        for op in ("f8f8bf16_rowwise", "f8f8bf16_groupwise", "i8i8bf16", "bf16i4bf16_rowwise")
    ),
    *(
        extra(f"host time, {name}", "M=16 N=2048 K=2048", layer, format, 16, 2048)
        for name, format in (("Fp8Linear", "fp8"), ("Int4Linear", "int4"))
    ),
]
