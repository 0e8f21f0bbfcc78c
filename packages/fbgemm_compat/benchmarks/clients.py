"""Race unmodified TorchRec and transformers on oprack against the same programs on FBGEMM.

    python packages/fbgemm_compat/benchmarks/clients.py [part of a workload's name ...]

The two cannot share a process, so each has a worker, and the workers take turns on one GPU.
"""

import argparse
import json
import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from client_workloads import UNLIKE_SIDES, WORKLOADS, Workload

from oprack.bench import timing
from oprack.bench.report import describe_run
from oprack.bench.workers import Worker
from oprack.core.provider import SWITCH, fbgemm_provider

SWITCH_VALUES = {"oprack": "1", "FBGEMM": "0"}


def build(side: str, name: str) -> Workload:
    os.environ[SWITCH] = SWITCH_VALUES[side]
    if fbgemm_provider() != side:
        raise SystemExit(f"{side} is not installed, or its switch has no effect")
    return WORKLOADS[name]()


def worker(side: str, name: str) -> closing[Worker]:
    """A new process for each workload, so that none finds another's memory."""
    return closing(Worker(partial(build, side, name)))


def race(name: str, workers: dict[str, Worker], rounds: int) -> dict[str, Any]:
    results = {side: each.result() for side, each in workers.items()}
    ours, theirs = results.values()
    if name != UNLIKE_SIDES and not abs(ours - theirs) <= 0.01 * abs(theirs):
        raise AssertionError(f"{name}: the results differ: {results}")
    timers: dict[str, Callable[[], float]] = {s: partial(w.ask, "time") for s, w in workers.items()}
    times = timing.medians(timers, rounds)
    details = {side: each.ask("details") for side, each in workers.items()}
    print(f"\n{name}: {times['FBGEMM'] / times['oprack']:.2f}x\n{'':44}oprack  FBGEMM")
    record = {side: {"step, us": times[side], **details[side]} for side in workers}
    for label in record["oprack"]:
        print(f"  {label:40}", *(f"{record[side][label]:7.0f}" for side in workers), flush=True)
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("matches", nargs="*", default=[""], help=f"of: {'; '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=15, help="samples per side (default 15)")
    parser.add_argument("--json", type=Path, default=Path("bench.json"), help="where results go")
    options = parser.parse_args()
    names = [name for name in WORKLOADS if any(match in name for match in options.matches)]
    if not names:
        parser.error("no workload matches")
    timing.require_gpu()
    records = {}
    for name in names:
        with worker("oprack", name) as ours, worker("FBGEMM", name) as theirs:
            records[name] = race(name, {"oprack": ours, "FBGEMM": theirs}, options.rounds)
        record = describe_run() | {"workloads": records}
        options.json.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
