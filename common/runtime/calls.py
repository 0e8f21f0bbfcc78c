"""Calling an op with as little host time as its arguments allow.

An op's autograd kernel is Python, and reaching it through the dispatcher costs more than all the
rest of a call. So a plain eager call does that kernel's work first, and enters the dispatcher below
it, where the profiler, dispatch modes and tensor subclasses still see the op.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .torch_internals import (
    BelowAutograd,
    OpOverloadPacket,
    any_requires_grad,
    in_forward_mode,
    in_transform,
    is_traced,
    kernel_of,
    tree_leaves,
)

# By `kernel_of(op)`: its `Recorder.from_python`.
recorders: dict[Any, Callable[[tuple[Any, ...]], Any]] = {}


def refuse_forward_mode(name: str, *arguments: Any) -> None:
    """Raise if an argument carries a tangent, which torch would drop without a word."""
    if not in_forward_mode():
        return
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, torch.Tensor) and forward_ad.unpack_dual(leaf).tangent is not None:
            raise NotImplementedError(f"{name} does not support forward-mode differentiation")


def call(op: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Call an op, without the dispatcher's way through its autograd kernel where that is safe."""
    if is_dynamo_compiling():
        return op(*arguments, **keywords)
    kernel, guard = kernel_of(op), None
    if is_traced():
        pass
    elif not (is_grad_enabled() and (any_requires_grad(*arguments, **keywords) or in_transform())):
        guard = BelowAutograd()  # It acts for as long as it lives; `with` would add two calls.
    elif not keywords and kernel in recorders:
        result = recorders[kernel](arguments)
        if result is not NotImplemented:
            return result
    try:
        return kernel(*arguments, **keywords)  # `torch.jit.trace` needs one line for all its runs.
    finally:
        del guard


class QuickPacket(OpOverloadPacket):  # type: ignore[misc]
    """Gives callers of `torch.ops.oprack.<name>` the same."""

    __call__ = call
