"""Reordering the keys or segments of sparse features.

`values` and `weights` are [N, ...] of any dtype; all else is int32 or int64. `permute` may repeat
or leave out entries: repeated ones add their gradients, and unused ones get zero.
`permuted_lengths_sum` is the number of rows returned; without it, the call waits for the GPU.
"""

from typing import Any

import torch
from torch import Tensor

from ._runtime import by_position, call, fake, gradient, no_gradient, ops, rows_like

Permuted = tuple[Tensor, Tensor, Tensor | None]


def permute_1D_sparse_data(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> Permuted:
    """Make output segment i the input segment `permute[i]`; return lengths, values and weights."""
    op = ops.permute_1D_sparse_data.default
    return call(op, permute, lengths, values, weights, permuted_lengths_sum)


def permute_2D_sparse_data(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> Permuted:
    """Make output key i the input key `permute[i]`; return lengths, values and weights.

    `lengths` is [keys, batch].
    """
    op = ops.permute_2D_sparse_data.default
    return call(op, permute, lengths, values, weights, permuted_lengths_sum)


def permute_2D_sparse_data_input1D(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    stride: int,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> Permuted:
    """`permute_2D_sparse_data` with flat lengths, in and out, and a batch of `stride`."""
    op = ops.permute_2D_sparse_data_input1D.default
    return call(op, permute, lengths, values, stride, weights, permuted_lengths_sum)


def invert_permute(permute: Tensor) -> Tensor:
    """Return `inverse` with `inverse[permute[i]] == i`, so [2, 0, 1] gives [1, 2, 0].

    A value that is out of range, or repeated, is an error.
    """
    return ops.invert_permute.default(permute)


def expand_into_jagged_permute(
    permute: Tensor, input_offset: Tensor, output_offset: Tensor, output_size: int
) -> Tensor:
    """Turn a permutation of segments into one of their elements, in the dtype of `permute`.

    Both offsets are complete sums: [1, 0], [0, 2, 5], [0, 3, 5] and 5 give [2, 3, 4, 0, 1].
    """
    return ops.expand_into_jagged_permute.default(permute, input_offset, output_offset, output_size)


@fake("permute_1D_sparse_data")
def _permuted(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> Permuted:
    new_values = rows_like(values, permuted_lengths_sum)
    new_weights = None if weights is None else rows_like(weights, new_values.shape[0])
    return lengths.new_empty(permute.shape), new_values, new_weights


@fake("permute_2D_sparse_data")
def _permuted_keys(permute: Tensor, lengths: Tensor, *rest: Any) -> Permuted:
    return rows_like(lengths, permute.numel()), *_permuted(permute, lengths, *rest)[1:]


@fake("permute_2D_sparse_data_input1D")
def _permuted_flat(
    permute: Tensor, lengths: Tensor, values: Tensor, stride: int, *rest: Any
) -> Permuted:
    new_lengths = lengths.new_empty((permute.numel() * stride,))
    return new_lengths, *_permuted(permute, lengths, values, *rest)[1:]


@fake("_permute_sparse_data_backward")
def _summed(grad: Tensor, permute: Tensor, lengths: Tensor, rows: int) -> Tensor:
    return rows_like(grad, rows)


@fake("invert_permute")
def _inverse(permute: Tensor) -> Tensor:
    return permute.new_empty(permute.shape)


@fake("expand_into_jagged_permute")
def _expanded(
    permute: Tensor, input_offset: Tensor, output_offset: Tensor, output_size: int
) -> Tensor:
    return rows_like(permute, output_size)


def _save_keys(ctx: Any, inputs: tuple[Any, ...], output: Permuted) -> None:
    permute, lengths, values = inputs[:3]
    ctx.save_for_backward(permute, lengths)
    ctx.rows, ctx.weights_at = values.shape[0], len(inputs) - 2
    ctx.set_materialize_grads(False)


def _save_segments(ctx: Any, inputs: tuple[Any, ...], output: Permuted) -> None:
    permute, lengths, *rest = inputs
    _save_keys(ctx, (permute, lengths.reshape(lengths.numel(), 1), *rest), output)


def _save_flat(ctx: Any, inputs: tuple[Any, ...], output: Permuted) -> None:
    permute, lengths, values, stride, *rest = inputs
    if stride == 0:  # No key can be told from another, and none has a value.
        permute = permute.new_empty(0)
    by_key = lengths.reshape(lengths.numel() // torch.sym_max(stride, 1), stride)
    _save_keys(ctx, (permute, by_key, values, stride, *rest), output)


def _backward(ctx: Any, _: None, values: Tensor | None, weights: Tensor | None) -> tuple[Any, ...]:
    op = ops._permute_sparse_data_backward.default
    summed = {
        position: call(op, grad, *ctx.saved_tensors, ctx.rows)
        for position, grad in ((2, values), (ctx.weights_at, weights))
        if grad is not None and ctx.needs_input_grad[position]
    }
    return by_position(ctx, summed)


gradient("permute_1D_sparse_data", _backward, _save_segments)
gradient("permute_2D_sparse_data", _backward, _save_keys)
gradient("permute_2D_sparse_data_input1D", _backward, _save_flat)
no_gradient("_permute_sparse_data_backward", "permutations have no second derivative")
