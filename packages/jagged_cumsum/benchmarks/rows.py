"""Scans, padding and selection. Rows that are too large for a CPU have a scaled twin for it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oprack import jagged_cumsum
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

sides = partial(sides_of, jagged_cumsum)


def torch_complete_cumsum(lengths: Tensor) -> Tensor:
    offsets = lengths.new_empty((*lengths.shape[:-1], lengths.shape[-1] + 1))
    offsets[..., :1].zero_()
    torch.cumsum(lengths, -1, dtype=lengths.dtype, out=offsets[..., 1:])
    return offsets


def scan(op: str, shape: tuple[int, ...], dtype: torch.dtype, device: str) -> Race:
    return Race(
        inputs=lambda: (torch.randint(20, shape, dtype=dtype, device=device),),
        sides={**sides(op), "torch": torch_complete_cumsum},
        floor_bytes=2 * torch.Size(shape).numel() * dtype.itemsize,
    )


def bfloat(device: str, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def padding(op: str, batch: int, most: int, width: int, skewed: bool, device: str) -> Race:
    lengths = jagged_lengths(batch, most, skewed, device)
    offsets, total = offsets_of(lengths), int(lengths.sum())
    kept, aten = int(lengths.clamp(max=most).sum()), torch.ops.aten
    if op == "dense_to_jagged":
        rivals = sides(op, alone=skewed)
        if not skewed:  # PyTorch's has no answer for segments that were cut.
            rivals["torch"] = lambda *given: (
                aten._padded_dense_to_jagged_forward(*given),
                given[1],
            )
        return Race(
            inputs=lambda: (bfloat(device, batch, most, width), [offsets], total),
            sides=rivals,
            floor_bytes=2 * width * (kept + total),
        )
    return Race(
        inputs=lambda: (bfloat(device, total, width), [offsets], [most]),
        sides={**sides(op, alone=skewed), "torch": aten._jagged_to_padded_dense_forward},
        floor_bytes=2 * width * (kept + batch * most),
    )


def arithmetic(op: str, batch: int, most: int, width: int, device: str) -> Race:
    offsets = offsets_of(jagged_lengths(batch, most, False, device))
    total = int(offsets[-1])
    dense_output = op == "jagged_dense_elementwise_add"
    return Race(
        inputs=lambda: (
            bfloat(device, total, width),
            [offsets],
            bfloat(device, batch, most, width),
        ),
        sides=sides(op),
        floor_bytes=2 * width * (total + 2 * (batch * most if dense_output else total)),
    )


def padding_backward(batch: int, most: int, width: int, device: str) -> Race:
    forward = padding("jagged_to_padded_dense", batch, most, width, False, device)
    del forward.sides["torch"]  # It has no gradient.
    race = backward_of(forward)
    race.floor_bytes = 2 * forward.inputs()[0].nbytes
    return race


def padded_ids(batch: int, most: int, device: str) -> Race:
    offsets = offsets_of(jagged_lengths(batch, most, False, device))
    total = int(offsets[-1])
    return Race(
        inputs=lambda: (torch.randint(2**20, (total,), device=device), offsets, most, -1),
        sides=sides("jagged_1d_to_dense"),
        floor_bytes=8 * (total + batch + batch * most),
    )


def padded_once(op: str, batch: int, most: int, device: str) -> Race:
    offsets = offsets_of(jagged_lengths(batch, most, False, device))
    row, padding = ((), (0,)) if op == "jagged_1d_to_dense" else ((64,), ())
    shape = int(offsets[-1]), *row
    return Race(lambda: (bfloat(device, *shape), offsets, most, *padding), sides(op), 0)


def segment_sum(segments: int, most: int, skewed: bool, device: str) -> Race:
    csr = offsets_of(jagged_lengths(segments, most, skewed, device)).int()
    total = int(csr[-1])
    return Race(
        inputs=lambda: (1, csr, torch.randint(20, (total,), dtype=torch.int32, device=device)),
        sides=sides("segment_sum_csr", alone=skewed),
        floor_bytes=4 * (total + 2 * segments),
    )


def offsets_range(segments: int, most: int, skewed: bool, device: str) -> Race:
    offsets = offsets_of(jagged_lengths(segments, most, skewed, device))
    total = int(offsets[-1])
    return Race(
        inputs=lambda: (offsets[:-1].clone(), total),
        sides=sides("offsets_range", alone=skewed),
        floor_bytes=8 * (total + segments),
    )


def select(batch: int, most: int, width: int, skewed: bool, device: str) -> Race:
    lengths = jagged_lengths(batch, most, skewed, device)
    indices, total = torch.randperm(batch, device=device), int(lengths.sum())
    return Race(
        inputs=lambda: (bfloat(device, total, width), lengths, indices, total),
        sides=sides("jagged_index_select", alone=skewed),
        floor_bytes=4 * total * width,
    )


def keyed_select(keys: int, batch: int, most: int, skewed: bool, device: str) -> Race:
    lengths = jagged_lengths(keys * batch, most, skewed, device)
    bags = lengths.int(), offsets_of(lengths), torch.randperm(batch, device=device), batch
    total = int(lengths.sum())
    return Race(
        inputs=lambda: (torch.randint(2**20, (total,), device=device), *bags, None, total),
        sides=sides("keyed_jagged_index_select_dim1", alone=skewed),
        floor_bytes=16 * (total + keys * batch),
    )


def keyed_floats(keys: int, batch: int, most: int, device: str) -> Race:
    ids = keyed_select(keys, batch, most, False, device)
    return replace(ids, inputs=lambda: ((given := ids.inputs())[0].float(), *given[1:]))


def unique(tables: int, batch: int, most: int, device: str) -> Race:
    offsets = offsets_of(jagged_lengths(tables * batch, most, False, device))
    features, total = torch.arange(tables + 1, device=device), int(offsets[-1])

    def ids() -> Tensor:  # Low ids are far the most common.
        return (10 ** (6 * torch.rand(total, device=device))).long().clamp(max=10**6 - 1)

    return Race(
        inputs=lambda: (features * 10**6, features, offsets, ids()),
        sides=sides("jagged_unique_indices"),
        floor_bytes=16 * total + 24 * tables * batch,
        waits=True,
    )


def scan_row(n: int, dtype: str, **where: bool) -> Row:
    op = "asynchronous_complete_cumsum"
    return Row(op, f"n={n} {dtype}", partial(scan, op, (n,), getattr(torch, dtype)), **where)


def padding_rows(batch: int, most: int, width: int, **where: bool) -> list[Row]:
    return [
        Row(
            op,
            f"B={batch} L={most} D={width}",
            partial(padding, op, batch, most, width, False),
            **where,
        )
        for op in ("jagged_to_padded_dense", "dense_to_jagged")
    ]


def even_and_skewed(op: str, shape: str, make: Callable[..., Race], *arguments: Any) -> list[Row]:
    return [
        extra(op, shape + " skewed" * skewed, make, *arguments, skewed) for skewed in (False, True)
    ]


PAD, UNPAD, BATCHED = (
    "jagged_to_padded_dense",
    "dense_to_jagged",
    "asynchronous_batched_complete_cumsum",
)
ROWS = [
    *(scan_row(n, "int32", small=True) for n in (1000, 2**16, 2**20)),
    *(scan_row(2**26, dtype) for dtype in ("int32", "int64")),
    *(scan_row(2**24, dtype, cpu_only=True) for dtype in ("int32", "int64")),
    *padding_rows(1024, 200, 128, small=True),
    *padding_rows(256, 2048, 512),
    *padding_rows(32, 2048, 512, cpu_only=True),
    extra(f"{PAD} backward", "B=1024 L=200 D=128", padding_backward, 1024, 200, 128),
    extra(f"{PAD} backward", "B=256 L=2048 D=512", padding_backward, 256, 2048, 512),
    *(
        extra(op, "B=1024 L=200 D=128 skewed", padding, op, 1024, 200, 128, True)
        for op in (PAD, UNPAD)
    ),
    *(
        extra(op, f"B={batch} L={most} D={width}", arithmetic, op, batch, most, width)
        for ending in ("add", "add_jagged_output", "mul")
        for op in [f"jagged_dense_elementwise_{ending}"]
        for batch, most, width in [(1024, 200, 128), (256, 2048, 512)]
    ),
    extra("jagged_1d_to_dense", "B=131072 L=40", padded_ids, 131072, 40),
    extra(BATCHED, "R=65536 N=26", scan, BATCHED, (65536, 26), torch.int32),
    extra(BATCHED, "R=128 N=4096", scan, BATCHED, (128, 4096), torch.int32),
    extra("segment_sum_csr", "S=128 L=8192", segment_sum, 128, 8192, False),
    *even_and_skewed("segment_sum_csr", "S=524288 L=40", segment_sum, 524288, 40),
    *even_and_skewed("offsets_range", "S=524288 L=40", offsets_range, 524288, 40),
    *even_and_skewed("jagged_index_select", "B=1024 L=200 D=128", select, 1024, 200, 128),
    extra(
        "jagged_index_select backward",
        "B=1024 L=200 D=128",
        lambda device: backward_of(select(1024, 200, 128, False, device)),
    ),
    *even_and_skewed(
        "keyed_jagged_index_select_dim1", "T=128 B=4096 L=40", keyed_select, 128, 4096, 40
    ),
    extra("jagged_unique_indices", "T=26 B=4096 L=40", unique, 26, 4096, 40),
    host_time(
        "asynchronous_complete_cumsum",
        "n=1000",
        scan,
        "asynchronous_complete_cumsum",
        (1000,),
        torch.int32,
    ),
    host_time("segment_sum_csr", "S=64 L=20", segment_sum, 64, 20, False),
    host_time("offsets_range", "S=64 L=20", offsets_range, 64, 20, False),
    *map(
        with_gradient,
        [
            *(
                host_time(op, "B=64 L=20 D=64", padding, op, 64, 20, 64, False)
                for op in (PAD, UNPAD)
            ),
            *(
                host_time(op, "B=64 L=20", padded_once, op, 64, 20)
                for op in ("jagged_1d_to_dense", "jagged_2d_to_dense")
            ),
            host_time("jagged_index_select", "B=64 L=20 D=64", select, 64, 20, 64, False),
            host_time(
                "keyed_jagged_index_select_dim1",
                "T=4 B=64 L=20",
                keyed_floats,
                4,
                64,
                20,
                cpu=False,
            ),
        ],
    ),
]
