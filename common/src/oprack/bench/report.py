"""Results as Markdown tables."""

import statistics

from .race import Result

RIVALS = {"fbgemm": "FBGEMM", "torch": "PyTorch"}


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
    share = f"{result.floor_us / ours:.0%}"
    if result.flops:
        share += f", {result.flops / ours / 1e6:.0f} TFLOP/s"
    rivals = [
        cell
        for rival in RIVALS
        for cell in (_figure(result.times.get(rival)), _ratio(result.ratio(rival)))
    ]
    eager = " / ".join(_figure(result.eager_us.get(side)) for side in ("oprack", *RIVALS))
    return [result.op, result.shape, _figure(ours), *rivals, share, eager]


def tables(results: list[Result]) -> str:
    rivals = [cell for name in RIVALS.values() for cell in (f"{name} µs", "Ratio")]
    header = ["Op", "Shape", "oprack µs", *rivals, "Share of floor", "Eager µs, same order"]
    lines = []
    for wheel, means in geometric_means(results).items():
        rows = [header, *(_cells(result) for result in results if result.wheel == wheel)]
        if any(peaks := [result.peak_bytes for result in results if result.wheel == wheel]):
            column = ["Peak MB, same order", *map(_megabytes, peaks)]
            rows = [[*row, cell] for row, cell in zip(rows, column, strict=True)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * w if i < 2 else "-" * (w - 1) + ":" for i, w in enumerate(widths)])
        summary = ", ".join(f"{_ratio(mean)} {RIVALS[rival]}" for rival, mean in means.items())
        counted = {r.op for r in results if r.wheel == wheel and r.in_mean}
        partial = any(r.wheel == wheel and not r.in_mean for r in results)
        scope = f" of the {', '.join(sorted(counted))} rows" * (partial and bool(counted))
        lines += [f"### {wheel}", "", f"Geometric mean{scope}: {summary or 'none'}.", ""]
        for row in rows:
            cells = (
                c.ljust(w) if i < 2 else c.rjust(w)
                for i, (c, w) in enumerate(zip(row, widths, strict=True))
            )
            lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
    return "\n".join(lines)
