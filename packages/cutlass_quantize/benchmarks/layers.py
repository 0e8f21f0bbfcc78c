"""GPU time of the quantized layers on both kinds of kernel, and of the INT4 GEMM alone."""

import argparse
import json
import os
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from oprack import cutlass_quantize as ours
from oprack.bench import timing
from oprack.bench.report import describe_run, layers_tables
from oprack.bench.workers import Worker
from oprack.core.torch_internals import int4pack_mm, to_int4pack

Times = dict[str, dict[str, float]]
COPIES = 8  # Of each weight, so that none is still in L2 at its next turn.
INT4_SHAPES = (8192, 8192), (14336, 4096), (4096, 14336)


def race(sides: dict[str, list[Any]], x: Tensor, rounds: int) -> dict[str, float]:
    """Each side is a function of `x` for each copy of the weight."""
    timers = {}
    for name, copies in sides.items():
        copies[0](x)
        timers[name] = timing.graph_timer(lambda each: each(x), [(each,) for each in copies])
    return timing.medians(timers, rounds)


class Layers:
    def __init__(self, portable: bool, rounds: int) -> None:
        os.environ["OPRACK_FORCE_GEMM_FALLBACK"] = str(int(portable))
        self.rounds = rounds

    def warm_up(self) -> None:
        kinds = {"bf16": nn.Linear, "FP8": ours.Fp8Linear, "INT4": ours.Int4Linear}
        self.sides = {
            name: [kind(4096, 14336, False, "cuda", torch.bfloat16) for _ in range(COPIES)]
            for name, kind in kinds.items()
        }

    @torch.no_grad()
    def times(self) -> Times:
        inputs = (torch.randn(rows, 4096, device="cuda").bfloat16() for rows in (1, 16, 2048))
        return {str(len(x)): race(self.sides, x, self.rounds) for x in inputs}


def int4_times(n: int, k: int, rounds: int, rate: float) -> Times:
    sides: dict[str, list[Any]] = {"oprack": [], "torch": []}
    for _ in range(COPIES):
        q, scale, zero = ours.int4_row_quantize_zp(torch.randn(n, k, device="cuda"))
        codes, scale, zero = ours.pack_int4(q), scale.bfloat16(), zero.bfloat16()
        sides["oprack"].append(
            partial(ours.bf16i4bf16_rowwise, W=codes, w_scale_group=scale, w_zero_group=zero)
        )
        unsigned = (q + 8).view(torch.uint8)
        theirs = (
            to_int4pack(unsigned[:, ::2] << 4 | unsigned[:, 1::2], 8),
            128,
            torch.stack([scale, zero], 2),
        )
        sides["torch"].append(lambda x, theirs=theirs: int4pack_mm(x, *theirs))
    times = {}
    for rows in (1, 4, 8, 16, 64, 512):
        x = torch.randn(rows, k, device="cuda").bfloat16()
        result, other = (copies[0](x).float() for copies in sides.values())
        if (result - other).norm() > 0.01 * other.norm():
            raise RuntimeError("the sides disagree")
        floor = (codes.nbytes + 2 * scale.nbytes + 2 * rows * (n + k)) / rate
        times[str(rows)] = race(sides, x, rounds) | {"floor": floor}
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default="layers.json")
    parser.add_argument("--rounds", type=int, default=9, help="samples per side (default 9)")
    options = parser.parse_args()
    timing.require_gpu()
    with (
        closing(Worker(partial(Layers, False, options.rounds))) as usual,
        closing(Worker(partial(Layers, True, options.rounds))) as portable,
    ):
        usual.result(), portable.result()
        layers = {"Default": usual.ask("times"), "Portable": portable.ask("times")}
    rate = timing.copy_rate("cuda")
    int4 = {f"N={n} K={k}": int4_times(n, k, options.rounds, rate) for n, k in INT4_SHAPES}
    record = describe_run() | {"copy_rate_tb_per_s": rate / 1e6, "layers": layers, "int4": int4}
    options.json.write_text(json.dumps(record, indent=1))
    print(layers_tables(record))


if __name__ == "__main__":
    main()
