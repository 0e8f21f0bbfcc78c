"""The features of a table module. A wheel links this file as `_features.py`."""

import itertools
import operator
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ._options import Options

LABEL_BYTES = 96  # `kLabelBytes` of the kernels.


def starts(sizes: Iterable[int]) -> list[int]:
    """Where each size starts when they lie in order without padding, and then the total."""
    return list(itertools.accumulate(sizes, initial=0))


def checked_shapes(shapes: Sequence[tuple[int, int]], options: Options) -> list[tuple[int, int]]:
    if not shapes:
        options.invalid("embedding_specs is empty")
    shapes = [(operator.index(rows), operator.index(width)) for rows, width in shapes]
    for table, (rows, width) in enumerate(shapes):
        if rows < 0 or not 0 < width < 2**30:
            options.invalid(f"embedding_specs[{table}] has {rows} rows of width {width}")
    return shapes


def checked_feature_tables(given: Sequence[int] | None, tables: int, options: Options) -> list[int]:
    feature_tables = list(map(operator.index, range(tables) if given is None else given))
    if set(feature_tables) != set(range(tables)):
        options.invalid(
            f"feature_table_map must name each of the {tables} tables and no other, but is "
            f"{feature_tables}"
        )
    return feature_tables


def labels(feature_tables: list[int], names: Sequence[str] | None, device: torch.device) -> Tensor:
    """What the kernels' messages call each feature's table, as rows of padded text."""
    texts = [f"table {table}" for table in range(max(feature_tables) + 1)]
    for table, name in enumerate(list(names or ())[: len(texts)]):
        texts[table] += f" ({name})" * bool(name)
    cut = [text.encode()[: LABEL_BYTES - 1].decode(errors="ignore").encode() for text in texts]
    rows = [list(cut[table].ljust(LABEL_BYTES, b"\0")) for table in feature_tables]
    return torch.tensor(rows, dtype=torch.uint8, device=device)
