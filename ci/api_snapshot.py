"""The public interface, as ci/api.json records it. Run this file to add what is new to the record.

It refuses while anything in the record is gone or has changed so that a caller could break.
"""

import enum
import importlib
import inspect
import itertools
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from oprack import core
from oprack.core.torch_internals import all_op_names, parse_schema, schema_of
from oprack.fbgemm_compat._submodules import MODULES

RECORD = Path(__file__).with_name("api.json")
Api = dict[str, str]  # By name: a schema, a list of parameters, an enum's value, or nothing.


def _parameters(function: Callable[..., Any]) -> str:
    """As "a; b=1; *; c=2". A default may hold commas."""
    words: list[str] = []
    for each in inspect.signature(function).parameters.values():
        if each.kind == each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        words.append(str(each.replace(annotation=each.empty)))
    return "; ".join(words)


def members(kind: type) -> Iterator[tuple[str, Any]]:
    """The public methods and properties that oprack gives a class."""
    for name in dir(kind):
        owner = next(base for base in kind.__mro__ if name in vars(base) or base is object)
        if owner.__module__.startswith("oprack.") and not name.startswith("_"):
            member = getattr(kind, name)
            if inspect.isroutine(member) or isinstance(member, property):
                yield name, member


def _describe(name: str, thing: Any) -> Api:
    if isinstance(thing, type) and issubclass(thing, enum.Enum):
        api = {f"{name}.{each.name}": f"value={each.value!r}" for each in thing}
    elif isinstance(thing, type) and issubclass(thing, BaseException):
        api = {name: ""}
    else:
        api = {name: _parameters(thing) if callable(thing) else ""}
    for key, member in members(thing) if isinstance(thing, type) else ():
        api |= _describe(f"{name}.{key}", member)
    return api


def current() -> Api:
    api = {f"fbgemm_gpu.{module}.{name}": "" for module in MODULES for name in MODULES[module]}
    support = map(importlib.import_module, ["oprack.core", "oprack.bench", "oprack.testing"])
    for module in [*core.load_all().values(), *support]:
        for name in module.__all__:
            api |= _describe(f"{module.__name__}.{name}", getattr(module, name))
    for name in all_op_names():
        if name.startswith("oprack::") and not name.startswith("oprack::_"):
            op = getattr(torch.ops.oprack, name.removeprefix("oprack::"))
            api[name] = str(schema_of(op.default))
    return {name: text for name, text in api.items() if ".test_" not in name}


def _parse(parameters: str) -> tuple[dict[str, str], list[str]]:
    """Each name's default, or "" if it has none, and the names that can be given by position."""
    defaults = {word.partition("=")[0]: word.partition("=")[2] for word in parameters.split("; ")}
    defaults.pop("", None)
    positional = list(itertools.takewhile(lambda name: name[0] != "*", defaults))
    defaults.pop("*", None)
    return defaults, positional


def _still_takes(old: str, new: str) -> bool:
    """Whether every call that suited the old parameters means the same with the new."""
    (before, old_positional), (after, positional) = _parse(old), _parse(new)
    return (
        positional[: len(old_positional)] == old_positional
        and all(name in after and before[name] in ("", after[name]) for name in before)
        and all(after[name] or name[0] == "*" for name in after.keys() - before.keys())
    )


def _schema_still_fits(old: str, new: str) -> bool:
    before = parse_schema(old)
    after = parse_schema(new)
    defaults = [(each.name, each.default_value) for each in after.arguments]
    return after.is_backward_compatible_with(before) and all(
        (each.name, each.default_value) in defaults for each in before.arguments
    )


def breaks(recorded: Api, now: Api) -> list[str]:
    found = []
    for name, old in recorded.items():
        fits = _schema_still_fits if "::" in name else _still_takes
        if name not in now:
            found.append(f"{name} is gone")
        elif not fits(old, now[name]):
            found.append(f"{name} was ({old}) and is ({now[name]})")
    return found


if __name__ == "__main__":
    api = current()
    if found := breaks(json.loads(RECORD.read_text()), api):
        sys.exit("\n".join(found))
    RECORD.write_text(json.dumps(api, indent=0, sort_keys=True) + "\n")
