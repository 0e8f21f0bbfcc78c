"""The benchmark harness. `python -m oprack.bench` runs the rows of `packages/*/benchmarks/`."""

from .rows import Race, Row, find_peer, size_of
from .workloads import backward_of, extra, jagged_lengths, offsets_of, sides_of

__all__ = [
    "Race",
    "Row",
    "backward_of",
    "extra",
    "find_peer",
    "jagged_lengths",
    "offsets_of",
    "sides_of",
    "size_of",
]
