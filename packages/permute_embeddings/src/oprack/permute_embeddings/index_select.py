"""`matrix[indices]` for many matrices in one launch.

Inputs have any dtype, and indices are int32 or int64. A row that is picked twice adds its
gradients, in a fixed order, and one that is not picked gets zero.
"""

from collections.abc import Sequence
from operator import mul
from typing import Any

from torch import Tensor

from ._runtime import by_position, call, fake, gradient, no_gradient, ops, rows_like


def batch_index_select_dim0(
    inputs: Tensor,
    indices: Tensor,
    input_num_indices: Sequence[int],
    input_rows: Sequence[int],
    input_columns: Sequence[int],
    permute_output_dim_0_1: bool = False,
) -> Tensor:
    """Select rows of flat matrices that lie end to end, each by its share of `indices`.

    The result is flat: the selections end to end, or with `permute_output_dim_0_1`, side by side
    as `torch.cat(selections, dim=1)` puts them. That needs equal `input_num_indices`.
    """
    sizes = input_num_indices, input_rows, input_columns
    return call(
        ops.batch_index_select_dim0.default, inputs, indices, *sizes, permute_output_dim_0_1
    )


def group_index_select_dim0(
    input_group: Sequence[Tensor], indices_group: Sequence[Tensor]
) -> list[Tensor]:
    """Return `x[i]` for each pair of an input and its 1-D indices. Shapes and dtypes may differ."""
    if not input_group and not indices_group:  # An op needs a tensor, to tell its device.
        return []
    return call(ops.group_index_select_dim0.default, input_group, indices_group)


@fake("batch_index_select_dim0")
def _selections(
    inputs: Tensor, indices: Tensor, picks: list[int], rows: list[int], columns: list[int], *_: bool
) -> Tensor:
    return inputs.new_empty((sum(map(mul, picks, columns)),))


@fake("_batch_index_select_backward")
def _matrices(
    grad: Tensor, indices: Tensor, picks: list[int], rows: list[int], columns: list[int], *_: bool
) -> Tensor:
    return grad.new_empty((sum(map(mul, rows, columns)),))


@fake("group_index_select_dim0")
def _group_selections(input_group: list[Tensor], indices_group: list[Tensor]) -> list[Tensor]:
    return _group_matrices(input_group, [], [indices.numel() for indices in indices_group])


@fake("_group_index_select_backward")
def _group_matrices(grads: list[Tensor], indices: list[Tensor], rows: list[int]) -> list[Tensor]:
    return [rows_like(grad, count) for grad, count in zip(grads, rows, strict=True)]


def _save_batch(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    source, indices, *ctx.options = inputs
    ctx.save_for_backward(indices)
    ctx.shape = source.shape


def _batch_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    summed = call(ops._batch_index_select_backward.default, grad, *ctx.saved_tensors, *ctx.options)
    return by_position(ctx, {0: summed.view(ctx.shape)})


def _save_group(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    input_group, indices_group = inputs
    ctx.save_for_backward(*indices_group)
    ctx.rows = [source.shape[0] for source in input_group]


def _group_backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    wanted = [i for i, needed in enumerate(ctx.needs_input_grad[0]) if needed]
    arguments = ([items[i] for i in wanted] for items in (grads, ctx.saved_tensors, ctx.rows))
    summed = call(ops._group_index_select_backward.default, *arguments)
    by_input = dict(zip(wanted, summed, strict=True))
    return by_position(ctx, {0: [by_input.get(i) for i in range(len(grads))]})


gradient("batch_index_select_dim0", _batch_backward, _save_batch)
gradient("group_index_select_dim0", _group_backward, _save_group)
no_gradient("_batch_index_select_backward", "selections have no second derivative")
no_gradient("_group_index_select_backward", "selections have no second derivative")
