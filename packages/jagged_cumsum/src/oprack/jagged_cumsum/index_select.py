"""Picking whole segments of a jagged tensor.

`values` and `weights` are [N, ...] of any dtype; all else is int32 or int64. Each op's last
argument is the number of rows that it returns: without it, the call waits for the GPU. A segment
that is picked twice adds its gradients, and one that is not picked gets zero.
"""

from typing import Any

import torch
from torch import Tensor

from ._runtime import by_position, call, fake, gradient, no_gradient, ops, rows_like


def jagged_index_select(
    values: Tensor, lengths: Tensor, indices: Tensor, num_dense_output_rows: int | None = None
) -> list[Tensor]:
    """Concatenate the segments that `indices` names; return their values and their lengths."""
    return call(ops.jagged_index_select.default, values, lengths, indices, num_dense_output_rows)


def jagged_index_select_2d_forward_v2(
    values: Tensor,
    indices: Tensor,
    input_offsets: Tensor,
    output_offsets: Tensor,
    num_dense_output_rows: int | None = None,
) -> Tensor:
    """The values of `jagged_index_select`, given the inclusive sums of both sides' lengths.

    Its forward reads only the offsets of the picked segments, so it suits few picks out of many.
    """
    op = ops.jagged_index_select_2d_forward_v2.default
    return call(op, values, indices, input_offsets, output_offsets, num_dense_output_rows)


def keyed_jagged_index_select_dim1(
    values: Tensor,
    lengths: Tensor,
    offsets: Tensor,
    indices: Tensor,
    batch_size: int,
    weights: Tensor | None = None,
    selected_lengths_sum: int | None = None,
) -> list[Tensor]:
    """Pick the bags that `indices` names from each key's `batch_size` bags.

    `lengths` is flat, key by key, and `offsets` its complete sum. Returns the new values and
    lengths, then the weights if there are any.
    """
    op = ops.keyed_jagged_index_select_dim1.default
    return call(op, values, lengths, offsets, indices, batch_size, weights, selected_lengths_sum)


@fake("jagged_index_select")
def _selected(
    values: Tensor, lengths: Tensor, indices: Tensor, num_dense_output_rows: int | None = None
) -> list[Tensor]:
    return [rows_like(values, num_dense_output_rows), lengths.new_empty(indices.shape)]


@fake("jagged_index_select_2d_forward_v2")
def _selected_values(
    values: Tensor,
    indices: Tensor,
    input_offsets: Tensor,
    output_offsets: Tensor,
    num_dense_output_rows: int | None = None,
) -> Tensor:
    return rows_like(values, num_dense_output_rows)


@fake("keyed_jagged_index_select_dim1")
def _selected_bags(
    values: Tensor,
    lengths: Tensor,
    offsets: Tensor,
    indices: Tensor,
    batch_size: int,
    weights: Tensor | None = None,
    selected_lengths_sum: int | None = None,
) -> list[Tensor]:
    bags = lengths.numel() // torch.sym_max(batch_size, 1) * indices.numel()
    results = [rows_like(values, selected_lengths_sum), lengths.new_empty((bags,))]
    return results if weights is None else [*results, rows_like(weights, results[0].shape[0])]


@fake("_jagged_select_backward")
def _summed(
    grad: Tensor,
    lengths: Tensor,
    offsets: Tensor | None,
    indices: Tensor,
    batch_size: int,
    rows: int,
) -> Tensor:
    return rows_like(grad, rows)


def _save(
    ctx: Any, values: Tensor, lengths: Tensor, offsets: Tensor | None, indices: Tensor, batch: int
) -> None:
    ctx.save_for_backward(lengths, offsets, indices)
    ctx.batch_size, ctx.rows = batch, values.shape[0]
    ctx.set_materialize_grads(False)


def _save_lengths(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    values, lengths, indices, _ = inputs
    _save(ctx, values, lengths, None, indices, lengths.numel())


def _save_inclusive(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    values, indices, input_offsets = inputs[:3]
    offsets = torch.nn.functional.pad(input_offsets, (1, 0))
    _save(ctx, values, offsets.diff(), offsets, indices, input_offsets.numel())


def _save_keyed(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _save(ctx, *inputs[:5])


def _backward(ctx: Any, grads: Any) -> tuple[Any, ...]:
    # Values are argument 0 and result 0; the keyed op's weights are argument 5 and result 2.
    given = dict(zip((0, None, 5), grads if isinstance(grads, list) else [grads], strict=False))
    op = ops._jagged_select_backward.default
    summed = {
        position: call(op, grad, *ctx.saved_tensors, ctx.batch_size, ctx.rows)
        for position, grad in given.items()
        if position is not None and grad is not None and ctx.needs_input_grad[position]
    }
    return by_position(ctx, summed)


gradient("jagged_index_select", _backward, _save_lengths)
gradient("jagged_index_select_2d_forward_v2", _backward, _save_inclusive)
gradient("keyed_jagged_index_select_dim1", _backward, _save_keyed)
no_gradient("_jagged_select_backward", "selections have no second derivative")
