"""The benchmarks' JSON in docs/results/."""

import json
from typing import Any

from distributions import ROOT

from oprack.bench.race import Result

DOCS = ROOT / "docs"
Record = dict[str, Any]


def load(name: str) -> Record:
    return json.loads((DOCS / "results" / f"{name}.json").read_bytes())


def results_of(record: Record) -> list[Result]:
    return [Result(**row) for row in record["rows"]]


def job_ratio(sides: Record, key: str = "step, us") -> float:
    return sides["FBGEMM"][key] / sides["oprack"][key]
