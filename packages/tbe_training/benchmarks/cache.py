"""Training steps on tables in host memory: the cache against FBGEMM's, MANAGED and DEVICE.

Every batch is new, so the usual harness, which rotates over a few, does not serve.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oprack import tbe_training
from oprack.bench import find_peer, id_sampler
from oprack.bench.report import cache_table, describe_run
from oprack.bench.timing import require_gpu

WARM_UP, STEPS, LOAD_FACTOR = 40, 40, 0.1


class Workload(NamedTuple):
    tables: int
    rows: int
    width: int
    batch: int
    ids_per_bag: int
    zipf: float  # 0 is uniform.


WORKLOADS = {
    "hot": Workload(8, 1_000_000, 128, 8192, 20, 1.3),
    "warm": Workload(8, 1_000_000, 128, 4096, 20, 1.05),
    "cold": Workload(8, 1_000_000, 128, 2048, 10, 0),
    "narrow": Workload(16, 1_000_000, 32, 8192, 4, 1.15),
}


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def link_rate() -> float:
    """The bytes a second of a large copy from pinned memory to the GPU."""
    source = torch.empty(2**28, dtype=torch.uint8, pin_memory=True)
    target = source.cuda()
    return len(source) / min(seconds(lambda: target.copy_(source)) for _ in range(3))


def build(library: ModuleType, w: Workload, location: str) -> Any:
    optimizers = getattr(library, "EmbOptimType", None) or library.OptimType
    spec = w.rows, w.width, library.EmbeddingLocation[location], library.ComputeDevice.CUDA
    return library.SplitTableBatchedEmbeddingBagsCodegen(
        [spec] * w.tables,
        optimizer=optimizers.EXACT_ROWWISE_ADAGRAD,
        cache_load_factor=LOAD_FACTOR,
        uvm_host_mapped=True,
        embedding_table_index_type=torch.int32,
        embedding_table_offset_type=torch.int32,
    )


class Training:
    """The same batches for every side. The tables start at zero."""

    def __init__(self, w: Workload) -> None:
        count = w.batch * w.ids_per_bag
        samplers = [id_sampler(w.rows, count, w.zipf, "cuda") for _ in range(w.tables)]
        self.ids = [torch.cat([each() for each in samplers]) for _ in range(WARM_UP + STEPS + 1)]
        self.offsets = torch.arange(w.tables * w.batch + 1, device="cuda").int() * w.ids_per_bag
        self.grad = torch.randn(w.batch, w.tables * w.width, device="cuda")
        self.side = torch.cuda.Stream()

    def step_seconds(
        self, module: Any, dense: Callable[[], object] = tuple, prefetches: bool = False
    ) -> float:
        def run(steps: range) -> None:
            for step in steps:
                output = module(self.ids[step], self.offsets)
                if prefetches:
                    with torch.cuda.stream(self.side):
                        module.prefetch(self.ids[step + 1], self.offsets)
                dense()
                output.backward(self.grad)

        seconds(lambda: run(range(WARM_UP)))
        if hasattr(module, "cache_statistics"):
            module.cache_statistics(reset=True)
        return seconds(lambda: run(range(WARM_UP, WARM_UP + STEPS))) / STEPS

    @torch.no_grad()
    def probe(self, module: Any) -> Tensor:
        return module(self.ids[-1], self.offsets)


def dense_model(duration: float) -> Callable[[], object]:
    """Matrix products that take about so long, as a CUDA graph, so that the host keeps ahead."""
    x = torch.randn(2048, 2048, dtype=torch.bfloat16, device="cuda")

    def products(count: int) -> Callable[[], object]:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(count):
                x @ x
        return lambda held=x: graph.replay()  # type: ignore[misc]

    x @ x  # cuBLAS cannot start up in a capture.
    trial = products(50)
    each = min(seconds(trial) for _ in range(3)) / 50
    return products(max(1, round(duration / each)))


def measure(w: Workload, rate: float) -> dict[str, float]:
    training, found = Training(w), {}
    peer = find_peer("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    sides = {location: (tbe_training, location) for location in ("DEVICE", "MANAGED")}
    sides |= {"FBGEMM": (peer, "MANAGED_CACHING")} if peer else {}
    expected = None
    for name, (library, location) in (
        sides | {"cached": (tbe_training, "MANAGED_CACHING")}
    ).items():
        module = None  # The last side's memory goes first.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        module = build(library, w, location)
        found[f"{name}, us"] = 1e6 * training.step_seconds(module)
        found[f"{name}, peak MB"] = (torch.cuda.max_memory_allocated() - before) / 1e6
        if name == "cached":
            counts = module.cache_statistics()
        output = training.probe(module)
        expected = output if expected is None else expected
        error = 1e-4 * (name == "FBGEMM")
        torch.testing.assert_close(output, expected, rtol=error, atol=error)

    both = build(tbe_training, w, "DEVICE"), module
    # The host bounds a lone DEVICE step. Beside a long model, the difference is the GPU's alone.
    long_model = dense_model(2 * found["cached, us"] / 1e6)
    on_device, plain = (Training(w).step_seconds(each, long_model) for each in both)
    dense = dense_model(plain - on_device)
    on_device, plain = (Training(w).step_seconds(each, dense) for each in both)
    prefetching = Training(w).step_seconds(module, dense, prefetches=True)
    busier = max(counts.bytes_read, counts.bytes_written) / STEPS
    return found | {
        "hit rate": counts.hit_rate,
        "share of the link": busier / rate / (found["cached, us"] / 1e6),
        "hidden by prefetching": (plain - prefetching) / (plain - on_device),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default="cache.json", help="where results go")
    path = parser.parse_args().json
    require_gpu()
    rate = link_rate()
    results: dict[str, dict[str, float]] = {}
    record = describe_run() | {"link, GB/s": rate / 1e9, "rows": results}
    for name, workload in WORKLOADS.items():
        results[name] = measure(workload, rate)
        path.write_text(json.dumps(record, indent=1))
    print(cache_table(record))


if __name__ == "__main__":
    main()
