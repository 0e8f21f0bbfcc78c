"""Time every candidate of the GEMM planner on this GPU, and write the planner's costs.

It needs an sm_90 GPU and a wheel that was built from this checkout. Rebuild the wheel afterwards.
"""

import argparse
import json
import runpy
from pathlib import Path
from typing import Any

import torch
from fit_costs import Measurements, fit, header, regrets

from oprack import cutlass_quantize
from oprack.bench import timing
from oprack.bench.race import input_sets, relative_error
from oprack.cutlass_quantize._native import gemm_candidates, gemm_costs
from oprack.cutlass_quantize._runtime.kernels import kernel_library

HERE = Path(__file__).parent
_sweep = runpy.run_path(str(HERE / "sweep.py"))

OPS = {
    "fp8": "f8f8bf16_rowwise",
    "fp8_precise": "f8f8bf16_rowwise",
    "fp8_blocks": "f8f8bf16_groupwise",
    "int8": "i8i8bf16",
    "bf16_int4": "bf16i4bf16_rowwise",
    "fp8_int4": "f8i4bf16_rowwise",
}
GROUPED = [(2048, 5120, 16), (1536, 2048, 128)]  # N, K and groups.
Shape = tuple[str, int, int, int, int, bool]  # The kind, M, N, K, groups, and whether uneven.


def shapes(every: int) -> list[Shape]:
    """Every so many points of the sweep for each kind, and some grouped products."""
    projections = [shape for model in _sweep["MODELS"].values() for shape in model]
    dense = [
        (kind, m, n, k, 1, False)
        for kind in OPS
        for turn, (n, k) in enumerate(projections)
        for m in _sweep["TOKENS"][turn % every :: every]
    ]
    return dense + [("fp8", m, *each, True) for each in GROUPED for m in (128, 1024, 16384)]


def time_candidates(shape: Shape, sm_count: int, rounds: int) -> list[float]:
    """The nanoseconds of each, whose result must be that of the planner's own choice."""
    kind, m, n, k, groups, uneven = shape
    op = "f8f8bf16_rowwise_grouped_stacked" if uneven else OPS[kind]
    sets = input_sets(_sweep["gemm"](op, m, n, k, groups, "cuda"), "cuda")
    options = {"use_fast_accum": False} if kind == "fp8_precise" else {}

    def run(*arguments: Any) -> torch.Tensor:
        return getattr(cutlass_quantize, op)(*arguments, **options)

    expected, timers = run(*sets[0]), {}
    try:
        for number, plan in enumerate(gemm_candidates(*shape, sm_count)):
            kernel_library.oprack_force_gemm_candidate(number)
            if not (error := relative_error(run(*sets[0]), expected)) < 0.01:
                raise AssertionError(f"{plan} is off by {error:.3g} on {shape}")
            timers[str(number)] = timing.graph_timer(run, sets, cold=True)
    finally:
        kernel_library.oprack_force_gemm_candidate(-1)
    return [1000 * each for each in timing.medians(timers, rounds).values()]


def measure(chosen: list[Shape], rounds: int) -> Measurements:
    card = torch.cuda.get_device_properties()
    times = []
    for number, shape in enumerate(chosen, 1):
        print(f"[{number}/{len(chosen)}]", *shape, flush=True)
        times.append(time_candidates(shape, card.multi_processor_count, rounds))
    return Measurements(card.name, card.multi_processor_count, chosen, times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("tune.json"), help="where the times go")
    parser.add_argument("--refit", action="store_true", help="measure nothing, and read --json")
    parser.add_argument("--every", type=int, default=4, help="take 1 in this many sweep points")
    parser.add_argument("--rounds", type=int, default=3, help="samples per candidate")
    parser.add_argument("--header", type=Path, default=HERE.parent / "csrc/gemm/tuned.h")
    options = parser.parse_args()
    if min(options.every, options.rounds) < 1:
        parser.error("--every and --rounds must be positive")
    if options.refit:
        measured = Measurements(**json.loads(options.json.read_bytes()))
    elif torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0):
        if "sm_90a" not in cutlass_quantize.build_info()["architectures"]:
            parser.error("the installed wheel was built without 9.0a")
        measured = measure(shapes(options.every), options.rounds)
        options.json.write_text(json.dumps(measured._asdict()) + "\n")
    else:
        parser.error("measuring needs an sm_90 GPU")

    costs = fit(measured, gemm_costs())
    for label, each in (("The wheel's", gemm_costs()), ("The new", costs)):
        ratios = regrets(measured, each)
        print(
            f"{label} costs choose plans that take {ratios.log().mean().exp():.3f} times the "
            f"quickest's time in the geometric mean, and at most {ratios.max():.2f} times."
        )
    options.header.write_text(header(measured.card, costs))
    print(f"Wrote {options.header}")


if __name__ == "__main__":
    main()
