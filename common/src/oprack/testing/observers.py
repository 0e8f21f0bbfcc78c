"""The ways to watch a call. Each returns the names of the oprack ops that it has seen."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from oprack.core.torch_internals import TorchDispatchMode

from .description import Arguments
from .tensors import map_tensors

Call = Callable[..., Any]


def _ours(names: Iterable[Any]) -> set[str]:
    return set(re.findall(r"oprack(?:::|\.)(\w+)", " ".join(map(str, names))))


def profiler(call: Call, arguments: Arguments) -> set[str]:
    with torch.autograd.profiler.profile() as profile:
        call(*arguments)
    return _ours(event.name for event in profile.function_events)


def dispatch_mode(call: Call, arguments: Arguments) -> set[str]:
    seen = []

    class Notes(TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append(op)
            return op(*args, **kwargs or {})

    with Notes():
        call(*arguments)
    return _ours(seen)


def function_mode(call: Call, arguments: Arguments) -> set[str]:
    seen = []

    class Notes(TorchFunctionMode):
        def __torch_function__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append(op)
            return op(*args, **kwargs or {})

    with Notes():
        call(*arguments)
    return _ours(seen)


def subclass(call: Call, arguments: Arguments) -> set[str]:
    seen = []

    class Notes(Tensor):
        @classmethod
        def __torch_function__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append(op)
            return super().__torch_function__(op, types, args, kwargs)  # type: ignore[no-untyped-call]

    call(*map_tensors(lambda tensor: tensor.as_subclass(Notes), arguments))
    return _ours(seen)


OBSERVERS = profiler, dispatch_mode, function_mode, subclass
