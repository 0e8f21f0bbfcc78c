"""Race oprack against FBGEMM and PyTorch. A ratio is the rival's time over ours."""

import argparse
import dataclasses
import gc
import json
import runpy
import sys
from pathlib import Path

import torch

from oprack.core import list_plugins

from .race import Result, run_row
from .report import describe_run, geometric_means, tables
from .rows import Row
from .timing import copy_rate


def _find_rows(packages: Path, features: list[str]) -> list[tuple[str, Row]]:
    files = {file.parents[1].name: file for file in sorted(packages.glob("*/benchmarks/rows.py"))}
    if not files:
        sys.exit(f"{packages} holds no benchmarks; run from an oprack checkout, or pass --packages")
    installed = sorted(files.keys() & {plugin.feature for plugin in list_plugins()})
    if unknown := set(features) - set(installed):
        sys.exit(f"no installed wheel is called {', '.join(unknown)}; there are: {installed}")
    return [
        (feature, row)
        for feature in features or installed
        for row in runpy.run_path(str(files[feature]))["ROWS"]
    ]


def _report(record_file: Path, plot: Path) -> None:
    try:
        from .chart import save_chart

        record = json.loads(record_file.read_bytes())
        results = [Result(**row) for row in record["rows"]]
        save_chart(results, record["device"], plot)
    except (ImportError, OSError, KeyError, TypeError, ValueError) as error:
        sys.exit(f"cannot draw {record_file}: {type(error).__name__}: {error}")
    print(tables(results))
    print(f"Wrote {plot}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m oprack.bench", description=__doc__)
    parser.add_argument("features", nargs="*", help="such as tbe_training; default: all installed")
    parser.add_argument("--match", default="", help="only rows whose 'op shape' holds this text")
    parser.add_argument("--json", type=Path, default=Path("bench.json"), help="where results go")
    parser.add_argument("--plot", type=Path, help="measure nothing, and draw --json into this file")
    parser.add_argument("--rounds", type=int, default=15, help="samples per side (default 15)")
    parser.add_argument("--packages", type=Path, default=Path("packages"))
    options = parser.parse_args()
    if options.plot:
        return _report(options.json, options.plot)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        print("There is no GPU: timing only the rows that suit the CPU.", file=sys.stderr)
    rows = [
        (feature, row)
        for feature, row in _find_rows(options.packages, options.features)
        if options.match in f"{row.op} {row.shape}" and row.runs_on(device)
    ]
    if not rows or options.rounds < 1:
        sys.exit("there is nothing to run: check --match and --rounds")

    rate = copy_rate(device)
    run = describe_run()
    results = []
    gc.freeze()  # Or each collection would go through all that has been imported.
    for number, (feature, row) in enumerate(rows, 1):
        print(f"[{number}/{len(rows)}] {row.op} {row.shape}", file=sys.stderr, flush=True)
        results.append(run_row(feature, row, device, options.rounds, rate))
        record = run | {
            "copy_rate_tb_per_s": rate / 1e6,
            "geometric_means": geometric_means(results),
            "rows": [dataclasses.asdict(result) for result in results],
        }
        options.json.write_text(json.dumps(record, indent=1) + "\n")  # A long run may be stopped.
        gc.collect()
        torch.cuda.empty_cache()

    print(f"\n{run['device']}, torch {torch.__version__}, copy rate {rate / 1e6:.2f} TB/s\n")
    print(tables(results))
    print(f"Wrote {options.json}")


if __name__ == "__main__":
    main()
