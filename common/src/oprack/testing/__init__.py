"""Test support for op wheels. Run pytest with `-p oprack.testing.plugin`."""

from .conformance import BadInput, Conformance
from .oracle import AgainstFbgemm
from .tensors import FLOATS, INDICES, assert_same_bits, poisoned_allocations, to_device

__all__ = [
    "FLOATS",
    "INDICES",
    "AgainstFbgemm",
    "BadInput",
    "Conformance",
    "assert_same_bits",
    "poisoned_allocations",
    "to_device",
]
