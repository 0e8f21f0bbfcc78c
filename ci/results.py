"""Write docs/results.md, its charts and the README's figures from the JSON in docs/results/."""

import json
import re
import runpy
import statistics
from pathlib import Path
from typing import Any

from oprack.bench.chart import save_chart
from oprack.bench.race import Result
from oprack.bench.report import (
    RIVALS,
    cache_table,
    decoding_table,
    experts_tables,
    geometric_means,
    layers_tables,
    markdown,
    tables,
)

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
Record = dict[str, Any]


def load(name: str) -> Record:
    return json.loads((DOCS / "results" / f"{name}.json").read_bytes())


def results_of(record: Record) -> list[Result]:
    return [Result(**row) for row in record["rows"]]


def origin(record: Record) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in record["wheels"].items())
    text = f"These were measured on {record['device']}, with torch {record['torch']}, {versions}."
    if rate := record.get("copy_rate_tb_per_s"):
        text += f" A large copy runs at {1000 * rate:,.0f} GB/s there."
    return f"{text} {record.get('note', '')}".strip()


def job_ratio(sides: Record, key: str = "step, us") -> float:
    return sides["FBGEMM"][key] / sides["oprack"][key]


def jobs(record: Record) -> str:
    def both(sides: Record, key: str) -> str:
        return f"{sides['oprack'][key]:.0f} / {sides['FBGEMM'][key]:.0f}"

    rows = [
        [
            name,
            *(
                cell
                for key in ("step, us", "GPU busy, us")
                for cell in (both(sides, key), f"{job_ratio(sides, key):.2f}x")
            ),
            both(sides, "peak GPU memory, MB"),
        ]
        for name, sides in record["workloads"].items()
    ]
    return markdown(["Workload", "Step µs", "Ratio", "GPU busy µs", "Ratio", "Peak MB"], rows, 1)


def losses(clients: Record, gpu: list[Result], cpu: list[Result]) -> str:
    """Every ratio that rounds to less than 1."""
    found = [
        ("Whole job", name, "FBGEMM", job_ratio(sides))
        for name, sides in clients["workloads"].items()
    ]
    for kind, results, field in [
        ("GPU", gpu, "gpu_us"),
        ("Eager", gpu, "eager_us"),
        ("CPU", cpu, "eager_us"),
    ]:
        for result in results:
            times, name = getattr(result, field), f"{result.op}, {result.shape}"
            found += [
                (kind, name, RIVALS[rival], times[rival] / times["oprack"])
                for rival in RIVALS
                if rival in times
            ]
    rows = [[*row, f"{ratio:.2f}x"] for *row, ratio in found if round(ratio, 2) < 1]
    return markdown(["Time", "Row", "Rival", "Ratio"], rows, 3)


def sweep_table(record: Record) -> str:
    rows = []
    for op, by_shape in record["ops"].items():
        points = [times for by_tokens in by_shape.values() for times in by_tokens.values()]
        for rival in (name for name in RIVALS if name in points[0]):
            ratios = [times[rival] / times["oprack"] for times in points]
            figures = min(ratios), statistics.geometric_mean(ratios), max(ratios)
            rows.append([op, RIVALS[rival], *(f"{figure:.2f}x" for figure in figures)])
    return markdown(["Op", "Rival", "Least ratio", "Geometric mean", "Most"], rows)


def page() -> str:
    clients, gpu, cpu = load("clients"), load("gpu"), load("cpu")
    parts = [
        "# Results",
        "<!-- Written by `python ci/results.py`, from the JSON in results/. -->",
        "A ratio is the rival's time over oprack's, so oprack is quicker above 1. "
        "[Benchmarks](benchmarks.md) gives the method, and explains the rows and the losses.",
        "## Whole jobs",
        origin(clients) + " Each pair is oprack's figure and then FBGEMM's.",
        jobs(clients),
        "## Tables in host memory",
        origin(load("cache")),
        cache_table(load("cache")),
        "## Decoding",
        origin(load("decoding")),
        decoding_table(load("decoding")),
        "![Each format's tokens a second over bf16's](decoding.svg)",
        "## Experts",
        origin(load("experts")),
        experts_tables(load("experts")),
        "These rates are for four layers of Qwen3-30B-A3B's size. "
        + origin(load("experts_decoding")),
        decoding_table(load("experts_decoding")),
        "## Quantized layers",
        origin(load("layers")),
        layers_tables(load("layers")),
        "## Losses",
        "These are all the whole jobs and single ops on this page in which a rival is quicker.",
        losses(clients, results_of(gpu), results_of(cpu)),
        "## On the GPU",
        origin(gpu),
        tables(results_of(gpu)).rstrip(),
        "## GEMMs from 1 to 8192 tokens",
        origin(load("sweep")),
        sweep_table(load("sweep")),
        "![Each GEMM's ratio against its quickest rival, by tokens](gemm_sweep.svg)",
        "## On the CPU",
        origin(cpu),
        tables(results_of(cpu), " on the CPU"),
    ]
    return "\n\n".join(parts)


def readme() -> str:
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    for wheel, means in geometric_means(results_of(load("gpu"))).items():
        row = rf"^(\| \[{wheel}\].* \| )[\d.]+"
        text = re.sub(row, rf"\g<1>{means['fbgemm']:.2f}", text, flags=re.MULTILINE)
    for name, ratio in load("clients")["workloads"].items():
        text = re.sub(rf'\[[\d.]+(?=[^\]]*\]\(\S+ "{name}"\))', f"[{job_ratio(ratio):.2f}", text)
    return text


if __name__ == "__main__":
    (DOCS / "results.md").write_text(page(), encoding="utf-8")
    (ROOT / "README.md").write_text(readme(), encoding="utf-8")
    save_chart(results_of(load("gpu")), load("gpu")["device"], DOCS / "speed.svg")
    for name, chart in [("sweep", "gemm_sweep.svg"), ("decoding", "decoding.svg")]:
        script = runpy.run_path(str(ROOT / f"packages/cutlass_quantize/benchmarks/{name}.py"))
        script["plot"](load(name), DOCS / chart)
