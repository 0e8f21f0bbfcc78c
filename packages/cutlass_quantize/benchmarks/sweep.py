"""Race GEMMs from 1 to 8192 tokens on Llama's projections, and plot the ratios.

A ratio is the GPU time of the quickest rival over oprack's. Plotting needs matplotlib, but no GPU.
"""

import argparse
import json
import runpy
import statistics
from functools import partial
from pathlib import Path
from typing import Any

from oprack.bench import Row
from oprack.bench.race import run_row
from oprack.bench.report import describe_run
from oprack.bench.timing import require_gpu

_rows = runpy.run_path(str(Path(__file__).with_name("rows.py")))
OPERANDS, gemm = _rows["OPERANDS"], _rows["gemm"]
OPS = ["f8f8bf16_rowwise", "f8f8bf16_groupwise", "i8i8bf16", "bf16i4bf16_rowwise"]
# N and K of the fused QKV, the attention output, the fused gate and up, and the down projection.
MODELS = {
    "Llama 8B": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    "Llama 70B": [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)],
    "Llama 70B, one of 8 shards": [(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)],
}
# Powers of two, and points between them that fit no power of two.
TOKENS = sorted(
    {2**i for i in range(14)} | {24, 48, 68, 100, 132, 200, 300, 384, 600, 768, 1300, 3000}
)


def measure(ops: list[str], rounds: int, path: Path) -> None:
    record: dict[str, Any] = describe_run() | {"ops": {}}
    for op in ops:
        by_shape = record["ops"][op] = {}
        for n, k in (shape for shapes in MODELS.values() for shape in shapes):
            rows = (Row(op, f"M={m} N={n} K={k}", partial(gemm, op, m, n, k, 1)) for m in TOKENS)
            times = [run_row("", row, "cuda", rounds, 1, eager=False).gpu_us for row in rows]
            if len(times[0]) < 2:
                raise SystemExit(f"{op} has no rival here; install fbgemm-gpu-genai")
            by_shape[f"{n}x{k}"] = {
                m: {side: round(time, 2) for side, time in each.items()}
                for m, each in zip(TOKENS, times, strict=True)
            }
            path.write_text(json.dumps(record) + "\n")
        every = [ratio(times) for by_m in by_shape.values() for times in by_m.values()]
        mean = statistics.geometric_mean(every)
        print(
            f"{op}: least {min(every):.2f}x, mean {mean:.2f}x, most {max(every):.2f}x", flush=True
        )


def ratio(times: dict[str, float]) -> float:
    return min(time for side, time in times.items() if side != "oprack") / times["oprack"]


def plot(record: dict[str, Any], path: Path) -> None:
    from matplotlib import pyplot, ticker

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "oprack"})
    ops = record["ops"]
    figure, grid = pyplot.subplots(
        len(ops),
        len(MODELS),
        figsize=(12, 2.7 * len(ops)),
        sharex=True,
        sharey="row",
        squeeze=False,
        layout="constrained",
    )
    for row, (op, by_shape) in zip(grid, ops.items(), strict=True):
        for axes, (model, shapes) in zip(row, MODELS.items(), strict=True):
            for n, k in shapes:
                by_m = by_shape[f"{n}x{k}"]
                axes.plot([*map(int, by_m)], [*map(ratio, by_m.values())], label=f"N={n} K={k}")
            axes.axhline(1, color="black", linewidth=0.8)
            axes.set_xscale("log", base=2)
            axes.set_yscale("log")
            axes.xaxis.set_major_formatter(ticker.ScalarFormatter())
            axes.yaxis.set_major_formatter(ticker.FormatStrFormatter("%gx"))
            axes.yaxis.set_minor_locator(ticker.NullLocator())
            axes.grid(alpha=0.3)
            if op == next(iter(ops)):
                axes.set_title(model)
                axes.legend(fontsize=7, ncols=2, loc="upper center")
        row[0].set_ylabel(op)
        low, high = row[0].get_ylim()
        row[0].set_ylim(min(low, 0.85), high * 1.12)  # Room for the legend.
        ticks = [0.9, 1, 1.2, 1.5, 2] if high < 2 else [1, 1.5, 2, 3, 5, 8]
        row[0].yaxis.set_major_locator(ticker.FixedLocator(ticks))
    figure.supxlabel("Tokens, M")
    figure.suptitle(f"The quickest rival's GPU time over oprack's, {record['device']}")
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("sweep.json"), help="where results go")
    parser.add_argument("--plot", type=Path, help="measure nothing, and draw --json into this file")
    dense = [op for op in OPERANDS if not op.endswith(("batched", "stacked"))]
    parser.add_argument("--ops", nargs="+", choices=dense, default=OPS)
    parser.add_argument("--rounds", type=int, default=5, help="samples per side (default 5)")
    options = parser.parse_args()
    if options.plot:
        plot(json.loads(options.json.read_text()), options.plot)
    else:
        require_gpu()
        measure(options.ops, options.rounds, options.json)


if __name__ == "__main__":
    main()
