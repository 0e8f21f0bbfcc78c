"""Whose `fbgemm_gpu` an import would give: FBGEMM's, or that of oprack-fbgemm-compat."""

import importlib.util
import os
from importlib import metadata
from typing import Literal

from .diagnosis import Problem

SWITCH = "OPRACK_REPLACE_FBGEMM"
_WHEEL = "oprack-fbgemm-compat"


def fbgemm_provider() -> Literal["oprack", "FBGEMM"] | None:
    """Say what `import fbgemm_gpu` gives here, without importing it; None if it would fail."""
    spec = importlib.util.find_spec("fbgemm_gpu")
    if spec is None or spec.origin is None:  # The latter is a folder left by an uninstall.
        return None
    return "FBGEMM" if spec.submodule_search_locations else "oprack"


def examine_provider() -> tuple[str, list[Problem]]:
    """For `oprack doctor`: a line that describes the provider, and its problems."""
    try:
        provider = fbgemm_provider()
    except ValueError as error:
        return "none", [Problem(str(error), f"set {SWITCH}=1, or unset it")]
    version = next((wheel.version for wheel in metadata.distributions(name=_WHEEL)), None)
    if provider == "oprack":
        return f"oprack ({_WHEEL} {version})", []
    line = provider or "none"
    if os.environ.get(SWITCH) != "1":
        return line + f" ({SWITCH}=1 selects oprack)" * bool(version), []
    if version:
        cause = f"{SWITCH} is 1, but Python has not read the .pth file of {_WHEEL}"
        cure = "install it without --target, or `import oprack.fbgemm_compat` before all else"
    else:
        cause = f"{SWITCH} is 1, but {_WHEEL} is not installed"
        cure = "in an oprack checkout, run `pip install ./packages/fbgemm_compat`"
    return line, [Problem(cause, cure)]
