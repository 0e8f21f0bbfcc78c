"""Where each table lies in the flat storage, and each feature in the pooled output."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._features import checked_feature_tables, checked_shapes, starts
from ._options import Options


class Summary(NamedTuple):
    """The start of the ops' `layout` argument. The narrower widths follow, in rising order."""

    total_weights: int
    total_rows: int
    total_width: int
    max_width: int
    width_divisor: int
    max_rows: int  # Or -1, unless the features of each table are adjacent.

    @classmethod
    def of(cls, layout: Sequence[int]) -> "Summary":
        return cls(*layout[: len(cls._fields)])


class Layout:
    def __init__(
        self,
        shapes: Sequence[tuple[int, int]],
        feature_tables: Sequence[int] | None,
        options: Options,
    ) -> None:
        self.shapes = checked_shapes(shapes, options)
        self.feature_tables = checked_feature_tables(feature_tables, len(shapes), options)
        self.rows = [rows for rows, _ in self.shapes]
        self.sizes = [rows * width for rows, width in self.shapes]
        self.feature_widths = tuple(self.shapes[table][1] for table in self.feature_tables)

    def require_one_width(self, reason: str, options: Options) -> None:
        if len(set(self.feature_widths)) > 1:
            widths = [width for _, width in self.shapes]
            options.invalid(f"{reason} needs tables of one width, but they have {widths}")

    def per_feature(self, per_table: Sequence[int]) -> list[int]:
        return [per_table[table] for table in self.feature_tables]

    def summary(self) -> tuple[int, ...]:
        """The `layout` argument of the ops."""
        adjacent = len(list(itertools.groupby(self.feature_tables))) == len(self.shapes)
        widths = self.feature_widths
        *narrower, widest = sorted(set(widths))
        summary = Summary(
            total_weights=sum(self.sizes),
            total_rows=sum(self.rows),
            total_width=sum(widths),
            max_width=widest,
            width_divisor=math.gcd(*widths),
            max_rows=max(self.rows) if adjacent else -1,
        )
        return *summary, *narrower

    def features(self, first_weights: Sequence[int], device: torch.device) -> Tensor:
        """The table that the kernels read: a `Feature` of csrc/lookup/tables.h per row."""
        columns = (
            self.per_feature(first_weights),
            self.per_feature(starts(self.rows)),
            self.per_feature(self.rows),
            self.feature_widths,
            starts(self.feature_widths)[:-1],
        )
        return torch.tensor(list(zip(*columns, strict=True)), dtype=torch.int64, device=device)

    def descriptions(self) -> dict[str, list[int]]:
        """The entries of a `state_dict` that tell one layout from another, as FBGEMM has them."""
        return {
            "rows_per_table": self.per_feature(self.rows),
            "feature_dims": list(self.feature_widths),
            "hash_size_cumsum": [*self.per_feature(starts(self.rows)), sum(self.rows)],
            "D_offsets": starts(self.feature_widths),
        }
