"""Reading FBGEMM's options. A wheel links this file as `_options.py`, beside `enums.py`."""

import enum
import os
from collections.abc import Callable, Collection
from typing import Any, NoReturn, TypeVar

from .enums import BoundsCheckMode, SparseType

Member = TypeVar("Member", bound=enum.Enum)

_BOUNDS_VARIABLE = "FBGEMM_TBE_BOUNDS_CHECK_MODE"

FLOATS = (SparseType.FP32, SparseType.FP16, SparseType.BF16)


class Options:
    """Reads the options of a class or a function, and names it in its errors."""

    def __init__(self, owner: Callable[..., Any]) -> None:
        self.module = owner.__name__

    def invalid(self, problem: str) -> NoReturn:
        raise ValueError(f"{self.module}: {problem}")

    def refuse(self, option: str, instead: str = "") -> NoReturn:
        raise NotImplementedError(
            f"{self.module}: {option} is not supported{instead and '; use ' + instead}"
        )

    def refuse_if_set(self, **options: Any) -> None:
        for name, value in options.items():
            if value:
                self.refuse(f"{name}={value!r}")

    def choose(
        self, name: str, value: Any, kind: type[Member], supported: Collection[Member] = ()
    ) -> Member:
        """Return `value` as a supported member. It may be FBGEMM's own member, or a raw value."""
        raw = getattr(value, "value", value)
        for member in supported or kind:  # torch 2.11 can compile this loop only with `supported`.
            if member.value == raw:
                return member
        for member in kind:
            if member.value == raw:
                self.refuse(f"{name}={member.name}", " or ".join(each.name for each in supported))
        self.invalid(f"{name} must be a {kind.__name__}, but is {value!r}")

    def bounds_mode(self, value: Any) -> BoundsCheckMode:
        name, forced = "bounds_check_mode", os.environ.get(_BOUNDS_VARIABLE)
        if forced:
            name, value = _BOUNDS_VARIABLE, int(forced) if forced.isdecimal() else forced
        return BoundsCheckMode[self.choose(name, value, BoundsCheckMode).name.removeprefix("V2_")]

    def check_others(
        self, given: dict[str, Any], hints: Collection[str], only_when_off: Collection[str]
    ) -> None:
        """For options that are ignored, and for those of missing features."""
        for name, value in given.items():
            if name in only_when_off:
                self.refuse_if_set(**{name: value})
            elif name not in hints:
                raise TypeError(f"{self.module}: unexpected keyword argument {name!r}")
