"""Find, load and look up the installed op wheels. Importing this does not import torch."""

from .discovery import MissingWheelError, Plugin, PluginError, get_op, list_plugins, load, load_all
from .provider import fbgemm_provider

__all__ = [
    "MissingWheelError",
    "Plugin",
    "PluginError",
    "fbgemm_provider",
    "get_op",
    "list_plugins",
    "load",
    "load_all",
]
