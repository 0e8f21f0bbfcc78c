"""`torch.ops.fbgemm`: each op of the installed wheels, and a reason for each other name."""

import functools
from typing import Any

import torch

from ._discovery import MissingWheelError, PluginError, get_op, list_plugins, load_all
from ._missing import OPS, lacks
from ._torch_internals import OpNamespace, add_to_namespace, schema_of

_library = torch.library.Library("fbgemm", "FRAGMENT")


class MissingOpError(AttributeError, NotImplementedError):
    """An AttributeError, so that `hasattr(torch.ops.fbgemm, name)` tells the truth."""


def _why_absent(name: str) -> str:
    try:
        get_op(name)
    except (MissingWheelError, PluginError) as error:
        return str(error)
    except LookupError:
        pass
    return lacks(next((feature for feature in OPS if name in OPS[feature]), "such op"))


class _Namespace(OpNamespace):  # type: ignore[misc]
    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)  # Other libraries may define ops here too.
        except AttributeError:
            if name.startswith("_"):
                raise
        raise MissingOpError(f"torch.ops.fbgemm.{name}: {_why_absent(name)}")


def _alias(name: str, op: Any) -> None:
    # TorchScript archives and C++ ask the dispatcher for "fbgemm::<name>".
    _library.define(str(schema_of(op.default)).removeprefix("oprack::"))
    _library.impl(name, op, "CompositeImplicitAutograd")
    # Python gets the op itself, with all that is registered for it and no second dispatch.
    add_to_namespace(torch.ops.fbgemm, name, op)


@functools.cache  # An op can be defined only once, but a module can be reloaded.
def alias_ops() -> None:
    """A wheel that does not load is a warning here, and an error where its ops are used."""
    load_all()
    for name in dict.fromkeys(name for plugin in list_plugins() for name in plugin.ops):
        if hasattr(torch.ops.oprack, name):  # Wheels list their module classes too.
            _alias(name, getattr(torch.ops.oprack, name))
    torch.ops.fbgemm.__class__ = _Namespace
