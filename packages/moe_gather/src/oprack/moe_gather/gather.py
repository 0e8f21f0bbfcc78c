"""Gathering tokens for their experts."""

import math
from typing import Any

from torch import Tensor

from ._runtime import call, fake, gradient, no_gradient, ops, rows_like
from ._shared import fp8_rows, save_inputs


def gather_scale_dense_tokens(
    x: Tensor,
    token_indices: Tensor,
    expert_indices: Tensor,
    scores: Tensor,
    valid_token_count: Tensor | None = None,
) -> Tensor:
    """Return `out[i] = x[t[i]] * scores[t[i], e[i]]`, computed in fp32 and rounded once.

    Args:
        x: [T, D] tokens of any width, in fp32, fp16 or bf16. The output has this dtype.
        token_indices: `t`, int32 or int64, one per routed pair.
        expert_indices: `e`, int32 or int64, one per routed pair.
        scores: [T, E], with any strides and any of the three float dtypes.
        valid_token_count: one integer on the same device. Pairs from that one on are skipped:
            their indices may hold anything, and their output rows are zeros.

    Gradients flow to `x` and `scores`, summed in fp32 in the order of the pairs.
    """
    return call(
        ops.gather_scale_dense_tokens.default,
        x,
        token_indices,
        expert_indices,
        scores,
        valid_token_count,
    )


def gather_scale_quant_dense_tokens(
    x: Tensor,
    token_indices: Tensor,
    expert_indices: Tensor,
    scores: Tensor,
    scale_ub: Tensor | None = None,
    valid_token_count: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the unrounded `gather_scale_dense_tokens` in e4m3, [a, D], and its fp32 scales, [a].

    For each row, `r = 448 / clamp(amax, 1e-12, scale_ub)`; the values are the row times `r`, and
    the scale is `1 / r`. `scale_ub` is one positive float on the same device, and magnitudes above
    it saturate. NaN stays NaN and does not affect its row. An infinity saturates under `scale_ub`,
    and otherwise makes its row's scale infinite.
    """
    pairs = token_indices, expert_indices
    op = ops.gather_scale_quant_dense_tokens.default
    return call(op, x, *pairs, scores, scale_ub, valid_token_count)


def gather_along_first_dim(Data: Tensor, Index: Tensor) -> Tensor:
    """Return `Data[Index]`, for `Data` of any dtype and a 1-D `Index` without negative values.

    The gradients of repeated rows are summed in fp32, in the order of `Index`.
    """
    return call(ops.gather_along_first_dim.default, Data, Index)


@fake("gather_scale_quant_dense_tokens")
def _quantized(x: Tensor, token_indices: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return fp8_rows(x, token_indices.shape[0])


@fake("gather_along_first_dim")
def _selected(data: Tensor, index: Tensor) -> Tensor:
    return rows_like(data, index.shape[0])


@fake("_gather_along_first_dim_backward")
def _summed(grad_out: Tensor, index: Tensor, rows: int) -> Tensor:
    return rows_like(grad_out, rows)


@fake("gather_scale_dense_tokens")
def _gathered(x: Tensor, token_indices: Tensor, *_: Any) -> Tensor:
    return x.new_empty((token_indices.shape[0], x.shape[1]))


@fake("_gather_scale_backward")
def _gradients(
    grad_out: Tensor,
    x: Tensor,
    token_indices: Tensor,
    expert_indices: Tensor,
    scores: Tensor,
    valid_token_count: Tensor | None,
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), scores.new_empty(scores.shape)


def _backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    grad_x, grad_scores = ops._gather_scale_backward.default(grad_out, *ctx.saved_tensors)
    return grad_x, None, None, grad_scores, None


def _save_index(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.shape = inputs[0].shape


def _sum_by_index(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
    flat = grad_out.reshape(grad_out.shape[0], math.prod(ctx.shape[1:]))
    op = ops._gather_along_first_dim_backward.default
    return call(op, flat, *ctx.saved_tensors, ctx.shape[0]).view(ctx.shape), None


gradient("gather_along_first_dim", _sum_by_index, _save_index)
no_gradient("_gather_along_first_dim_backward", "gather_along_first_dim has no second derivative")
no_gradient("gather_scale_quant_dense_tokens", "use gather_scale_dense_tokens")
gradient("gather_scale_dense_tokens", _backward, save_inputs)
no_gradient("_gather_scale_backward", "gather_scale_dense_tokens has no second derivative")
