"""INT8 quantizers and matrix products.

The quantizers take fp32, fp16 or bf16 of any shape. They give `x * (1 / (scale + 1e-8))`, rounded
to nearest even and held to [-128, 127]. NaN becomes 0.
"""

from typing import Any

import torch
from torch import Tensor

from ._gradients import not_differentiable
from ._runtime import call, fake, ops
from .gemm import register_products


def per_tensor_quantize_i8(X: Tensor, scale: float) -> Tensor:
    """Return int8 `q` with `X ≈ q * scale`. The scale may be neither zero nor NaN."""
    return call(ops.per_tensor_quantize_i8.default, X, scale)


def per_tensor_dynamic_quantize_i8(X: Tensor) -> tuple[Tensor, Tensor]:
    """Return `(q, scale)`, where the 0-dim `scale` is the largest magnitude over 127, in bf16."""
    return call(ops.per_tensor_dynamic_quantize_i8.default, X)


def silu_mul_quantize_i8(X1: Tensor, X2: Tensor, scale: float) -> Tensor:
    """Return `per_tensor_quantize_i8` of `silu(X1) * X2`, which is computed in fp32.

    X1 and X2 have one shape and dtype, and may be the two halves of one tensor.
    """
    return call(ops.silu_mul_quantize_i8.default, X1, X2, scale)


def i8i8bf16(XQ: Tensor, WQ: Tensor, scale: float, split_k: int = 1) -> Tensor:
    """Return `(XQ @ WQ.T) * scale` in bf16, for int8 XQ [..., K] and WQ [N, K].

    `split_k` is a hint, which is ignored: K is split where that is quicker.
    """
    return call(ops.i8i8bf16.default, XQ, WQ, scale, split_k)


def i8i8bf16_dynamic(XQ: Tensor, WQ: Tensor, scale: Tensor, split_k: int = 1) -> Tensor:
    """Return `i8i8bf16` for a scale that is one float on the same device."""
    return call(ops.i8i8bf16_dynamic.default, XQ, WQ, scale, split_k)


@fake("per_tensor_quantize_i8")
@fake("silu_mul_quantize_i8")
def _quantized(X: Tensor, *_: Any) -> Tensor:
    return X.new_empty(X.shape, dtype=torch.int8)


@fake("per_tensor_dynamic_quantize_i8")
def _with_scale(X: Tensor) -> tuple[Tensor, Tensor]:
    return _quantized(X), X.new_empty((), dtype=torch.bfloat16)


not_differentiable(
    "per_tensor_quantize_i8", "silu_mul_quantize_i8", "per_tensor_dynamic_quantize_i8"
)
register_products("i8i8bf16", "i8i8bf16_dynamic")
