"""Scales tensors."""

from ._doctor import self_test
from ._runtime import build_info, check_errors
from .scale import scale_values

__all__ = ["build_info", "check_errors", "scale_values", "self_test"]
