"""Where each table lies in the flat storage, and each feature in the pooled output."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ._options import MODULE


def _starts(sizes: Iterable[int]) -> list[int]:
    return list(itertools.accumulate(sizes, initial=0))


class Layout:
    """Tables lie in order without padding; every `*_starts` list ends with the total."""

    def __init__(self, shapes: Sequence[tuple[int, int]], feature_tables: Sequence[int]) -> None:
        if not shapes:
            raise ValueError(f"{MODULE}: embedding_specs is empty")
        self.shapes = [(operator.index(rows), operator.index(width)) for rows, width in shapes]
        for table, (rows, width) in enumerate(self.shapes):
            if rows < 0 or not 0 < width < 2**30:
                raise ValueError(
                    f"{MODULE}: embedding_specs[{table}] has {rows} rows of width {width}"
                )
        self.feature_tables = [operator.index(table) for table in feature_tables]
        if set(self.feature_tables) != set(range(len(shapes))):
            raise ValueError(
                f"{MODULE}: feature_table_map must name each of the {len(shapes)} tables and no "
                f"other, but is {self.feature_tables}"
            )
        self.weight_starts = _starts(rows * width for rows, width in self.shapes)
        self.row_starts = _starts(rows for rows, _ in self.shapes)
        self.feature_rows = [self.shapes[table][0] for table in self.feature_tables]
        self.feature_widths = [self.shapes[table][1] for table in self.feature_tables]
        self.column_starts = _starts(self.feature_widths)
        # The `layout` argument of the ops.
        self.summary = (
            self.weight_starts[-1],
            self.row_starts[-1],
            self.column_starts[-1],
            max(self.feature_widths),
            math.gcd(*self.feature_widths),
        )

    def per_feature(self, starts: list[int]) -> list[int]:
        return [starts[table] for table in self.feature_tables]

    def features(self, device: torch.device) -> Tensor:
        """The table that the kernels read: a `Feature` of csrc/batch.h per row."""
        columns = (
            self.per_feature(self.weight_starts),
            self.per_feature(self.row_starts),
            self.feature_rows,
            self.feature_widths,
            self.column_starts[:-1],
        )
        return torch.tensor(list(zip(*columns, strict=True)), dtype=torch.int64, device=device)

    def descriptions(self, has_state: bool) -> dict[str, Tensor]:
        """The entries of a `state_dict` that describe this layout, as FBGEMM writes them."""
        values = {
            "D_offsets": self.column_starts,
            "hash_size_cumsum": [*self.per_feature(self.row_starts), self.row_starts[-1]],
            "rows_per_table": self.feature_rows,
            "feature_dims": self.feature_widths,
            "weights_offsets": self.per_feature(self.weight_starts),
        }
        if has_state:
            values["momentum1_offsets"] = self.per_feature(self.row_starts)
        return {
            name: torch.tensor(
                numbers, dtype=torch.int32 if name == "D_offsets" else torch.int64, device="cpu"
            )
            for name, numbers in values.items()
        }
