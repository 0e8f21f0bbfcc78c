"""The benchmark harness. `python -m oprack.bench` runs the rows of `packages/*/benchmarks/`."""

from .rows import Race, Row, find_peer, size_of
from .workloads import (
    backward_of,
    extra,
    host_time,
    id_sampler,
    jagged_lengths,
    offsets_of,
    sides_of,
    with_gradient,
)

__all__ = [
    "Race",
    "Row",
    "backward_of",
    "extra",
    "find_peer",
    "host_time",
    "id_sampler",
    "jagged_lengths",
    "offsets_of",
    "sides_of",
    "size_of",
    "with_gradient",
]
