"""Where each table lies in the flat storage, and each feature in the pooled output."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ._features import labels, starts
from .enums import SparseType
from .sizes import HEADER_BYTES, ROW_TYPES, rounded_row_size_in_bytes

_TABLE_ALIGNMENT = 128


class Table(NamedTuple):
    name: str
    rows: int
    width: int
    row_type: SparseType
    managed: bool  # Whether a GPU leaves it in pinned host memory.
    remapped_ids: int  # The length of its `index_remapping`, or 0.

    @property
    def ids(self) -> int:
        return self.remapped_ids or self.rows


class Extent(NamedTuple):
    """One table's bytes."""

    pinned: bool
    start: int
    rows: int
    row_bytes: int
    header_bytes: int
    value_bytes: int


@dataclass(frozen=True)
class Layout:
    tables: list[Table]
    feature_tables: list[int]
    row_alignment: int
    on_cpu: bool

    def place(self) -> tuple[list[Extent], list[int]]:
        """Return the tables' extents, and the bytes on the device and in pinned memory."""
        extents, ends = [], [0, 0]
        for table in self.tables:
            pinned = table.managed and not self.on_cpu
            row_bytes = rounded_row_size_in_bytes(table.width, table.row_type, self.row_alignment)
            header = 0 if table.row_type.is_float() else HEADER_BYTES
            values = table.width * table.row_type.bit_rate() // 8
            extents.append(Extent(pinned, ends[pinned], table.rows, row_bytes, header, values))
            ends[pinned] += table.rows * row_bytes + -table.rows * row_bytes % _TABLE_ALIGNMENT
        return extents, ends

    def features(self) -> list[Table]:
        return [self.tables[table] for table in self.feature_tables]

    def summary(self) -> list[int]:
        """The `layout` argument of the op, in the order of `Layout` in csrc/ops/forward.cpp."""
        widths = [table.width for table in self.features()]
        divisors = [
            math.gcd(*(table.width for table in self.tables if table.row_type == row_type))
            for row_type in ROW_TYPES
        ]
        remappings = sum(table.remapped_ids for table in self.tables)
        return [*self.place()[1], remappings, sum(widths), max(widths), *divisors]

    def for_kernels(self, device: torch.device) -> dict[str, Tensor]:
        """A `Feature` of csrc/lookup/tables.h per feature, and a `TableFormat` per table."""
        extents, (device_bytes, _) = self.place()
        first_bytes = [extent.start + device_bytes * extent.pinned for extent in extents]
        columns = starts(table.width for table in self.features())
        remappings = starts(table.remapped_ids for table in self.tables)
        features = [
            (first_bytes[i], i, self.tables[i].ids, self.tables[i].width, column)
            for i, column in zip(self.feature_tables, columns[:-1], strict=True)
        ]
        formats = [
            (
                table.row_type.as_int(),
                extent.row_bytes,
                table.rows,
                at if table.remapped_ids else -1,
            )
            for table, extent, at in zip(self.tables, extents, remappings[:-1], strict=True)
        ]
        return {
            "_features": torch.tensor(features, device=device),
            "_formats": torch.tensor(formats, device=device),
            "_labels": labels(self.feature_tables, [table.name for table in self.tables], device),
        }

    def descriptions(self, device: torch.device) -> dict[str, Tensor]:
        """The entries of a `state_dict` that tell one layout from another, as FBGEMM has them."""
        features, pruned = self.features(), any(table.remapped_ids for table in self.tables)

        def tensor(numbers: list[int], dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.tensor(numbers, dtype=dtype, device=device)

        remappings = starts(table.remapped_ids for table in self.tables)
        return {
            "D_offsets": tensor(starts(table.width for table in features), torch.int32),
            "rows_per_table": tensor([table.rows for table in features]),
            "weights_tys": tensor([table.row_type.as_int() for table in features], torch.uint8),
            "index_remappings_array_offsets": tensor(remappings * pruned),
            "index_remapping_hash_table_offsets": tensor([]),
            "index_remapping_hash_table": tensor([], torch.int32),
            "original_rows_per_table": tensor([table.ids for table in features] * pruned),
            "table_wise_cache_miss": tensor([]),
            "lxu_cache_weights": tensor([], torch.uint8).view(0, 0),
        }
