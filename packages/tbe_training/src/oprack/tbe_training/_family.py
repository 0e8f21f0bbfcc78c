"""One value per weight or per row, held in FBGEMM's three flat buffers."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._cached_view import CachedView
from ._memory import check_can_pin
from .enums import EmbeddingLocation
from .managed import new_unified_tensor

# Each buffer's suffix, and the location of the tables in it.
PLACES = {
    "host": EmbeddingLocation.HOST,
    "dev": EmbeddingLocation.DEVICE,
    "uvm": EmbeddingLocation.MANAGED,
}


def allocate(place: str, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if place == "uvm" and count > 0 and device.type == "cuda":
        check_can_pin(count * dtype.itemsize)
        return new_unified_tensor(torch.empty(0, dtype=dtype, device=device), [count], True)
    return torch.empty(count, dtype=dtype, device=device)


class Arrangement(NamedTuple):
    """Each table's size and buffer. Within a buffer, tables lie in order without padding."""

    sizes: list[int]
    places: list[str]

    def tables_in(self, place: str) -> list[int]:
        return [table for table, its in enumerate(self.places) if its == place]

    def count(self, place: str) -> int:
        return sum(self.sizes[table] for table in self.tables_in(place))

    def offsets(self) -> list[int]:
        """Where each table starts in its own buffer."""
        ends = dict.fromkeys(PLACES, 0)
        offsets = []
        for size, place in zip(self.sizes, self.places, strict=True):
            offsets.append(ends[place])
            ends[place] += size
        return offsets

    def firsts(self) -> list[int]:
        """Where each table starts if the pinned buffer follows the others, as the kernels count."""
        near = sum(self.sizes) - self.count("uvm")
        pairs = zip(self.offsets(), self.places, strict=True)
        return [offset + near * (place == "uvm") for offset, place in pairs]


class Family(NamedTuple):
    arrangement: Arrangement
    buffers: dict[str, Tensor]  # By place.

    def tables(self) -> list[Tensor]:
        """A detached, flat view of each table."""
        flat = {place: buffer.detach().flatten() for place, buffer in self.buffers.items()}
        (sizes, places), offsets = self.arrangement, self.arrangement.offsets()
        return [
            flat[place][start : start + size]
            for place, start, size in zip(places, offsets, sizes, strict=True)
        ]

    def as_buffer(
        self, tables: list[int], place: str, dtype: torch.dtype, device: torch.device, cached: bool
    ) -> Tensor:
        """These tables as one buffer for `place`. It is one of ours if that already fits.

        Memory behind a cache is never shared, since its other users would not see that cache.
        """
        for own, whole in self.buffers.items():
            fits = place != "uvm" or (not cached and (whole.device, whole.dtype) == (device, dtype))
            if (
                tables
                and fits
                and not isinstance(whole, CachedView)
                and self.arrangement.tables_in(own) == tables
            ):
                return whole.to(device, dtype)
        sizes, views = [self.arrangement.sizes[table] for table in tables], self.tables()
        buffer = allocate(place, sum(sizes), dtype, device)
        for table, target in zip(tables, buffer.split(sizes), strict=True):
            target.copy_(views[table])
        return buffer
