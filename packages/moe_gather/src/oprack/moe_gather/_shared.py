"""Pieces of the fake kernels and gradients of several ops."""

from typing import Any

import torch
from torch import Tensor


def fp8_rows(like: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The results of a quantizing op, as wide as `like`."""
    values = like.new_empty((rows, like.shape[1]), dtype=torch.float8_e4m3fn)
    return values, like.new_empty((rows,), dtype=torch.float32)


def save_inputs(ctx: Any, inputs: tuple[Tensor | None, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)
