"""Each published measurement in which a rival is quicker."""

from collections.abc import Iterator
from typing import NamedTuple

from records import Record, job_ratio, load, results_of

from oprack.bench.report import RIVALS, cache_ratios, fine_tuning_ratios, markdown


class Ratio(NamedTuple):
    kind: str
    row: str
    rival: str
    value: float


def is_loss(ratio: float) -> bool:
    return round(ratio, 2) < 1


def jobs() -> Iterator[Ratio]:
    for name, sides in load("clients")["workloads"].items():
        yield Ratio("Whole job", name, "FBGEMM", job_ratio(sides))
    for name, ratio in cache_ratios(load("cache")).items():
        yield Ratio("Whole job", f"Cached tables, {name}", "FBGEMM", ratio)
    for name, ratio in fine_tuning_ratios(load("fine_tuning")).items():
        yield Ratio("Whole job", f"A LoRA step, {name}", "bf16", ratio)
    for record, rivals in [
        ("decoding", ["bf16"]),
        ("experts_decoding", ["grouped_mm", "batched_mm"]),
    ]:
        rates = load(record)["tokens a second"]
        for name in (name for name in rates if name not in rivals):
            for case, rate in rates[name].items():
                row = f"{record.replace('_', ' ').capitalize()}, {name}, {case}"
                yield from (Ratio("Whole job", row, r, rate / rates[r][case]) for r in rivals)


def experts(record: Record, kind: str) -> Iterator[Ratio]:
    for shape, times in record["forward"].items():
        for name in (name for name in times if f"SGLang {name}" in times):
            ratio = times[f"SGLang {name}"] / times[name]
            yield Ratio("GPU", f"{kind} in {name}, {shape}", "SGLang", ratio)
    for shape, by_unit in record["training"].items():
        ratio = by_unit["µs"]["unfused"] / by_unit["µs"]["fused"]
        yield Ratio("GPU", f"{kind}' training step, {shape}", "unfused", ratio)
    for shape, times in record["eager"].items():
        ratio = times["grouped_mm"] / times["oprack"]
        yield Ratio("Eager", f"{kind} at one token, {shape}", "grouped_mm", ratio)


def layers() -> Iterator[Ratio]:
    record = load("layers")
    for path, by_rows in record["layers"].items():
        for rows, times in by_rows.items():
            for name in ("FP8", "INT4"):
                row = f"{path} {name} layer, M={rows}"
                yield Ratio("GPU", row, "bf16", times["bf16"] / times[name])
    for shape, by_rows in record["int4"].items():
        for rows, times in by_rows.items():
            ratio = times["torch"] / times["oprack"]
            yield Ratio("GPU", f"INT4 GEMM, M={rows} {shape}", "PyTorch", ratio)


def ops(kind: str, record: str, field: str) -> Iterator[Ratio]:
    for result in results_of(load(record)):
        times, name = getattr(result, field), f"{result.op}, {result.shape}"
        for rival in (rival for rival in RIVALS if rival in times):
            yield Ratio(kind, name, RIVALS[rival], times[rival] / times["oprack"])


def sweep() -> Iterator[Ratio]:
    for op, by_shape in load("sweep")["ops"].items():
        for shape, points in by_shape.items():
            for rival in RIVALS:
                ratios = {m: t[rival] / t["oprack"] for m, t in points.items() if rival in t}
                if lost := [m for m, ratio in ratios.items() if is_loss(ratio)]:
                    row = f"{op}, {shape} M={', '.join(lost)}"
                    yield Ratio("Sweep", row, RIVALS[rival], min(ratios.values()))


def losses_table() -> str:
    found = [*jobs(), *experts(load("experts"), "Experts")]
    found += experts(load("experts_portable"), "Portable experts")
    found += [*layers(), *ops("GPU", "gpu", "gpu_us"), *sweep()]
    found += [*ops("Eager", "gpu", "eager_us"), *ops("CPU", "cpu", "eager_us")]
    rows = [[*row, f"{ratio:.2f}x"] for *row, ratio in found if is_loss(ratio)]
    return markdown(["Time", "Row", "Rival", "Ratio"], rows, 3)
