"""Write docs/results.md, its charts and the README's figures from the JSON in docs/results/."""

import re
import runpy
import statistics

from distributions import ROOT
from losses import losses_table
from records import DOCS, Record, job_ratio, load, results_of

from oprack.bench.chart import save_chart
from oprack.bench.report import (
    RIVALS,
    cache_ratios,
    cache_table,
    decoding_table,
    experts_tables,
    fine_tuning_ratios,
    fine_tuning_table,
    geometric_means,
    layers_tables,
    markdown,
    tables,
)


def origin(record: Record) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in record["wheels"].items())
    text = f"These were measured on {record['device']}, with torch {record['torch']}, {versions}."
    if rate := record.get("copy_rate_tb_per_s"):
        text += f" A large copy runs at {1000 * rate:,.0f} GB/s there."
    return f"{text} {record.get('note', '')}".strip()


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
        "## Fine-tuning",
        origin(load("fine_tuning")),
        fine_tuning_table(load("fine_tuning")),
        "## Experts",
        origin(load("experts")),
        experts_tables(load("experts")),
        "These tables are for the portable kernels. " + origin(load("experts_portable")),
        experts_tables(load("experts_portable")),
        "These rates are for four layers of Qwen3-30B-A3B's size. "
        + origin(load("experts_decoding")),
        decoding_table(load("experts_decoding")),
        "## Quantized layers",
        origin(load("layers")),
        layers_tables(load("layers")),
        "## Losses",
        "These are all the measurements on this page in which a rival is quicker. "
        "A row of the sweep gives the least ratio of its points.",
        losses_table(),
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


def headlines() -> dict[str, float]:
    """The README's figures, by the titles of their links."""
    means = geometric_means(results_of(load("gpu")))
    rates = {
        name: by["compiled, batch 1"] for name, by in load("decoding")["tokens a second"].items()
    }
    return {
        **{wheel: mean["fbgemm"] for wheel, mean in means.items()},
        **{name: job_ratio(sides) for name, sides in load("clients")["workloads"].items()},
        **{name: rate / rates["bf16"] for name, rate in rates.items()},
        **{f"LoRA, {name}": r for name, r in fine_tuning_ratios(load("fine_tuning")).items()},
        "cache": statistics.geometric_mean(cache_ratios(load("cache")).values()),
    }


def readme() -> str:
    text, figures = (ROOT / "README.md").read_text(encoding="utf-8"), headlines()
    text = re.sub(r"(?<=on an )H\d+", re.findall(r"H\d+", load("gpu")["device"])[0], text)
    return re.sub(
        r'(?<=\[)[\d.]+(?=[^\]]*\]\(\S+ "([^"]+)"\))', lambda m: f"{figures[m[1]]:.2f}", text
    )


if __name__ == "__main__":
    (DOCS / "results.md").write_text(page(), encoding="utf-8")
    (ROOT / "README.md").write_text(readme(), encoding="utf-8")
    save_chart(results_of(load("gpu")), load("gpu")["device"], DOCS / "speed.svg")
    for name, chart in [("sweep", "gemm_sweep.svg"), ("decoding", "decoding.svg")]:
        script = runpy.run_path(str(ROOT / f"packages/cutlass_quantize/benchmarks/{name}.py"))
        script["plot"](load(name), DOCS / chart)
