"""Column copies, key permutations, bucketizing and row selection."""

import random
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oprack import permute_embeddings
from oprack.bench import (
    Race,
    Row,
    backward_of,
    extra,
    host_time,
    jagged_lengths,
    offsets_of,
    sides_of,
    with_gradient,
)
from oprack.permute_embeddings import kt_regroup_arguments

sides = partial(sides_of, permute_embeddings)
Widths = tuple[int, ...]


def regroup(batch: int, count: int, widths: Widths, dtype: torch.dtype, device: str) -> Race:
    """`count` features of the given widths, in 4 inputs, shuffled into 2 groups."""
    rng = random.Random(0)
    keys = [[f"f{i}" for i in range(part, count, 4)] for part in range(4)]
    lengths = [rng.choices(widths, k=len(names)) for names in keys]
    order = [name for names in keys for name in names]
    shuffled = rng.sample(order, count)
    groups = [shuffled[: count // 2], shuffled[count // 2 :]]
    plan = kt_regroup_arguments(torch.empty(0, device=device), keys, lengths, groups)

    def split_and_cat(embs: list[Tensor], *_: Any) -> list[Tensor]:
        parts = [part for x, w in zip(embs, lengths, strict=True) for part in x.split(w, dim=1)]
        named = dict(zip(order, parts, strict=True))
        return [torch.cat([named[name] for name in group], dim=1) for group in groups]

    return Race(
        inputs=lambda: (
            [torch.randn(batch, sum(w), dtype=dtype, device=device) for w in lengths],
            *plan,
        ),
        sides={**sides("permute_multi_embedding"), "torch": split_and_cat},
        floor_bytes=2 * batch * sum(map(sum, lengths)) * dtype.itemsize,
    )


def pooled(batch: int, count: int, widths: Widths, dtype: torch.dtype, device: str) -> Race:
    rng = random.Random(0)
    sizes, order = rng.choices(widths, k=count), rng.sample(range(count), count)
    lengths, permute = (torch.tensor(each, device=device) for each in (sizes, order))
    lists = offsets_of(lengths), permute, offsets_of(lengths[permute]), permute.argsort()

    def split_and_cat(embs: Tensor, *_: Tensor) -> Tensor:
        parts = embs.split(sizes, dim=1)
        return torch.cat([parts[i] for i in order], dim=1)

    return Race(
        inputs=lambda: (torch.randn(batch, sum(sizes), dtype=dtype, device=device), *lists),
        sides={**sides("permute_pooled_embs"), "torch": split_and_cat},
        floor_bytes=2 * batch * sum(sizes) * dtype.itemsize,
    )


def pooled_with_gradient(batch: int, count: int, device: str) -> Race:
    return replace(pooled(batch, count, (16, 32), torch.float32, device), sides=sides(POOLED))


def permute_keys(shape: tuple[int, ...], mean: int, skewed: bool, device: str) -> Race:
    lengths = jagged_lengths(torch.Size(shape).numel(), 2 * mean, skewed, device).view(shape).int()
    permute, total = torch.randperm(shape[0], device=device).int(), int(lengths.sum())
    return Race(
        inputs=lambda: (
            permute,
            lengths.clone(),
            torch.randint(2**20, (total,), device=device),
            None,
            total,
        ),
        sides=sides(f"permute_{len(shape)}D_sparse_data", alone=skewed),
        floor_bytes=16 * total + 2 * lengths.nbytes,
    )


def bucketize(keys: int, batch: int, mean: int, ranks: int, skewed: bool, device: str) -> Race:
    """As for sequences: for pooled features FBGEMM leaves the order within a bag to chance."""
    lengths = jagged_lengths(keys * batch, 2 * mean, skewed, device).int()
    sizes, total = torch.full((keys,), 10**6, device=device), int(lengths.sum())

    def inputs() -> tuple[Any, ...]:
        ids = torch.randint(ranks * 10**6, (total,), device=device)
        return lengths, ids, False, True, sizes, ranks

    return Race(
        inputs=inputs,
        sides=sides("block_bucketize_sparse_features", alone=skewed),
        floor_bytes=24 * total + (ranks + 1) * lengths.nbytes,
    )


def bucketize_pooled(op: str, keys: int, batch: int, mean: int, ranks: int, device: str) -> Race:
    """Only the lengths are compared, since FBGEMM's order within a bag varies."""
    race = bucketize(keys, batch, mean, ranks, False, device)

    def inputs() -> tuple[Any, ...]:
        lengths, ids, _, _, sizes, _ = race.inputs()
        if op == "bucketize_sparse_features":  # FBGEMM's takes one dtype for both.
            return lengths.long(), ids, False, ranks
        return lengths, ids, False, False, sizes, ranks

    return Race(
        inputs=inputs,
        sides=sides(op),
        floor_bytes=race.floor_bytes - race.inputs()[1].nbytes,
        results=lambda side, arguments: side(*arguments)[0],
    )


def select_rows(op: str, count: int, rows: int, picks: int, width: int, device: str) -> Race:
    indices = torch.randint(rows, (count, picks), device=device)
    flat_rows = (indices + rows * torch.arange(count, device=device)[:, None]).T.flatten()
    floor = 4 * width * (count * picks + len(flat_rows.unique()))
    if op == "group_index_select_dim0":
        return Race(
            inputs=lambda: (
                [torch.randn(rows, width, device=device) for _ in indices],
                list(indices),
            ),
            sides={
                **sides(op),
                "torch": lambda xs, ids: [
                    x.index_select(0, i) for x, i in zip(xs, ids, strict=True)
                ],
            },
            floor_bytes=floor,
            tolerance=1e-5,
        )
    sizes = [picks] * count, [rows] * count, [width] * count
    return Race(
        inputs=lambda: (
            torch.randn(count * rows * width, device=device),
            indices.flatten(),
            *sizes,
            True,
        ),
        sides={
            **sides(op),
            "torch": lambda flat, *_: flat.view(-1, width).index_select(0, flat_rows).flatten(),
        },
        floor_bytes=floor,
        tolerance=1e-5,
        queued=True,  # FBGEMM's op copies its lists of sizes to the GPU in each call.
    )


def invert(n: int, device: str) -> Race:
    return Race(lambda: (torch.randperm(n, device=device).int(),), sides("invert_permute"), 8 * n)


def expand(segments: int, mean: int, device: str) -> Race:
    lengths = jagged_lengths(segments, 2 * mean, False, device)
    permute, total = torch.randperm(segments, device=device), int(lengths.sum())
    lists = permute, offsets_of(lengths), offsets_of(lengths[permute])
    return Race(
        inputs=lambda: (*(each.int() for each in lists), total),
        sides=sides("expand_into_jagged_permute"),
        floor_bytes=4 * total,
    )


def column_rows(batch: int, count: int, widths: Widths, dtype: str, **where: bool) -> list[Row]:
    shape = f"B={batch} F={count} {widths} {dtype}"
    return [
        Row(op, shape, partial(make, batch, count, widths, getattr(torch, dtype)), **where)
        for op, make in (("permute_multi_embedding", regroup), ("permute_pooled_embs", pooled))
    ]


def key_row(shape: tuple[int, ...], mean: int, skewed: bool = False, **where: bool) -> Row:
    sizes = f"T={shape[0]} B={shape[1]}" if len(shape) == 2 else f"S={shape[0]}"
    return Row(
        f"permute_{len(shape)}D_sparse_data",
        f"{sizes} L={mean}" + " skewed" * skewed,
        partial(permute_keys, shape, mean, skewed),
        **where,
    )


def backward(row: Row) -> Row:
    return extra(f"{row.op} backward", row.shape, lambda device: backward_of(row.make(device)))


COLUMNS = [
    (256, (16, 32, 64, 128), "float32"),
    (256, (16, 32, 64, 128), "bfloat16"),
    (512, (4, 8, 12, 20), "float16"),
]
COLUMN_ROWS = [
    *column_rows(1024, 128, (64, 128), "float32", small=True),
    *(row for spec in COLUMNS for row in column_rows(4096, *spec)),
]
BLOCK, CYCLIC = "block_bucketize_sparse_features", "bucketize_sparse_features"
GROUP, POOLED = "group_index_select_dim0", "permute_pooled_embs_auto_grad"
SELECT_ROWS = [
    extra(op, "F=64 R=1024 B=4096 D=128", select_rows, op, 64, 1024, 4096, 128)
    for op in ("batch_index_select_dim0", GROUP)
]
ROWS = [
    *COLUMN_ROWS,
    *(row for spec in COLUMNS for row in column_rows(1024, *spec, cpu_only=True)),
    key_row((128, 4096), 20, small=True),
    key_row((26, 8192), 2, small=True),
    *(backward(row) for row in COLUMN_ROWS if row.op == "permute_multi_embedding"),
    key_row((128, 4096), 20, skewed=True, in_mean=False),
    *(key_row((524288,), 20, skewed, in_mean=False) for skewed in (False, True)),
    extra(BLOCK, "T=128 B=4096 L=20 W=8 sequence", bucketize, 128, 4096, 20, 8, False),
    extra(BLOCK, "T=128 B=4096 L=20 W=8 sequence skewed", bucketize, 128, 4096, 20, 8, True),
    extra(BLOCK, "T=128 B=4096 L=20 W=8", bucketize_pooled, BLOCK, 128, 4096, 20, 8),
    extra(BLOCK, "T=26 B=8192 L=2 W=64", bucketize_pooled, BLOCK, 26, 8192, 2, 64),
    extra(CYCLIC, "T=128 B=4096 L=20 W=8", bucketize_pooled, CYCLIC, 128, 4096, 20, 8),
    *SELECT_ROWS,
    *map(backward, SELECT_ROWS),
    backward(extra(GROUP, "F=64 R=4 B=4096 D=128", select_rows, GROUP, 64, 4, 4096, 128)),
    *(extra("invert_permute", f"n={n}", invert, n) for n in (1024, 2**20)),
    extra("expand_into_jagged_permute", "S=1024 L=4096", expand, 1024, 4096),
    host_time("permute_2D_sparse_data", "T=8 B=64 L=2", permute_keys, (8, 64), 2, False),
    host_time("permute_1D_sparse_data", "S=512 L=2", permute_keys, (512,), 2, False),
    host_time(BLOCK, "T=8 B=64 L=2 W=8", bucketize_pooled, BLOCK, 8, 64, 2, 8),
    host_time("invert_permute", "n=1024", invert, 1024),
    host_time("expand_into_jagged_permute", "S=64 L=8", expand, 64, 8),
    *map(
        with_gradient,
        [
            host_time(
                "permute_multi_embedding", "B=64 F=16", regroup, 64, 16, (16, 32), torch.float32
            ),
            host_time(POOLED, "B=64 F=16", pooled_with_gradient, 64, 16),
            host_time(GROUP, "F=32 R=64 B=64 D=64", select_rows, GROUP, 32, 64, 64, 64),
        ],
    ),
]
