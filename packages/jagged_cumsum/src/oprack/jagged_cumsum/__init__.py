"""Prefix sums for jagged tensors."""

from ._doctor import self_test
from ._runtime import build_info, check_errors
from .cumsum import (
    asynchronous_complete_cumsum,
    asynchronous_exclusive_cumsum,
    asynchronous_inclusive_cumsum,
)

__all__ = [
    "asynchronous_complete_cumsum",
    "asynchronous_exclusive_cumsum",
    "asynchronous_inclusive_cumsum",
    "build_info",
    "check_errors",
    "self_test",
]
