"""An op's part in autograd: its gradient, or the refusal of one."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.compiler import is_compiling

from .calls import QuickPacket, refuse_forward_mode
from .fakes import fake
from .kernels import library, ops
from .torch_internals import (
    AutogradInfo,
    BelowAutograd,
    any_requires_grad,
    in_transform,
    kernel_of,
    make_autograd_impl,
)


def gradient(
    name: str, backward: Callable[..., Any], setup: Callable[..., None] | None = None
) -> None:
    """Register the op's gradient, as `torch.library.register_autograd` takes it.

    This builds the same kernel as that function does, and adds a refusal of forward mode.
    """
    kernel = make_autograd_impl(getattr(ops, name).default, AutogradInfo(backward, setup))

    def with_autograd(*arguments: Any, **keywords: Any) -> Any:
        refuse_forward_mode(name, arguments)
        return kernel(*arguments, **keywords)

    library.impl(name, with_autograd, "Autograd", with_keyset=True)
    getattr(ops, name).__class__ = QuickPacket


def by_position(ctx: Any, gradients: dict[int, Any]) -> tuple[Any, ...]:
    """What a backward returns: `gradients` at their arguments' positions, and None elsewhere."""
    return tuple(
        gradients.get(i, [None] * len(needed) if isinstance(needed, list) else None)
        for i, needed in enumerate(ctx.needs_input_grad)
    )


def no_gradient(name: str, advice: str) -> None:
    """Make a gradient through the op an error; torch's default would only warn."""

    def backward(*_: Any) -> NoReturn:
        raise RuntimeError(f"{name} is not differentiable; {advice}")

    gradient(name, backward)


def in_place(op: Any, position: int, advice: str) -> Callable[..., None]:
    """Register an op that returns nothing and changes the argument at `position`.

    Autograd learns of the change, and a gradient through it is an error; `register_autograd`
    refuses such ops. Returns the quickest way to call it.
    """
    name = op.name().removeprefix("oprack::")

    class Change(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, target: torch.Tensor, *others: Any) -> torch.Tensor:
            with BelowAutograd():
                op(*others[:position], target, *others[position:])
            ctx.mark_dirty(target)
            return target

        @staticmethod
        def backward(*_: Any) -> NoReturn:
            raise RuntimeError(f"{name} is not differentiable; {advice}")

    change: Callable[..., Any] = Change.apply

    def with_autograd(*arguments: Any) -> None:
        refuse_forward_mode(name, arguments)
        if torch.is_grad_enabled() and any_requires_grad(*arguments):
            # A changed view must be the first input.
            change(arguments[position], *arguments[:position], *arguments[position + 1 :])
            return
        with BelowAutograd():
            kernel_of(op)(*arguments)
        torch.autograd.graph.increment_version(arguments[position])

    def run(*arguments: Any) -> None:
        (op if is_compiling() or in_transform() else with_autograd)(*arguments)

    library.impl(name, with_autograd, "Autograd")
    fake(name)(lambda *_: None)
    return run
