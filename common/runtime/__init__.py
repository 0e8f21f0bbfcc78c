"""Loads a wheel's kernel library and registers the Python side of its ops.

Every op wheel links this folder into its own package as `_runtime`, so wheels share no file.
"""

from .calls import call, refuse_forward_mode
from .composite import define_op
from .fakes import fake, rows_like
from .gradients import by_position, gradient, in_place, no_gradient
from .kernels import build_info, check_errors, library, ops

__all__ = [
    "build_info",
    "by_position",
    "call",
    "check_errors",
    "define_op",
    "fake",
    "gradient",
    "in_place",
    "library",
    "no_gradient",
    "ops",
    "refuse_forward_mode",
    "rows_like",
]
