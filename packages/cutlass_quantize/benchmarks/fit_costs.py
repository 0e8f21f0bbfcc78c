"""Fits the GEMM planner's costs to measured times. It needs no GPU.

The estimates come from the planner itself. Only their ratios within a shape decide its choice, so
each shape may be off by a factor of its own, and the quicker candidates weigh more in the fit.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oprack.cutlass_quantize._native import estimate_gemms

Costs = dict[str, float]


class Measurements(NamedTuple):
    card: str
    sm_count: int
    shapes: Sequence[Any]
    times: list[list[float]]  # Nanoseconds, for each candidate of each shape.


def _estimates(measured: Measurements, costs: Costs) -> Tensor:
    estimates = estimate_gemms(measured.shapes, measured.sm_count, costs)
    if len(estimates) != sum(map(len, measured.times)):
        raise SystemExit("the times are of other candidates than this wheel's; measure again")
    return torch.tensor(estimates, dtype=torch.float64)


def regrets(measured: Measurements, costs: Costs) -> Tensor:
    """For each shape, the time of the candidate that these costs choose, over the quickest's."""
    by_shape = _estimates(measured, costs).split([len(times) for times in measured.times])
    pairs = zip(measured.times, by_shape, strict=True)
    return torch.tensor([times[int(guess.argmin())] / min(times) for times, guess in pairs])


def fit(measured: Measurements, start: Costs, steps: int = 12) -> Costs:
    """Least squares on the logarithms, by damped Gauss-Newton steps from `start`."""
    owner = torch.tensor([i for i, times in enumerate(measured.times) for _ in times])
    actual = torch.tensor([t for times in measured.times for t in times]).double().log()
    weights = torch.tensor([(min(ts) / t) ** 6 for ts in measured.times for t in ts]).double()

    def by_shape(values: Tensor) -> Tensor:
        return values.new_zeros(len(measured.times)).index_add(0, owner, values)[owner]

    def costs_at(logs: Tensor) -> Costs:
        return dict(zip(start, logs.exp().tolist(), strict=True))

    def residuals(logs: Tensor) -> Tensor:
        errors = _estimates(measured, costs_at(logs)).log() - actual
        # A tenth of each shape's own factor stays, which keeps the costs in nanoseconds.
        return (errors - 0.9 * by_shape(errors * weights) / by_shape(weights)) * weights.sqrt()

    logs, damping = torch.tensor([*start.values()]).double().log(), 1e-2
    unit = torch.eye(len(logs)).double()
    for _ in range(steps):
        now = residuals(logs)
        slopes = torch.stack([(residuals(logs + 1e-4 * way) - now) / 1e-4 for way in unit], 1)
        trial = logs - torch.linalg.solve(slopes.T @ slopes + damping * unit, slopes.T @ now)
        if residuals(trial).norm() < now.norm():
            logs = trial
        else:
            damping *= 10
    return {name: float(f"{value:.4g}") for name, value in costs_at(logs).items()}


def header(card: str, costs: Costs) -> str:
    """The text of csrc/gemm/tuned.h."""
    tiles = [name for name in costs if re.search(r"\dx\d", name)]
    lines = [
        f"// The planner's costs on an {card}. benchmarks/tune.py rewrites this file.",
        '#pragma once\n\n#include "gemm/costs.h"\n\nnamespace oprack {\n\n// clang-format off',
        "inline constexpr GemmCosts kTunedCosts{",
        *(f"    .{name} = {value:g}," for name, value in costs.items() if name not in tiles),
        "    .tile_ns = {",
        *(f"        {costs[name]:g},  // {name}" for name in tiles),
        "    }};\n// clang-format on\n\n}  // namespace oprack\n",
    ]
    return "\n".join(lines)
