"""Ops that are written in Python, from other ops."""

from collections.abc import Callable
from typing import Any

import torch

from .kernels import library, ops
from .torch_internals import decompose_in_export


def define_op(schema: str, function: Callable[..., Any]) -> None:
    """Define an op that `function` composes from others, taking its gradient from them."""
    name = library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    library.impl(name, function, "CompositeImplicitAutograd")
    decompose_in_export(getattr(ops, name).default, function)
