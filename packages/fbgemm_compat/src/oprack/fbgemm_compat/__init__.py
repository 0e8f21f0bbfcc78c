"""Decides whether `import fbgemm_gpu` gives oprack or FBGEMM.

It is oprack if FBGEMM is not installed, or if OPRACK_REPLACE_FBGEMM is 1. The wheel's .pth file
imports this package as each interpreter starts, so it must itself import next to nothing.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

_SWITCH = "OPRACK_REPLACE_FBGEMM"
_TOP = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


class _Switch:
    """A finder that reads the variable at the import, so that a program can still set it."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "fbgemm_gpu":
            return None
        value = os.environ.get(_SWITCH) or "0"
        if value not in ("0", "1"):
            raise ValueError(f"{_SWITCH} must be 0 or 1, but is {value!r}")
        for folder in sys.path if value == "0" else ():
            spec = PathFinder.find_spec(name, [folder])
            # A folder that an uninstall has left behind has no loader.
            if spec and spec.loader and spec.submodule_search_locations:
                return spec
        from importlib.util import spec_from_file_location

        return spec_from_file_location(name, os.path.join(_TOP, "fbgemm_gpu.py"))


sys.meta_path.insert(0, _Switch)
