"""Calling an op with as little host time as its arguments allow."""

from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from .torch_internals import (
    BelowAutograd,
    OpOverloadPacket,
    any_requires_grad,
    in_forward_mode,
    in_transform,
    kernel_of,
    tree_leaves,
)


def refuse_forward_mode(name: str, *arguments: Any) -> None:
    """Raise if an argument carries a tangent, which torch would drop without a word."""
    if not in_forward_mode():
        return
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, torch.Tensor) and forward_ad.unpack_dual(leaf).tangent is not None:
            raise NotImplementedError(f"{name} does not support forward-mode differentiation")


def call(op: Any, *arguments: Any) -> Any:
    """Call an op, skipping its autograd kernel when that would have nothing to do.

    That kernel is Python, and costs more host time than all the rest of a call.
    """
    traced = is_compiling() or in_transform() or in_forward_mode()
    if traced or (torch.is_grad_enabled() and any_requires_grad(*arguments)):
        return op(*arguments)
    with BelowAutograd():
        return kernel_of(op)(*arguments)


class QuickPacket(OpOverloadPacket):  # type: ignore[misc]
    """Does for callers of `torch.ops.oprack.<name>` what `call` does."""

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        tracks = torch.is_grad_enabled() and any_requires_grad(*arguments, **keywords)
        if tracks or is_compiling() or in_transform() or in_forward_mode():
            return kernel_of(self)(*arguments, **keywords)
        with BelowAutograd():
            return kernel_of(self)(*arguments, **keywords)
