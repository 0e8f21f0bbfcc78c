"""The row quantizers and their inverses, with fp32 on the float side."""

from functools import partial
from typing import Any

import torch

from oprack import rowwise_quantize
from oprack.bench import Race, Row, sides_of, size_of

# Each op's further arguments, and for an inverse the op that makes its input.
OPS: dict[str, tuple[tuple[Any, ...], str | None]] = {
    "FloatToFused8BitRowwiseQuantized": ((), None),
    "Fused8BitRowwiseQuantizedToFloat": ((), "FloatToFused8BitRowwiseQuantized"),
    "FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf": ((4,), None),
    "FloatToFP8RowwiseQuantized": ((True,), None),
    "FP8RowwiseQuantizedToFloat": ((True,), "FloatToFP8RowwiseQuantized"),
}


def race(op: str, rows: int, width: int, device: str) -> Race:
    options, maker = OPS[op]

    def inputs() -> tuple[Any, ...]:
        values = torch.randn(rows, width, device=device)
        return getattr(rowwise_quantize, maker)(values, *options) if maker else values, *options

    arguments = inputs()
    floor = size_of(arguments[0], getattr(rowwise_quantize, op)(*arguments))
    # FBGEMM has FP8 rows only on a GPU. Its arithmetic there may move a rare code by one step.
    sides = sides_of(rowwise_quantize, op, alone="FP8" in op and device == "cpu")
    return Race(inputs, sides, floor, tolerance=1e-3)


def rows_of(count: int, width: int, cpu_only: bool = False) -> list[Row]:
    shape = f"M={count} D={width}"
    return [Row(op, shape, partial(race, op, count, width), cpu_only=cpu_only) for op in OPS]


ROWS = [
    *rows_of(2_000_000, 32),
    *rows_of(500_000, 256),
    *rows_of(125_000, 32, cpu_only=True),
    *rows_of(31_250, 256, cpu_only=True),
]
