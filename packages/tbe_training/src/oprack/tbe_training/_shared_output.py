"""`vbe_output`: several modules write the blocks of their variable batches into one buffer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._arguments import Batch
from ._runtime import ops, refuse_forward_mode


class _PlaceBlocks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, buffer: Tensor, packed: Tensor, starts: Tensor, sizes: list[int], in_place: bool
    ) -> Tensor:
        if in_place:
            ctx.mark_dirty(buffer)
        else:
            buffer = buffer.clone()
        ops._tbe_copy_blocks.default(buffer, packed, starts, sizes, False)
        ctx.save_for_backward(starts)
        ctx.sizes = sizes
        return buffer

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (starts,) = ctx.saved_tensors
        packed = grad.new_empty(sum(ctx.sizes))
        ops._tbe_copy_blocks.default(packed, grad.detach(), starts, ctx.sizes, True)
        # The earlier modules read only their own blocks, so ours need not be zeroed.
        return grad, packed, None, None, None


def place_blocks(buffer: Tensor, packed: Tensor, starts: Tensor, batch: Batch) -> Tensor:
    """Write the blocks of `packed` into `buffer`, at `starts[rank][feature]`, and return it."""
    refuse_forward_mode("vbe_output of SplitTableBatchedEmbeddingBagsCodegen", buffer)
    assert batch.batch_sizes is not None and batch.widths is not None
    ranks = len(batch.batch_sizes) // len(batch.widths)
    sizes = [
        batch.batch_sizes[feature * ranks + rank] * width
        for rank in range(ranks)
        for feature, width in enumerate(batch.widths)
    ]
    if starts.is_cpu:
        starts = starts.to(buffer.device, non_blocking=True)
    place: Callable[..., Tensor] = _PlaceBlocks.apply
    if torch.compiler.is_compiling():  # Which cannot trace `mark_dirty`.
        return buffer.copy_(place(buffer, packed, starts, sizes, False))
    return place(buffer, packed, starts, sizes, True)
