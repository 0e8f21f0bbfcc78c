"""Copying column ranges between pooled embeddings, by a plan that lives on their device."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ._runtime import call, fake, gradient, no_gradient, ops


def permute_multi_embedding(
    pooled_embs: Sequence[Tensor],
    permutes: Tensor,
    in_shapes: Tensor,
    out_shapes: Tensor,
    out_lengths: Sequence[int],
) -> list[Tensor]:
    """Copy column ranges of the [B, W_i] inputs into [B, out_lengths[j]] outputs.

    `kt_regroup_arguments` makes the last four arguments; make them once and reuse them.

    Args:
        pooled_embs: tensors of one dtype, which can be any, with any strides.
        permutes: int32 or int64 [P, 6], each row (input, output, input column, output column,
            width, link). The link is not read. Output columns that no row covers are zero.
        in_shapes: the input widths, on the same device.
        out_shapes: the output widths, on the same device.
        out_lengths: the output widths.

    Columns that are copied twice add their gradients, and unused ones get zero.
    """
    return call(
        ops.permute_multi_embedding.default,
        pooled_embs,
        permutes,
        in_shapes,
        out_shapes,
        out_lengths,
    )


def permute_multi_embedding_function(
    pooled_embs: Sequence[Tensor],
    permutes: Tensor,
    in_shapes: Tensor,
    out_shapes: Tensor,
    out_lengths: Sequence[int],
    reverse: bool = False,
) -> list[Tensor]:
    """`permute_multi_embedding` without a gradient, or with `reverse` its backward pass.

    For the latter, pass output-shaped float tensors, the same `permutes`, the two shape tensors
    swapped, and the input widths. Repeats add up in fp32, in the order of `permutes`.
    """
    return call(
        ops.permute_multi_embedding_function.default,
        pooled_embs,
        permutes,
        in_shapes,
        out_shapes,
        out_lengths,
        reverse,
    )


@fake("permute_multi_embedding")
@fake("permute_multi_embedding_function")
def _outputs(
    pooled_embs: list[Tensor],
    permutes: Tensor,
    in_shapes: Tensor,
    out_shapes: Tensor,
    out_lengths: list[int],
    reverse: bool = False,
) -> list[Tensor]:
    return [pooled_embs[0].new_empty((pooled_embs[0].shape[0], width)) for width in out_lengths]


def _save_plan(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    pooled_embs, permutes, in_shapes, out_shapes, _ = inputs
    ctx.save_for_backward(permutes, out_shapes, in_shapes)
    ctx.in_lengths = [embs.shape[1] for embs in pooled_embs]


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    permutes, out_shapes, in_shapes = ctx.saved_tensors
    summed = permute_multi_embedding_function(
        grads, permutes, out_shapes, in_shapes, ctx.in_lengths, reverse=True
    )
    return summed, None, None, None, None


gradient("permute_multi_embedding", _backward, _save_plan)
no_gradient("permute_multi_embedding_function", "use permute_multi_embedding")
