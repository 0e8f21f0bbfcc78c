"""A third party's op wheel, in plain PyTorch."""

from importlib import metadata
from typing import Any

import torch
from torch import Tensor

__all__ = ["build_info", "check_errors", "scale_rows", "self_test"]


@torch.library.custom_op("oprack::scale_rows", mutates_args=())
def _scale_rows(x: Tensor, scales: Tensor) -> Tensor:
    output = _checked_output(x, scales)
    return torch.mul(x, scales[:, None], out=output)


@_scale_rows.register_fake
def _checked_output(x: Tensor, scales: Tensor) -> Tensor:
    if x.dim() != 2 or scales.shape != x.shape[:1]:
        raise RuntimeError(f"scale_rows: scales {[*scales.shape]} do not fit x {[*x.shape]}")
    if x.dtype not in (torch.float32, torch.float16, torch.bfloat16) or scales.dtype != x.dtype:
        raise RuntimeError(f"scale_rows: x is {x.dtype} and scales is {scales.dtype}")
    if scales.device != x.device:
        raise RuntimeError(
            f"scale_rows: scales is on {scales.device}, but the op runs on {x.device}"
        )
    return x.new_empty(x.shape)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    x, scales = ctx.saved_tensors
    return scale_rows(grad, scales), (grad * x).sum(1, dtype=x.dtype)


_scale_rows.register_autograd(
    _backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


def scale_rows(x: Tensor, scales: Tensor) -> Tensor:
    """Multiply each row of `x`, [rows, width], by its element of `scales`."""
    return torch.ops.oprack.scale_rows(x, scales)


def build_info() -> dict[str, Any]:
    """It has no CUDA code of its own, which `architectures` of None says."""
    return {"version": metadata.version("scaled-rows"), "cuda": None, "architectures": None}


def check_errors() -> None:
    """Every error here is raised at once, so there is no record to look at."""


def self_test(device: str = "cpu") -> None:
    x = torch.tensor([[1.0, 2.0]], device=device)
    torch.testing.assert_close(scale_rows(x, x[0, 1:]), 2 * x)
