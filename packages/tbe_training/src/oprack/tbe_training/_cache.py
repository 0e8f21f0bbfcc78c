"""The cache on the GPU for the rows of MANAGED_CACHING tables. csrc/cache/cache.h describes it."""

import collections
import contextlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._arguments import Batch, CacheArguments, ForwardOptions, Tables, Update
from ._cache_layout import CacheLayout
from ._runtime import ops
from ._runtime.torch_internals import kernel_of
from ._stream_order import StreamOrder

_fill = kernel_of(ops._tbe_fill_cache.default)
_forward = kernel_of(ops._tbe_cached_forward.default)
_update = kernel_of(ops._tbe_cached_update.default)
_MOST_WAITING = 100


class CacheStatistics(NamedTuple):
    """What the cache of a table module has done.

    Attributes:
        requested: the distinct rows of each forward's batch, added up.
        missed: the rows that a forward or a prefetch did not find in the cache.
        bytes_read, bytes_written: what the cache moved from and to host memory. A row that found
            no room is used in host memory, and does not count here.
    """

    requested: int = 0
    missed: int = 0
    bytes_read: int = 0
    bytes_written: int = 0

    @property
    def hit_rate(self) -> float:
        return max(0.0, 1 - self.missed / self.requested) if self.requested else 0.0


class _Prefetch(NamedTuple):
    tables: Tables
    batch: Batch
    stream: torch.cuda.Stream | None


class RowCache:
    """Its operations run one at a time, on whichever streams, and each is right on its own.

    So a prefetch is only a hint. It overlaps the dense model, but no lookup or update.
    """

    def __init__(self, layout: CacheLayout, stored: Mapping[str, Tensor]) -> None:
        """`stored` has the families that have a value per weight, as they lie in host memory."""
        device = stored["weights"].device

        def full(count: int, value: int, dtype: torch.dtype) -> Tensor:
            return torch.full((count,), value, dtype=dtype, device=device)

        cached = {name: values.new_empty(layout.values) for name, values in stored.items()}
        self.stored = stored
        self.arguments = CacheArguments(
            cached_tables=torch.tensor(layout.tables, dtype=torch.int64, device=device),
            directory=full(layout.entries, -1, torch.int32),
            line_rows=full(layout.lines, -1, torch.int64),
            last_used=full(layout.lines, 0, torch.int32),
            dirty=full(layout.lines, 0, torch.uint8),
            counters=full(1 + len(CacheStatistics._fields), 0, torch.int64),
            **{f"stored_{name}": values for name, values in stored.items()},
            **{f"cached_{name}": values for name, values in cached.items()},
        )
        self.order = StreamOrder([*self.arguments[:6], *cached.values()])
        widths = [table.width for table in layout.tables]
        self._widths = math.gcd(*widths), max(widths)
        self._is_ahead = False  # A prefetch has started, and its forward has not come.
        self._waiting: collections.deque[_Prefetch] = collections.deque(maxlen=_MOST_WAITING)

    def lookup(self, tables: Tables, batch: Batch, options: ForwardOptions) -> Any:
        with self.order:
            _fill(*tables, *batch, *self.arguments, False)
            results = _forward(*tables, *batch, *options, *self.arguments)
        self._is_ahead = False
        while self._waiting and not self._is_ahead:
            waiting = self._waiting.popleft()
            if waiting.batch.indices.data_ptr() != batch.indices.data_ptr():
                self._start(waiting)
        return results

    def prefetch(self, tables: Tables, batch: Batch) -> None:
        """One that is two batches ahead starts after the next lookup, which it would hold up."""
        stream = torch.cuda.current_stream(batch.indices.device) if batch.indices.is_cuda else None
        if self._is_ahead:
            self._waiting.append(_Prefetch(tables, batch, stream))
        else:
            self._start(_Prefetch(tables, batch, stream))

    def _start(self, prefetch: _Prefetch) -> None:
        tables, batch, stream = prefetch
        if self.order.was_captured or (stream and torch.cuda.is_current_stream_capturing()):
            return  # No stream could be made to wait for the graph's replays.
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext(), self.order:
            _fill(*tables, *batch, *self.arguments, True)
        if stream:
            for tensor in (batch.indices, batch.offsets, tables.features):
                tensor.record_stream(stream)
        self._is_ahead = True

    def update(self, update: Update) -> None:
        with self.order:
            _update(
                *update.tables, *update.batch, *update.gradient, *update.optimizer, *self.arguments
            )

    def sample_gradient(self, update: Update, wanted: Tensor | None) -> Tensor:
        groups = *update.tables, *update.batch, *update.gradient
        with self.order:
            return ops._tbe_cached_sample_gradient.default(*groups, wanted, *self.arguments)

    def flush(self, evicts: bool, begin: int = 0, end: int = 2**62) -> None:
        """Write back the rows that overlap these stored values, and perhaps forget them."""
        with self.order:
            ops._tbe_flush_cache.default(*self.arguments, *self._widths, begin, end, evicts)

    def statistics(self, reset: bool) -> CacheStatistics:
        with self.order:
            counters = self.arguments.counters[1:]
            found = CacheStatistics._make(counters.tolist())
            if reset:
                counters.zero_()
        return found
