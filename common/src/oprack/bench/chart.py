"""Results as a chart: a dot for each row's ratio against FBGEMM. It needs matplotlib."""

from pathlib import Path

from matplotlib import rc_context, ticker
from matplotlib.figure import Figure

from .race import Result
from .report import geometric_means

_BLUE, _GREY = "#1f66b3", "#8a8a8a"


def chart(results: list[Result], device: str) -> Figure:
    raced = [result for result in results if result.ratio("fbgemm")]
    if not raced:
        raise ValueError("no row was raced against FBGEMM")
    means = geometric_means(results)
    wheels = list(dict.fromkeys(result.wheel for result in raced))
    figure = Figure(figsize=(8, 1.5 + 0.55 * len(wheels)), layout="constrained")
    axes = figure.subplots()
    for in_mean, label, style in [
        (False, "Other rows", {"facecolors": "none", "edgecolors": _GREY}),
        (True, "Rows in the mean", {"color": _BLUE}),
    ]:
        rows = [result for result in raced if result.in_mean == in_mean]
        # Staggered, so that equal ratios do not hide each other.
        heights = [wheels.index(row.wheel) + (i % 5 - 2) * 0.11 for i, row in enumerate(rows)]
        ratios = [row.ratio("fbgemm") for row in rows]
        axes.scatter(ratios, heights, s=20, label=label, **style)  # type: ignore[arg-type]
    shown = {y: mean for y, wheel in enumerate(wheels) if (mean := means[wheel].get("fbgemm"))}
    axes.scatter([*shown.values()], [*shown], 600, "black", marker="|", label="Geometric mean")
    names = [wheel + (f"  {shown[y]:.2f}x" if y in shown else "") for y, wheel in enumerate(wheels)]
    axes.set_yticks(range(len(wheels)), names)
    axes.set_ylim(len(wheels) - 0.5, -0.5)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(ticker.FormatStrFormatter("%gx"))
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    axes.grid(axis="x", alpha=0.3)
    axes.set_xlabel("FBGEMM's time over oprack's: right of the line, oprack is faster")
    figure.suptitle(f"Every benchmark row that FBGEMM runs, on {device}")
    legend = figure.legend(loc="outside lower center", ncols=3, frameon=False)
    legend.legend_handles[-1].set_sizes([120])  # type: ignore[union-attr]
    return figure


def save_chart(results: list[Result], device: str, path: Path) -> None:
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "oprack"}):
        chart(results, device).savefig(path)
