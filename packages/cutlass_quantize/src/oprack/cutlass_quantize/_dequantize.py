"""Codes and scales as the float weights that they stand for."""

from typing import NamedTuple

import torch
from torch import Tensor

from .int4 import dequantize_int4


def dequantize_blocks(codes: Tensor, by_row: Tensor, along: int, dtype: torch.dtype) -> Tensor:
    """`by_row` has a scale for each `along` codes of each row."""
    outputs, inputs = codes.shape
    # On the CPU, Inductor would leave a partial block unwritten if one loop took it too.
    whole = inputs // along
    blocks = codes[:, : whole * along].reshape(outputs, whole, along).to(dtype)
    weight = blocks.mul_(by_row[:, :whole, None]).flatten(1)
    if whole * along == inputs:
        return weight
    return torch.cat([weight, codes[:, whole * along :].to(dtype).mul_(by_row[:, whole:])], 1)


class StackedWeights(NamedTuple):
    """One projection of all experts, as `fused_experts` takes it."""

    codes: Tensor
    scale: Tensor
    zero: Tensor | None
    order: Tensor | None
    inputs: int
    block_size: tuple[int, ...] | None
    group_size: int | None

    def dequantized(self, dtype: torch.dtype, outputs: slice = slice(None)) -> Tensor:
        """Return [experts, outputs, inputs]."""
        experts, all_outputs = self.codes.shape[:2]
        codes = self.codes[:, outputs]
        shape = *codes.shape[:2], self.inputs
        if self.zero is not None:
            scale, zero = (
                t[..., outputs].transpose(0, 1).flatten(1) for t in (self.scale, self.zero)
            )
            weight = dequantize_int4(
                codes.flatten(0, 1), scale, zero, self.inputs, self.group_size, dtype
            ).view(shape)
            if self.order is None:
                return weight
            return weight.gather(2, self.order.argsort(1)[:, None].expand(shape))
        if self.block_size is None:
            return codes.to(dtype).mul_(self.scale.reshape(experts, all_outputs, 1)[:, outputs])
        down, along = self.block_size
        by_row = self.scale[:, torch.arange(all_outputs, device=codes.device)[outputs] // down]
        return dequantize_blocks(codes.flatten(0, 1), by_row.flatten(0, 1), along, dtype).view(
            shape
        )
