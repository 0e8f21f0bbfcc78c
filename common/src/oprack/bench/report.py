"""Results as Markdown tables."""

import re
import statistics
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from .race import Result

RIVALS = {"fbgemm": "FBGEMM", "torch": "PyTorch"}


def describe_run() -> dict[str, Any]:
    """The device and the versions, with which each benchmark's JSON starts."""
    if torch.cuda.is_available():
        device = torch.cuda.get_device_name()
    else:
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        device = f"{(names or ['CPU'])[0]}, {torch.get_num_threads()} threads"
    raced = re.compile("oprack|fbgemm|torchrec|transformers")
    wheels = {d.name: d.version for d in metadata.distributions() if raced.match(d.name or "")}
    return {"device": device, "torch": torch.__version__, "wheels": dict(sorted(wheels.items()))}


def geometric_means(results: list[Result]) -> dict[str, dict[str, float]]:
    """Per wheel, the mean ratio against each rival that ran in all of the rows that count."""
    means: dict[str, dict[str, float]] = {result.wheel: {} for result in results}
    for wheel, by_rival in means.items():
        for rival in RIVALS:
            ratios = [r.ratio(rival) for r in results if r.wheel == wheel and r.in_mean]
            if ratios and all(ratios):
                by_rival[rival] = statistics.geometric_mean(filter(None, ratios))
    return means


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.{int(value < 100)}f}"


def _ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def _megabytes(peaks: dict[str, int]) -> str:
    sides = ("oprack", *RIVALS)
    return " / ".join(_figure(peaks[side] / 1e6 if side in peaks else None) for side in sides)


def _cells(result: Result) -> list[str]:
    ours = result.times["oprack"]
    share = f"{result.floor_us / ours:.0%}" if result.floor_us else "-"
    if result.flops:
        share += f", {result.flops / ours / 1e6:.0f} TFLOP/s"
    rivals = [
        cell
        for rival in RIVALS
        for cell in (_figure(result.times.get(rival)), _ratio(result.ratio(rival)))
    ]
    eager = " / ".join(_figure(result.eager_us.get(side)) for side in ("oprack", *RIVALS))
    return [result.op, result.shape, _figure(ours), *rivals, share, eager]


def markdown(header: list[str], rows: list[list[str]], labels: int = 2) -> str:
    """A table with aligned columns, of which all but the first `labels` hold numbers."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * w if i < labels else "-" * (w - 1) + ":" for i, w in enumerate(widths)]

    def line(row: list[str]) -> str:
        pairs = enumerate(zip(row, widths, strict=True))
        return f"| {' | '.join(c.ljust(w) if i < labels else c.rjust(w) for i, (c, w) in pairs)} |"

    return "\n".join(map(line, [header, rule, *rows]))


def _table(results: list[Result]) -> str:
    rivals = [cell for name in RIVALS.values() for cell in (f"{name} µs", "Ratio")]
    header = ["Op", "Shape", "oprack µs", *rivals, "Share of floor", "Eager µs, same order"]
    rows = [_cells(result) for result in results]
    if any(result.peak_bytes for result in results):
        header.append("Peak MB, same order")
        rows = [[*row, _megabytes(r.peak_bytes)] for row, r in zip(rows, results, strict=True)]
    return markdown(header, rows)


def tables(results: list[Result], suffix: str = "") -> str:
    """A section for each wheel, whose heading ends in `suffix`."""
    parts = []
    for wheel, means in geometric_means(results).items():
        parts.append(f"### {wheel}{suffix}")
        counted, others = (
            [r for r in results if r.wheel == wheel and r.in_mean == m] for m in (True, False)
        )
        if summary := " and ".join(f"{_ratio(x)} {RIVALS[rival]}" for rival, x in means.items()):
            parts.append(f"The geometric mean of this table is {summary}.")
        parts += [_table(counted)] if counted else []
        parts += ["These rows are not part of the mean.", _table(others)] if others else []
    return "\n\n".join(parts) + "\n"


def cache_ratios(record: dict[str, Any]) -> dict[str, float]:
    """FBGEMM's time over that of the cached tables, by workload."""
    return {name: row["FBGEMM, us"] / row["cached, us"] for name, row in record["rows"].items()}


def cache_table(record: dict[str, Any]) -> str:
    """For the JSON of tbe_training's benchmarks/cache.py."""
    results = record["rows"]
    keys = next(iter(results.values()))
    rows = [
        [key, *(format(each[key], ".0f" if "," in key else ".0%") for each in results.values())]
        for key in keys
    ]
    summary = ""
    if "FBGEMM, us" in keys:
        ratios = cache_ratios(record).values()
        rows.append(["ratio against FBGEMM", *map(_ratio, ratios)])
        summary = f"\n\nThe geometric mean is {_ratio(statistics.geometric_mean(ratios))} FBGEMM."
    return markdown(["", *results], rows, 1) + summary


def decoding_table(record: dict[str, Any]) -> str:
    """For the JSON of cutlass_quantize's benchmarks/decoding.py."""
    rates = record["tokens a second"]
    plain = next(iter(rates.values()))
    rows = [
        [name, *(f"{each[case]:.0f} ({_ratio(each[case] / plain[case])})" for case in plain)]
        for name, each in rates.items()
    ]
    return markdown(["Tokens a second", *plain], rows, 1)


def fine_tuning_ratios(record: dict[str, Any]) -> dict[str, float]:
    """The step time over bf16 weights, over that of each format."""
    steps = record["steps"]
    return {name: steps["bf16"]["step, us"] / each["step, us"] for name, each in steps.items()}


def fine_tuning_table(record: dict[str, Any]) -> str:
    """For the JSON of cutlass_quantize's benchmarks/fine_tuning.py."""
    ratios = fine_tuning_ratios(record)
    rows = [
        [
            name,
            f"{each['step, us'] / 1e3:.0f}",
            _ratio(ratios[name]),
            f"{each['peak GPU memory, MB'] / 1e3:.1f}",
            f"{each['losses'][0]:.1f} to {each['losses'][-1]:.1f}",
        ]
        for name, each in record["steps"].items()
    ]
    return markdown(["Weights", "Step ms", "Ratio", "Peak GB", "Loss"], rows, 1)


def experts_tables(record: dict[str, Any]) -> str:
    """For the JSON of cutlass_quantize's benchmarks/experts.py."""

    def against(times: dict[str, float], ours: str, theirs: str) -> str:
        return f"{times[theirs]:.0f} ({_ratio(times[theirs] / times[ours])})"

    forward = record["forward"]
    first = next(iter(forward.values()))
    rivals = [name for name in first if name.startswith("SGLang ")]
    own = [name for name in first if name not in rivals]
    rows = [
        [
            shape,
            *(f"{times[name]:.0f}" for name in own),
            *(against(times, name.removeprefix("SGLang "), name) for name in rivals),
        ]
        for shape, times in forward.items()
    ]
    even = [times for shape, times in forward.items() if "skewed" not in shape]
    means = [
        statistics.geometric_mean(t[name] / t[name.removeprefix("SGLang ")] for t in even)
        for name in rivals
    ]
    if rivals:
        rows.append(["Geometric mean, without skew", *[""] * len(own), *map(_ratio, means)])
    others = [
        [
            shape,
            f"Training step, {unit}",
            f"{sides['fused']:.0f}",
            "unfused",
            against(sides, "fused", "unfused"),
        ]
        for shape, by_unit in record["training"].items()
        for unit, sides in by_unit.items()
    ]
    others += [
        [
            shape,
            "One token, eager µs",
            f"{times['oprack']:.0f}",
            "grouped_mm",
            against(times, "oprack", "grouped_mm"),
        ]
        for shape, times in record["eager"].items()
    ]
    return "\n\n".join(
        [
            markdown(["Forward, µs", *own, *rivals], rows, 1),
            markdown(["Layer", "Measure", "oprack", "Rival", "Its figure"], others),
        ]
    )


def layers_tables(record: dict[str, Any]) -> str:
    """For the JSON of cutlass_quantize's benchmarks/layers.py."""
    by_path = [
        [
            path,
            rows,
            f"{times['bf16']:.1f}",
            *(
                f"{times[name]:.1f} ({_ratio(times['bf16'] / times[name])})"
                for name in ("FP8", "INT4")
            ),
        ]
        for path, by_rows in record["layers"].items()
        for rows, times in by_rows.items()
    ]
    int4 = [
        [
            shape,
            rows,
            f"{t['oprack']:.1f}",
            f"{t['floor'] / t['oprack']:.0%}",
            f"{t['torch']:.1f} ({_ratio(t['torch'] / t['oprack'])})",
        ]
        for shape, by_rows in record["int4"].items()
        for rows, t in by_rows.items()
    ]
    return "\n\n".join(
        [
            markdown(["Kernels", "Rows", "bf16 µs", "FP8 µs", "INT4 µs"], by_path, 1),
            markdown(["INT4 GEMM", "Rows", "µs", "Share of floor", "PyTorch's µs"], int4, 1),
        ]
    )
