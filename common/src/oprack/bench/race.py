"""Running one row: compare the sides' results, then time them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import timing
from .rows import Race, Row


@dataclass
class Result:
    """Microseconds per call, by side. `gpu_us` is empty on the CPU, and for races that wait."""

    wheel: str
    op: str
    shape: str
    gpu_us: dict[str, float]
    eager_us: dict[str, float]
    floor_us: float
    flops: int
    in_mean: bool = True
    peak_bytes: dict[str, int] = field(default_factory=dict)  # GPU memory that a call adds.

    @property
    def times(self) -> dict[str, float]:
        return self.gpu_us or self.eager_us

    def ratio(self, rival: str) -> float | None:
        """The rival's time over ours."""
        return self.times[rival] / self.times["oprack"] if rival in self.times else None


def tensors_in(tree: Any) -> list[Tensor]:
    if isinstance(tree, (list, tuple)):
        return [tensor for item in tree for tensor in tensors_in(item)]
    return [tree] if isinstance(tree, Tensor) else []


def relative_error(theirs: Tensor, ours: Tensor) -> float:
    """In pieces, since embedding tables leave no room for an fp64 copy."""
    if theirs.numel() != ours.numel():
        return math.inf
    difference = size = 0.0
    for a, b in zip(*(t.detach().flatten().split(2**26) for t in (theirs, ours)), strict=True):
        difference += (a.double() - b.double()).square().sum().item()
        size += b.double().square().sum().item()
    return math.sqrt(difference / size) if size else difference


def _check(row: Row, race: Race, sides: dict[str, timing.Side], arguments: tuple[Any, ...]) -> None:
    def results(name: str) -> list[Tensor]:
        side = sides[name]
        return tensors_in(race.results(side, arguments) if race.results else side(*arguments))

    ours = results("oprack")
    if not ours:
        raise AssertionError(f"{row.op} {row.shape}: there is no result to compare")
    for name in sorted(sides.keys() - {"oprack"}):
        for mine, theirs in zip(ours, results(name), strict=True):
            error = relative_error(theirs, mine)
            if not error <= race.tolerance:
                raise AssertionError(
                    f"{row.op} {row.shape}: oprack and {name} differ by {error:.3g}, "
                    f"above the tolerance of {race.tolerance:g}"
                )


def input_sets(race: Race, device: str) -> list[tuple[Any, ...]]:
    """Enough sets to exceed L2 twice over (16 times if `cold`), as far as one graph's calls go."""
    sets = [race.inputs()]
    count = timing.QUEUED_STEPS
    if device == "cuda" and not race.training:
        wanted = torch.cuda.get_device_properties().L2_cache_size * (16 if race.cold else 2)
        each = sum(tensor.nbytes for tensor in tensors_in(sets[0]))
        count = min(max(2, 2 ** math.ceil(math.log2(wanted / each))), timing.GRAPH_CALLS)
    return sets + [race.inputs() for _ in range(count - 1)]


def run_row(
    wheel: str, row: Row, device: str, rounds: int, copy_rate: float, eager: bool = True
) -> Result:
    torch.manual_seed(0)
    race = row.make(device)
    sides = {name: side for name, side in race.sides.items() if side is not None}
    sets = input_sets(race, device)
    _check(row, race, sides, sets[0])
    gpu, eager_us, peaks = {}, {}, {}
    if device == "cuda":
        timer: Callable[..., timing.Timer] = partial(timing.graph_timer, cold=race.cold)
        if race.training or race.queued:
            timer = partial(
                timing.queued_timer,
                calls=timing.GRAPH_CALLS if race.queued else timing.QUEUED_STEPS,
            )
        if not race.waits:
            gpu = timing.medians({name: timer(side, sets) for name, side in sides.items()}, rounds)
        if race.training:
            peaks = {name: timing.peak_bytes(side, sets[0]) for name, side in sides.items()}
    if eager:
        timers = {name: timing.eager_timer(side, sets, device) for name, side in sides.items()}
        # A backward hands over to autograd's thread, which makes its host time the noisier.
        in_full = race.waits or (race.training and gpu)
        eager_us = timing.medians(timers, rounds if in_full else max(rounds // 3, 1))
    floor = race.floor_bytes / copy_rate
    return Result(wheel, row.op, row.shape, gpu, eager_us, floor, race.flops, row.in_mean, peaks)
