"""The `torch.optim` optimizers of a step. A CUDA graph freezes all that they keep in Python."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ._runtime.torch_internals import version_of

Group = dict[str, Any]
Rate = tuple[Group, Tensor]  # A parameter group, and the learning rate that a graph reads for it.


def _takes_tensor_rate(group: Group) -> bool:
    on_gpu = group.get("fused") or group.get("capturable")
    return bool(on_gpu) and isinstance(group.get("lr"), (int, float))


def _with_subclasses(cls: type) -> set[type]:
    return {cls}.union(*map(_with_subclasses, cls.__subclasses__()))


def _refuse_scheduler(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "GraphedStep: a replay runs no Python, so step the learning-rate scheduler between the "
        "calls, outside the step function"
    )


class _Same:
    """Equal only for one and the same object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


class StepOptimizers:
    def __init__(self) -> None:
        self._inside: list[Optimizer] = []
        self._outside: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._in_step = False

    def note(self, optimizer: Optimizer, *_: Any) -> None:
        """A hook for the steps of all optimizers."""
        if optimizer not in self._inside:
            (self._inside.append if self._in_step else self._outside.add)(optimizer)

    def settings(self) -> list[Any]:
        """What a graph would freeze. `load_state_dict` replaces the groups and the state."""
        found: list[Any] = []
        for group in self._groups():
            skipped = ("params", "lr") if _takes_tensor_rate(group) else ("params",)
            values = (value for name, value in group.items() if name not in skipped)
            found += [_Same(group), *(_Same(v) if isinstance(v, Tensor) else v for v in values)]
        return found

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        before, self._in_step = self._outside_gradients(), True
        try:
            yield
        finally:
            self._in_step = False
        after = self._outside_gradients()
        if any(before.get(optimizer, now) != now for optimizer, now in after.items()):
            raise RuntimeError(
                "GraphedStep: a replay does not set `.grad`, so call the optimizer's step inside "
                "the step function"
            )

    @contextlib.contextmanager
    def in_capture(self, device: torch.device) -> Iterator[list[Rate]]:
        """Lend a tensor as the learning rate to each group that can take one."""
        groups = [group for group in self._groups() if _takes_tensor_rate(group)]
        rates = [(group, torch.zeros((), dtype=torch.float32, device=device)) for group in groups]
        with contextlib.ExitStack() as stack:
            for group, rate in rates:
                stack.callback(group.update, lr=group["lr"])
                group["lr"] = rate
            for scheduler in _with_subclasses(LRScheduler):
                if "step" in vars(scheduler):
                    stack.enter_context(mock.patch.object(scheduler, "step", _refuse_scheduler))
            stack.enter_context(self.in_step())
            yield rates

    def _groups(self) -> list[Group]:
        return [group for optimizer in self._inside for group in optimizer.param_groups]

    def _outside_gradients(self) -> dict[Optimizer, list[Any]]:
        return {
            optimizer: [
                (_Same(parameter.grad), version_of(parameter.grad))
                for group in optimizer.param_groups
                for parameter in group["params"]
                if parameter.grad is not None
            ]
            for optimizer in self._outside
            if optimizer not in self._inside
        }
