"""The `oprack.ops` entry points: one per wheel, naming a package that holds an `ops.json`."""

import difflib
import importlib
import importlib.util
import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

GROUP = "oprack.ops"


class PluginError(ImportError):
    """An installed op wheel does not load."""


class MissingWheelError(LookupError):
    """The op or feature belongs to a wheel that is not installed."""


@dataclass(frozen=True)
class Plugin:
    """An installed op wheel. `error` says why its list of ops could not be read, if so."""

    feature: str
    wheel: str
    version: str
    module: str
    ops: tuple[str, ...] = ()
    error: str | None = None

    def load(self) -> ModuleType:
        """Import the package, which registers its ops as `torch.ops.oprack.*`."""
        try:
            return importlib.import_module(self.module)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise PluginError(f"{self.wheel} failed to load: {cause}") from error


def _read_ops(module: str) -> tuple[str, ...]:
    spec = importlib.util.find_spec(module)
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError(f"there is no package {module}")
    return tuple(json.loads(Path(spec.submodule_search_locations[0], "ops.json").read_bytes()))


def _describe(entry: metadata.EntryPoint) -> Plugin:
    wheel, version = (entry.dist.name, entry.dist.version) if entry.dist else (entry.name, "")
    try:
        return Plugin(entry.name, wheel, version, entry.value, _read_ops(entry.value))
    except Exception as error:  # Whatever a plugin does wrong, the others are still listed.
        cause = f"{type(error).__name__}: {error}"
        return Plugin(entry.name, wheel, version, entry.value, error=cause)


def list_plugins() -> list[Plugin]:
    """Describe the installed op wheels, without importing them or torch."""
    plugins = map(_describe, metadata.entry_points(group=GROUP))
    return sorted(plugins, key=lambda plugin: plugin.feature)


def _not_found(kind: str, name: str, plugins: list[Plugin]) -> LookupError:
    """Explain a missing "op" or "feature" from the catalog of oprack's own wheels."""
    catalog = json.loads(Path(__file__).with_name("catalog.json").read_bytes())
    known = [n for plugin in plugins for n in (plugin.ops if kind == "op" else [plugin.feature])]
    for wheel, entry in catalog.items():
        names = entry["ops"] if kind == "op" else [entry["feature"]]
        known += names
        if name in names:
            cure = f"in an oprack checkout, run `pip install ./packages/{entry['feature']}`"
            for plugin in plugins:
                if plugin.feature == entry["feature"]:
                    state = f"broken ({plugin.error})" if plugin.error else "too old"
                    cause = f"the installed {plugin.version} is {state}"
                    return MissingWheelError(f"{name} is in {wheel}, but {cause}; {cure}")
            return MissingWheelError(f"{name} is in {wheel}, which is not installed; {cure}")
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"; did you mean {close[0]!r}?" if close else "; see `oprack list`"
    return LookupError(f"oprack has no {kind} {name!r}{hint}")


def load(feature: str) -> ModuleType:
    """Import one wheel's package by its feature name, such as "jagged_cumsum"."""
    plugins = list_plugins()
    for plugin in plugins:
        if plugin.feature == feature:
            return plugin.load()
    raise _not_found("feature", feature, plugins)


def load_all() -> dict[str, ModuleType]:
    """Import every installed wheel, by feature name. One that fails is a warning."""
    modules = {}
    for plugin in list_plugins():
        try:
            modules[plugin.feature] = plugin.load()
        except PluginError as error:
            warnings.warn(str(error), stacklevel=2)
    return modules


def get_op(name: str) -> Callable[..., Any]:
    """Return the function or module class of that name, loading only the wheel that has it."""
    plugins = list_plugins()
    for plugin in plugins:
        if name in plugin.ops:
            return getattr(plugin.load(), name)
    raise _not_found("op", name, plugins)
