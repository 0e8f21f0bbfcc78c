"""Reordering the column blocks of one pooled embedding tensor."""

from typing import Any

from torch import Tensor

from ._runtime import by_position, call, fake, gradient, no_gradient, ops


def permute_pooled_embs(
    pooled_embs: Tensor,
    offset_dim_list: Tensor,
    permute_list: Tensor,
    inv_offset_dim_list: Tensor,
    inv_permute_list: Tensor,
) -> Tensor:
    """Make output block i the block `permute_list[i]` of `pooled_embs`, [B, W] of any dtype.

    Args:
        pooled_embs: the result has its shape.
        offset_dim_list: the first column of each input block, and the end of the last.
        permute_list: a block that it names twice adds its gradients; an unnamed one gets zero.
        inv_offset_dim_list: the first column of each output block, and W.
        inv_permute_list: the inverse of `permute_list`. Its values are not needed, nor read.

    The four lists are int32 or int64, on the device of `pooled_embs`.
    """
    lists = offset_dim_list, permute_list, inv_offset_dim_list, inv_permute_list
    return call(ops.permute_pooled_embs.default, pooled_embs, *lists)


def permute_pooled_embs_auto_grad(
    pooled_embs: Tensor,
    offset_dim_list: Tensor,
    permute_list: Tensor,
    inv_offset_dim_list: Tensor,
    inv_permute_list: Tensor,
) -> Tensor:
    """Another name for `permute_pooled_embs`."""
    lists = offset_dim_list, permute_list, inv_offset_dim_list, inv_permute_list
    return call(ops.permute_pooled_embs_auto_grad.default, pooled_embs, *lists)


def permute_pooled_embs_split(
    pooled_embs: Tensor,
    offset_dim_list: Tensor,
    permute_list: Tensor,
    inv_offset_dim_list: Tensor,
    inv_permute_list: Tensor,
) -> Tensor:
    """Another name for `permute_pooled_embs`."""
    lists = offset_dim_list, permute_list, inv_offset_dim_list, inv_permute_list
    return call(ops.permute_pooled_embs_split.default, pooled_embs, *lists)


def permute_pooled_embs_auto_grad_split(
    pooled_embs: Tensor,
    offset_dim_list: Tensor,
    permute_list: Tensor,
    inv_offset_dim_list: Tensor,
    inv_permute_list: Tensor,
) -> Tensor:
    """Another name for `permute_pooled_embs`."""
    lists = offset_dim_list, permute_list, inv_offset_dim_list, inv_permute_list
    return call(ops.permute_pooled_embs_auto_grad_split.default, pooled_embs, *lists)


@fake("_permute_pooled_embs_backward")
def _same_shape(pooled_embs: Tensor, *lists: Tensor) -> Tensor:
    return pooled_embs.new_empty(pooled_embs.shape)


def _save_lists(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    summed = call(ops._permute_pooled_embs_backward.default, grad, *ctx.saved_tensors)
    return by_position(ctx, {0: summed})


for _ending in ("", "_auto_grad", "_split", "_auto_grad_split"):
    fake(f"permute_pooled_embs{_ending}")(_same_shape)
    gradient(f"permute_pooled_embs{_ending}", _backward, _save_lists)
no_gradient("_permute_pooled_embs_backward", "permutations have no second derivative")
