"""FP8 matrix products."""

from typing import Any

import torch
from torch import Tensor

from ._runtime import call, fake, no_gradient, ops


def f8f8bf16_rowwise(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> Tensor:
    """Return `(XQ @ WQ.T) * x_scale[:, None] * w_scale + bias` in bf16, rounded once.

    Args:
        XQ: [..., K] in FP8. Its leading dimensions, M rows in all, are kept.
        WQ: [N, K] in FP8.
        x_scale: M floats, in any shape.
        w_scale: N floats, in any shape.
        bias: N floats.
        use_fast_accum: keep sums in the tensor cores' accumulator, which has fewer bits than fp32.

    Any M, N and K work. CUTLASS runs e4m3 operands on sm_90; the CPU, other GPUs and e5m2
    operands dequantize and multiply in fp32, which a GPU warns of once.
    """
    return call(ops.f8f8bf16_rowwise.default, XQ, WQ, x_scale, w_scale, bias, use_fast_accum)


@fake("f8f8bf16_rowwise")
def _product(XQ: Tensor, WQ: Tensor, *_: Any) -> Tensor:
    return XQ.new_empty((*XQ.shape[:-1], WQ.shape[0]), dtype=torch.bfloat16)


no_gradient("f8f8bf16_rowwise", "detach its inputs, or call it under torch.no_grad()")
