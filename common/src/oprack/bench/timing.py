"""Measuring. The sides always alternate, since a GPU slows as it heats, and medians are kept."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from oprack.core.torch_internals import keep_gpu_busy

Side = Callable[..., Any]
InputSets = Sequence[tuple[Any, ...]]
Timer = Callable[[], float]  # Takes one sample, in microseconds per call.

GRAPH_CALLS = 16
QUEUED_STEPS = 4
_CYCLES_PER_MICROSECOND = 2000


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA GPU")


def _rotate(side: Side, sets: InputSets, calls: int) -> None:
    for i in range(calls):
        side(*sets[i % len(sets)])


def _behind_sleep(work: Callable[[], None], sleep_microseconds: float) -> float:
    """The GPU time of `work`, which the host queues while the GPU is kept waiting."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    keep_gpu_busy(int(sleep_microseconds * _CYCLES_PER_MICROSECOND))
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def graph_timer(side: Side, sets: InputSets, cold: bool = False) -> Timer:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _rotate(side, sets, GRAPH_CALLS)
    unrelated = torch.zeros(cold * torch.cuda.get_device_properties().L2_cache_size, device="cuda")

    def sample() -> float:
        unrelated.sum()  # Reading four times the size of L2 leaves nothing else in it.
        return _behind_sleep(graph.replay, 200) / GRAPH_CALLS

    return sample


def queued_timer(side: Side, sets: InputSets, calls: int = QUEUED_STEPS) -> Timer:
    """For steps that cannot be captured. A side that waits for the GPU shows its host time too."""
    return lambda: _behind_sleep(lambda: _rotate(side, sets, calls), 5000 * calls) / calls


def eager_timer(side: Side, sets: InputSets, device: str) -> Timer:
    def clock(calls: int) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        _rotate(side, sets, calls)
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) * 1e6 / calls

    calls = min(max(int(10_000 / clock(QUEUED_STEPS)), QUEUED_STEPS), 400)  # About 10 ms.
    return lambda: clock(calls)


def peak_bytes(side: Side, arguments: tuple[Any, ...]) -> int:
    """The most GPU memory that one call holds at once, its results included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    side(*arguments)
    return torch.cuda.max_memory_allocated() - before


def medians(timers: dict[str, Timer], rounds: int) -> dict[str, float]:
    """Sample each timer once a round, starting with a different one each time."""
    names = list(timers)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            samples[name].append(timers[name]())
    return {name: statistics.median(values[1:]) for name, values in samples.items()}


def copy_rate(device: str) -> float:
    """Bytes read plus bytes written per microsecond, by a large copy."""
    source = torch.rand(2**28 if device == "cuda" else 2**25, device=device)
    target = torch.empty_like(source)
    timer = eager_timer(target.copy_, [(source,)], device)
    return 2 * source.nbytes / medians({"copy": timer}, 5)["copy"]
