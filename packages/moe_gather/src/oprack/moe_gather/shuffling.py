"""Sorting pairs by expert, and rows that were exchanged between ranks."""

from typing import Any

import torch
from torch import Tensor

from ._runtime import by_position, call, fake, gradient, ops


def index_shuffling(
    routing_scores: Tensor,
    expert_index_start: int | None = None,
    expert_index_end: int | None = None,
    valid_token_count: Tensor | None = None,
    top_k: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """Pick each token's `top_k` experts, and sort those pairs by expert, then by token.

    Args:
        routing_scores: [T, E], with any strides. Ties go to the lower expert, and NaN is highest.
        expert_index_start: with `expert_index_end`, the experts whose pairs are kept.
        expert_index_end: by default all of them are.
        valid_token_count: one integer on the same device. Tokens from that one on are skipped.
        top_k: from 1 to E.

    Returns:
        int32 `counts` [E + 2], `expert_indices` and `token_indices` [T * top_k]. `counts` has the
        kept pairs of each of the E experts, then T, then the number of kept pairs: `counts[-1:]`
        is the `valid_token_count` of later ops. `expert_indices` count from `expert_index_start`.
        Past the kept pairs, both indices are -1.
    """
    return call(
        ops.index_shuffling.default,
        routing_scores,
        expert_index_start,
        expert_index_end,
        valid_token_count,
        top_k,
    )


def combine_shuffling(
    tokens: Tensor,
    token_counts: Tensor,
    expert_start: int | None = None,
    expert_end: int | None = None,
    is_padded: bool | None = False,
) -> tuple[Tensor, Tensor]:
    """Reorder rows from (rank, expert) to (expert, rank) order, keeping a range of experts.

    Args:
        tokens: [T, ...] of any dtype, with the rows of all E experts.
        token_counts: [EP, E], the rows of each rank and expert.
        expert_start: with `expert_end`, the experts that are kept.
        expert_end: by default all of them are.
        is_padded: whether rank `r` starts at row `r * T // EP`, not where rank `r - 1` ends.

    Returns:
        The kept rows, packed from row 0 of a tensor like `tokens` whose other rows are zeros; and
        the number of rows of each kept expert, followed by their total.
    """
    return call(
        ops.combine_shuffling.default, tokens, token_counts, expert_start, expert_end, is_padded
    )


def split_shuffling(
    tokens: Tensor,
    token_counts: Tensor,
    expert_start: int | None = None,
    expert_end: int | None = None,
    is_padded: bool | None = False,
    init_with_zeros: bool | None = False,
) -> Tensor:
    """Move rows back to where `combine_shuffling`, with the same arguments, took them from.

    The other rows are zeros, whatever `init_with_zeros` says.
    """
    options = expert_start, expert_end, is_padded, init_with_zeros
    return call(ops.split_shuffling.default, tokens, token_counts, *options)


@fake("index_shuffling")
def _pairs(
    scores: Tensor, start: Any = None, end: Any = None, valid: Any = None, top_k: int = 1
) -> tuple[Tensor, ...]:
    tokens, experts = scores.shape
    sizes = experts + 2, tokens * top_k, tokens * top_k
    return tuple(scores.new_empty((size,), dtype=torch.int32) for size in sizes)


@fake("split_shuffling")
@fake("_split_shuffling_backward")
def _moved(tokens: Tensor, *_: Any) -> Tensor:
    return tokens.new_empty(tokens.shape)


@fake("combine_shuffling")
def _combined(
    tokens: Tensor, counts: Tensor, start: int | None = None, end: int | None = None, *_: Any
) -> tuple[Tensor, Tensor]:
    kept = (counts.shape[1] if end is None else end) - (start or 0)
    return _moved(tokens), counts.new_empty((kept + 1,))


def _save_layout(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.options = inputs[2:5]


def _split_gradient(ctx: Any, grad: Tensor, *_: Any) -> tuple[Any, ...]:
    op = ops.split_shuffling.default
    return by_position(ctx, {0: call(op, grad, *ctx.saved_tensors, *ctx.options, True)})


def _combine_gradient(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    op = ops._split_shuffling_backward.default
    return by_position(ctx, {0: call(op, grad, *ctx.saved_tensors, *ctx.options)})


gradient("combine_shuffling", _split_gradient, _save_layout)
gradient("split_shuffling", _combine_gradient, _save_layout)
gradient("_split_shuffling_backward", _split_gradient, _save_layout)
