"""Gathering tokens for their experts."""

from typing import Any

from torch import Tensor

from ._runtime import call, fake, gradient, no_gradient, ops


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
            their indices may hold anything, and their output rows are unspecified.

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


def _save_inputs(ctx: Any, inputs: tuple[Tensor | None, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    grad_x, grad_scores = ops._gather_scale_backward.default(grad_out, *ctx.saved_tensors)
    return grad_x, None, None, grad_scores, None


gradient("gather_scale_dense_tokens", _backward, _save_inputs)
no_gradient("_gather_scale_backward", "gather_scale_dense_tokens has no second derivative")
