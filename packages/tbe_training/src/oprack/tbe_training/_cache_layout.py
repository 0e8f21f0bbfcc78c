"""How large the cache is, and which of its lines each table can use."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ._options import Options
from .enums import SparseType

WAYS = 32  # `kWays` of csrc/cache/policy.h.
ENTRY_BYTES, LINE_BYTES = 4, 13  # What is kept for each row, and for each line beside its values.


class CacheOptions(NamedTuple):
    tables: tuple[int, ...]  # Those that are cached.
    load_factor: float
    reserved_bytes: float


def read_cache_options(
    rows: dict[int, int],
    precision: SparseType,
    options: Options,
    *,
    cache_algorithm: Any,
    cache_load_factor: float,
    cache_sets: int,
    cache_reserved_memory: float,
    cache_precision: SparseType | None,
) -> CacheOptions | None:
    """`rows` has each cached table's, by its number."""
    if not rows:
        return None
    if getattr(cache_algorithm, "value", cache_algorithm) not in (None, 0):
        name = getattr(cache_algorithm, "name", cache_algorithm)
        options.refuse(f"cache_algorithm={name}", "LRU")
    if cache_precision is not None:
        options.choose("cache_precision", cache_precision, SparseType, [precision])
    if not 0 < cache_load_factor < math.inf:
        options.invalid(f"cache_load_factor must be positive, but is {cache_load_factor}")
    if not cache_reserved_memory >= 0:
        options.invalid(
            f"cache_reserved_memory must not be negative, but is {cache_reserved_memory}"
        )
    if cache_sets > 0:
        cache_load_factor = WAYS * cache_sets / max(sum(rows.values()), 1)
    return CacheOptions(tuple(rows), min(cache_load_factor, 1.0), cache_reserved_memory)


class CachedTable(NamedTuple):
    """The struct of that name in csrc/cache/cache.h."""

    first_weight: int
    first_stored: int
    width: int
    first_entry: int = -1
    pool_entry: int = 0
    first_line: int = 0
    sets: int = 0
    origin: int = 0


class CacheLayout(NamedTuple):
    tables: list[CachedTable]
    entries: int
    lines: int
    values: int


def plan_cache(
    tables: Sequence[CachedTable],
    rows: Sequence[int],
    wanted: CacheOptions,
    value_bytes: int,
    free_bytes: float,
) -> CacheLayout:
    """Give the cached tables of each width a pool, with an equal share of their rows.

    The share shrinks to fit `free_bytes`. `value_bytes` are those of a weight and its state.
    """
    pools: dict[int, list[int]] = {}
    for table in wanted.tables:
        pools.setdefault(tables[table].width, []).append(table)
    total_rows = sum(rows[table] for table in wanted.tables)
    whole = sum(rows[t] * (tables[t].width * value_bytes + LINE_BYTES) for t in wanted.tables)
    room = free_bytes - wanted.reserved_bytes - ENTRY_BYTES * total_rows
    most_lines = 2**31 - WAYS * (len(pools) + 1)
    share = min(wanted.load_factor, room / max(whole, 1), most_lines / max(total_rows, 1))

    placed, entries, lines, values = list(tables), 0, 0, 0
    for width, members in pools.items():
        sets = max(1, math.ceil(int(share * sum(rows[table] for table in members)) / WAYS))
        pool_entry = entries
        for table in members:
            placed[table] = CachedTable(
                *tables[table][:3], entries, pool_entry, lines, sets, values - lines * width
            )
            entries += rows[table]
        lines += sets * WAYS
        values += sets * WAYS * width
    return CacheLayout(placed, entries, lines, values)
