"""Fake kernels, which give the shapes of an op's results for tracing and the meta device."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .kernels import library
from .torch_internals import tree_leaves

Function = TypeVar("Function", bound=Callable[..., Any])


def fake(name: str) -> Callable[[Function], Function]:
    """Register the decorated function as the op's fake and meta kernel."""

    def register(function: Function) -> Function:
        def checked(*arguments: Any) -> Any:
            # One meta tensor brings a call here, where it would quietly do nothing to the others.
            leaves = tree_leaves(arguments)
            devices = {str(leaf.device) for leaf in leaves if isinstance(leaf, torch.Tensor)}
            if len(devices) > 1:
                raise RuntimeError(f"{name}: its tensors are on {' and '.join(sorted(devices))}")
            try:
                return function(*arguments)
            except (IndexError, ValueError, ZeroDivisionError) as error:
                raise RuntimeError(f"{name}: the sizes of its arguments do not fit") from error

        torch.library.register_fake(f"oprack::{name}", checked, lib=library)
        return function

    return register


def rows_like(tensor: torch.Tensor, rows: int | None) -> torch.Tensor:
    """For fake kernels: `tensor` with another first size, which depends on the data if None."""
    size = torch.library.get_ctx().new_dynamic_size() if rows is None else rows
    return tensor.new_empty((size, *tensor.shape[1:]))
