"""Where each table lies in the flat storage, and each feature in the pooled output."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._options import Options

LABEL_BYTES = 96  # `kLabelBytes` of the kernels.


def starts(sizes: Iterable[int]) -> list[int]:
    """Where each size starts when they lie in order without padding, and then the total."""
    return list(itertools.accumulate(sizes, initial=0))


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
        if not shapes:
            options.invalid("embedding_specs is empty")
        self.shapes = [(operator.index(rows), operator.index(width)) for rows, width in shapes]
        for table, (rows, width) in enumerate(self.shapes):
            if rows < 0 or not 0 < width < 2**30:
                options.invalid(f"embedding_specs[{table}] has {rows} rows of width {width}")
        if feature_tables is None:
            feature_tables = range(len(shapes))
        self.feature_tables = [operator.index(table) for table in feature_tables]
        if set(self.feature_tables) != set(range(len(shapes))):
            options.invalid(
                f"feature_table_map must name each of the {len(shapes)} tables and no other, but "
                f"is {self.feature_tables}"
            )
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
        """The table that the kernels read: a `Feature` of csrc/tables/tables.h per row."""
        columns = (
            self.per_feature(first_weights),
            self.per_feature(starts(self.rows)),
            self.per_feature(self.rows),
            self.feature_widths,
            starts(self.feature_widths)[:-1],
        )
        return torch.tensor(list(zip(*columns, strict=True)), dtype=torch.int64, device=device)

    def labels(self, names: Sequence[str] | None, device: torch.device) -> Tensor:
        """What the kernels' messages call each feature's table, as rows of padded text."""
        texts = [f"table {table}" for table in range(len(self.shapes))]
        for table, name in enumerate(list(names or ())[: len(texts)]):
            texts[table] += f" ({name})"
        limit = LABEL_BYTES - 1
        cut = [text.encode()[:limit].decode(errors="ignore").encode() for text in texts]
        rows = [list(cut[table].ljust(LABEL_BYTES, b"\0")) for table in self.feature_tables]
        return torch.tensor(rows, dtype=torch.uint8, device=device)

    def descriptions(self) -> dict[str, list[int]]:
        """The entries of a `state_dict` that tell one layout from another, as FBGEMM has them."""
        return {
            "rows_per_table": self.per_feature(self.rows),
            "feature_dims": list(self.feature_widths),
            "hash_size_cumsum": [*self.per_feature(starts(self.rows)), sum(self.rows)],
            "D_offsets": starts(self.feature_widths),
        }
