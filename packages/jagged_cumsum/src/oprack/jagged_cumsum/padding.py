"""Between jagged tensors and padded dense ones.

A jagged tensor is `values`, [N, ...] of any dtype, and a list of int32 or int64 offsets, one per
jagged level. Each level's offsets divide the segments of the next, and the last divides the rows.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._runtime import by_position, call, define_op, fake, gradient, ops, rows_like


def jagged_to_padded_dense(
    values: Tensor,
    offsets: Sequence[Tensor],
    max_lengths: Sequence[int],
    padding_value: float = 0.0,
) -> Tensor:
    """Pad or cut each level's segments to its entry of `max_lengths`: [B, *max_lengths, ...].

    The offsets may start after row 0 and end before row N. Rows that are left out, or cut, get a
    zero gradient. For integer values, `padding_value` loses its fraction and must then fit.
    """
    op = ops.jagged_to_padded_dense.default
    # The op takes a float, which cannot hold such an integer. Sums of int64 wrap around exactly.
    if (
        values.dtype == torch.int64
        and isinstance(padding_value, int)
        and abs(padding_value) > 2**53
    ):
        return op(values - padding_value, offsets, max_lengths) + padding_value
    return call(op, values, offsets, max_lengths, padding_value)


def jagged_1d_to_dense(
    values: Tensor, offsets: Tensor, max_sequence_length: int, padding_value: int
) -> Tensor:
    """`jagged_to_padded_dense` for one level and an integer padding: [N] gives [B, length]."""
    return call(ops.jagged_1d_to_dense.default, values, offsets, max_sequence_length, padding_value)


def jagged_2d_to_dense(values: Tensor, offsets: Tensor, max_sequence_length: int) -> Tensor:
    """`jagged_to_padded_dense` for one level and zero padding: [N, D] gives [B, length, D]."""
    return call(ops.jagged_2d_to_dense.default, values, offsets, max_sequence_length)


def dense_to_jagged(
    dense: Tensor, x_offsets: Sequence[Tensor], total_L: int | None = None
) -> tuple[Tensor, list[Tensor]]:
    """The inverse of padding: return the values, and `x_offsets` itself.

    `dense` is [B, *max_lengths, ...]. Rows that it has no room for are zero. `total_L` is the
    number of rows. It may exceed the last entry of the last offsets, and the rest are then zero.
    Without it, the call waits for the GPU.
    """
    return call(ops._dense_to_jagged.default, dense, x_offsets, total_L, True), list(x_offsets)


# A native op may not return its inputs.
define_op(
    "dense_to_jagged(Tensor dense, Tensor[] x_offsets, SymInt? total_L=None) -> (Tensor, Tensor[])",
    dense_to_jagged,
)


@fake("jagged_to_padded_dense")
def _padded(
    values: Tensor, offsets: list[Tensor], max_lengths: list[int], padding_value: float = 0.0
) -> Tensor:
    return values.new_empty((offsets[0].numel() - 1, *max_lengths, *values.shape[1:]))


@fake("jagged_1d_to_dense")
@fake("jagged_2d_to_dense")
def _padded_once(
    values: Tensor, offsets: Tensor, max_sequence_length: int, padding_value: int = 0
) -> Tensor:
    return _padded(values, [offsets], [max_sequence_length])


@fake("_dense_to_jagged")
def _values(dense: Tensor, x_offsets: list[Tensor], total_L: int | None, exact: bool) -> Tensor:
    return rows_like(dense.new_empty(dense.shape[len(x_offsets) :]), total_L)


def _save_offsets(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    source, offsets = inputs[:2]
    ctx.save_for_backward(*([offsets] if isinstance(offsets, Tensor) else offsets))
    ctx.shape = source.shape


def _unpad(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    values = call(ops._dense_to_jagged.default, grad, ctx.saved_tensors, ctx.shape[0], False)
    return by_position(ctx, {0: values})


def _pad(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    offsets = ctx.saved_tensors
    max_lengths = ctx.shape[1 : len(offsets) + 1]
    return by_position(ctx, {0: jagged_to_padded_dense(grad, offsets, max_lengths)})


gradient("jagged_to_padded_dense", _unpad, _save_offsets)
gradient("jagged_1d_to_dense", _unpad, _save_offsets)
gradient("jagged_2d_to_dense", _unpad, _save_offsets)
gradient("_dense_to_jagged", _pad, _save_offsets)
