"""Race unmodified TorchRec and transformers on oprack against the same programs on FBGEMM.

    python packages/fbgemm_compat/benchmarks/clients.py [part of a workload's name ...]

The two cannot share a process, so each has a worker, and the workers take turns on one GPU.
"""

import argparse
import json
import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from client_workloads import UNLIKE_SIDES, WORKLOADS

from oprack.bench import timing
from oprack.bench.report import describe_run
from oprack.core.provider import SWITCH, fbgemm_provider

SWITCH_VALUES = {"oprack": "1", "FBGEMM": "0"}


def serve(side: str, name: str, pipe: Connection) -> None:
    """Build a workload, and then call the methods that are asked for."""
    os.environ[SWITCH] = SWITCH_VALUES[side]
    if fbgemm_provider() != side:
        raise SystemExit(f"{side} is not installed, or its switch has no effect")
    workload = WORKLOADS[name]()
    pipe.send(workload.warm_up())
    while True:
        pipe.send(getattr(workload, pipe.recv())())


@contextmanager
def worker(side: str, name: str) -> Iterator[Connection]:
    """A new process for each workload, so that none finds another's memory."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(side, name, theirs))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.terminate()
        process.join()


def ask(pipe: Connection, request: str) -> Any:
    pipe.send(request)
    return pipe.recv()


def race(name: str, pipes: dict[str, Connection], rounds: int) -> dict[str, Any]:
    results = {side: pipe.recv() for side, pipe in pipes.items()}
    ours, theirs = results.values()
    if name != UNLIKE_SIDES and not abs(ours - theirs) <= 0.01 * abs(theirs):
        raise AssertionError(f"{name}: the results differ: {results}")
    timers: dict[str, Callable[[], float]] = {s: partial(ask, p, "time") for s, p in pipes.items()}
    times = timing.medians(timers, rounds)
    details = {side: ask(pipe, "details") for side, pipe in pipes.items()}
    print(f"\n{name}: {times['FBGEMM'] / times['oprack']:.2f}x\n{'':44}oprack  FBGEMM")
    record = {side: {"step, us": times[side], **details[side]} for side in pipes}
    for label in record["oprack"]:
        print(f"  {label:40}", *(f"{record[side][label]:7.0f}" for side in pipes), flush=True)
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("matches", nargs="*", default=[""], help=f"of: {'; '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=15, help="samples per side (default 15)")
    parser.add_argument("--json", type=Path, default=Path("bench.json"), help="where results go")
    options = parser.parse_args()
    names = [name for name in WORKLOADS if any(match in name for match in options.matches)]
    if not names or not torch.cuda.is_available():
        parser.error("this needs a GPU, and a workload that matches")
    records = {}
    for name in names:
        with worker("oprack", name) as ours, worker("FBGEMM", name) as theirs:
            records[name] = race(name, {"oprack": ours, "FBGEMM": theirs}, options.rounds)
        record = describe_run() | {"workloads": records}
        options.json.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
