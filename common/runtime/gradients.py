"""An op's part in autograd: its gradient, or the refusal of one."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.compiler import is_compiling

from .calls import QuickPacket, recorders, refuse_forward_mode
from .fakes import fake
from .kernels import library, ops
from .recording import Recorder
from .torch_internals import (
    BelowAutograd,
    after_autograd_keys,
    any_requires_grad,
    in_transform,
    kernel_of,
)


def gradient(
    name: str, backward: Callable[..., Any], setup: Callable[..., None] | None = None
) -> None:
    """Register the op's gradient, as `torch.library.register_autograd` takes it.

    Unlike that function's kernel, this one is quick, and refuses forward mode.
    """
    packet = getattr(ops, name)
    op = packet.default
    recorder = Recorder(op, backward, setup)

    def with_autograd(keys: Any, *arguments: Any) -> Any:
        refuse_forward_mode(name, arguments)
        if torch.is_grad_enabled() and any_requires_grad(*arguments):
            return recorder.from_dispatcher(arguments)
        with BelowAutograd():
            return op.redispatch(keys & after_autograd_keys, *arguments)

    library.impl(name, with_autograd, "Autograd", with_keyset=True)
    recorders[kernel_of(op)] = recorders[kernel_of(packet)] = recorder.from_python
    packet.__class__ = QuickPacket


def by_position(ctx: Any, gradients: dict[int, Any]) -> tuple[Any, ...]:
    """What a backward returns: `gradients` at their arguments' positions, and None elsewhere."""
    return tuple(map(gradients.get, range(len(ctx.needs_input_grad))))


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
