"""Sums and positions within the segments of a flat tensor."""

from typing import Any

import torch
from torch import Tensor

from ._runtime import call, fake, gradient, ops, rows_like


def segment_sum_csr(batch_size: int, csr_seg: Tensor, values: Tensor) -> Tensor:
    """Return `values[csr_seg[i] * batch_size : csr_seg[i + 1] * batch_size].sum()` for each i.

    `values` is read as flat. It is int32, int64, fp32, fp16 or bf16, and the sums keep its dtype.
    Floats are summed in fp64, in a fixed order; an integer sum that overflows is an error.
    """
    return call(ops.segment_sum_csr.default, batch_size, csr_seg, values)


def offsets_range(offsets: Tensor, range_size: int) -> Tensor:
    """Return each element's position within its segment: [0, 2, 2] and 5 give [0, 1, 0, 1, 2].

    `offsets` starts at 0 and has no end entry. The result has its dtype.
    """
    return ops.offsets_range.default(offsets, range_size)


@fake("segment_sum_csr")
def _sums(batch_size: int, csr_seg: Tensor, values: Tensor) -> Tensor:
    return values.new_empty((csr_seg.numel() - 1,))


@fake("offsets_range")
def _positions(offsets: Tensor, range_size: int) -> Tensor:
    return rows_like(offsets, range_size)


def _save_segments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.batch_size, csr_seg, values = inputs
    ctx.save_for_backward(csr_seg)
    ctx.count, ctx.shape = values.numel(), values.shape


def _spread(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
    bounds = ctx.saved_tensors[0].long() * ctx.batch_size
    passed = torch.searchsorted(bounds, torch.arange(ctx.count, device=grad.device), right=True)
    return None, None, torch.nn.functional.pad(grad, (1, 1))[passed].view(ctx.shape)


gradient("segment_sum_csr", _spread, _save_segments)
