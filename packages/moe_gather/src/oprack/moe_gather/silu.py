"""The gated activation between an expert's two projections."""

from typing import Any

from torch import Tensor

from ._runtime import by_position, call, fake, gradient, no_gradient, ops
from ._shared import fp8_rows, save_inputs


def silu_mul(x0: Tensor, x1: Tensor, valid_token_count: Tensor | None = None) -> Tensor:
    """Return `x0 * sigmoid(x0) * x1`, computed in fp32 and rounded once.

    Args:
        x0: [T, D] in fp32, fp16 or bf16. Two halves of a wider tensor are read in place.
        x1: the same shape and dtype.
        valid_token_count: one integer on the same device. Rows from that one on are skipped: their
            outputs and their gradients are zeros.
    """
    return call(ops.silu_mul.default, x0, x1, valid_token_count)


def silu_mul_quant(
    x0: Tensor, x1: Tensor, scale_ub: Tensor | None = None, valid_token_count: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the unrounded `silu_mul` in FP8, [T, D], and its fp32 scales, [T].

    Each row is quantized as by `gather_scale_quant_dense_tokens`.
    """
    return call(ops.silu_mul_quant.default, x0, x1, scale_ub, valid_token_count)


@fake("silu_mul")
def _product(x0: Tensor, *_: Any) -> Tensor:
    return x0.new_empty(x0.shape)


@fake("silu_mul_quant")
def _quantized(x0: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return fp8_rows(x0, x0.shape[0])


@fake("_silu_mul_backward")
def _gradients_side_by_side(grad_out: Tensor, *_: Any) -> Tensor:
    return grad_out.new_empty((grad_out.shape[0], 2 * grad_out.shape[1]))


def _backward(ctx: Any, grad_out: Tensor) -> tuple[Any, ...]:
    both = call(ops._silu_mul_backward.default, grad_out, *ctx.saved_tensors)
    width = grad_out.shape[1]
    return by_position(ctx, {0: both[:, :width], 1: both[:, width:]})


gradient("silu_mul", _backward, save_inputs)
no_gradient("_silu_mul_backward", "silu_mul has no second derivative")
no_gradient("silu_mul_quant", "use silu_mul")
