"""The benchmark harness. `python -m oprack.bench` runs the rows of `packages/*/benchmarks/`."""

from .rows import Race, Row, find_peer, size_of

__all__ = ["Race", "Row", "find_peer", "size_of"]
