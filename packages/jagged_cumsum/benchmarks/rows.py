"""Lengths to offsets, from one launch's worth up to memory-bound."""

from functools import partial

import torch
from torch import Tensor

from oprack.bench import Race, Row, find_peer
from oprack.jagged_cumsum import asynchronous_complete_cumsum


def torch_complete_cumsum(lengths: Tensor) -> Tensor:
    offsets = lengths.new_empty(len(lengths) + 1)
    offsets[:1].zero_()
    torch.cumsum(lengths, 0, dtype=lengths.dtype, out=offsets[1:])
    return offsets


def complete_cumsum(n: int, dtype: torch.dtype, device: str) -> Race:
    return Race(
        inputs=lambda: (torch.randint(20, (n,), dtype=dtype, device=device),),
        sides={
            "oprack": asynchronous_complete_cumsum,
            "fbgemm": find_peer("fbgemm_gpu") and torch.ops.fbgemm.asynchronous_complete_cumsum,
            "torch": torch_complete_cumsum,
        },
        floor_bytes=(2 * n + 1) * dtype.itemsize,
    )


ROWS = [
    Row(
        "asynchronous_complete_cumsum",
        f"n={n} {name}",
        partial(complete_cumsum, n, getattr(torch, name)),
        small=n <= 2**20,
    )
    for n, name in [
        (1000, "int32"),
        (2**16, "int32"),
        (2**20, "int32"),
        (2**26, "int32"),
        (2**26, "int64"),
    ]
]
