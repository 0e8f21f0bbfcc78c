"""Training steps (forward, backward and update) and forwards."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from oprack import tbe_training
from oprack.bench import Race, Row, find_peer, id_sampler, size_of

Step = Callable[[Tensor, Tensor], tuple[Tensor, ...]]
LEARNING_RATE, EPS, BETA1, BETA2 = 0.01, 1e-8, 0.9, 0.999
M = 1_000_000


@dataclass
class Workload:
    rows: list[int]
    width: int
    batch: int
    ids_per_bag: list[int]
    zipf: float  # 0 is uniform, and infinity is one id.
    optimizer: str = "EXACT_ROWWISE_ADAGRAD"
    dtype: torch.dtype = torch.float32
    pooled: bool = True
    index_dtype: torch.dtype = torch.int32
    trains: bool = True  # Otherwise the forward runs alone, with autograd recording.
    against_torch: bool = True
    # For the rows beyond the first seven.
    output_dtype: torch.dtype = torch.float32
    widths: list[int] | None = None  # In place of `width`.
    long_bags: tuple[int, int] = 0, 0  # How many more there are, and their ids.
    room: int = 1  # oprack's `indices` are padded to so many times their length.

    def shapes(self) -> list[tuple[int, int]]:
        return list(zip(self.rows, self.widths or [self.width] * len(self.rows), strict=True))


# Criteo-like.
DLRM_ROWS = [4 * M, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 4 * M, 3067956, 405282, 10, 2209]
DLRM_ROWS += [11938, 155, 4, 976, 14, 4 * M, 4 * M, 4 * M, 590152, 12973, 108, 36]
DLRM_IDS = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
WORKLOADS = {
    "uniform": Workload([M] * 32, 128, 4096, [20] * 32, 0),
    "zipf": Workload([M] * 32, 128, 4096, [20] * 32, 1.15),
    "dlrm": Workload(DLRM_ROWS, 128, 8192, DLRM_IDS, 1.05),
    "half": Workload([M] * 64, 64, 4096, [10] * 64, 1.05, dtype=torch.float16),
    "narrow": Workload([M] * 100, 16, 8192, [2] * 100, 1.05, "EXACT_SGD"),
    "sequence": Workload([M] * 4, 128, 1024, [200] * 4, 1.05, "ADAM", pooled=False),
    "small": Workload([100_000] * 26, 64, 512, [1] * 26, 1.05, "EXACT_SGD"),
}
MIXED_WIDTHS = [4, 8, 16, 32, 48, 64, 96, 128, 192, 256] * 20
FURTHER = {
    "bf16 output": replace(WORKLOADS["dlrm"], output_dtype=torch.bfloat16),
    "mixed widths": Workload([200_000] * 200, 0, 2048, [4] * 200, 1.05, widths=MIXED_WIDTHS),
    "width 1024": Workload([250_000] * 8, 1024, 4096, [10] * 8, 1.05),
    "width 2048": Workload([250_000] * 4, 2048, 4096, [10] * 4, 1.05),
    "long bags": Workload([M] * 8, 128, 4096, [10] * 8, 1.05, long_bags=(2, 20_000)),
    "only long bags": Workload([M] * 8, 128, 16, [5000] * 8, 1.05),
}


def fused_step(library: ModuleType, w: Workload, initial: Tensor, grad: Tensor) -> Step:
    """oprack and FBGEMM take the same arguments. Both round fp16 tables stochastically."""
    place = (library.EmbeddingLocation.HOST, library.ComputeDevice.CPU)
    if grad.is_cuda:
        place = (library.EmbeddingLocation.DEVICE, library.ComputeDevice.CUDA)
    optimizers = getattr(library, "EmbOptimType", None) or library.OptimType
    module = library.SplitTableBatchedEmbeddingBagsCodegen(
        [(*shape, *place) for shape in w.shapes()],
        optimizer=optimizers[w.optimizer],
        learning_rate=LEARNING_RATE,
        eps=EPS,
        weights_precision=library.SparseType.from_dtype(w.dtype),
        output_dtype=library.SparseType.from_dtype(w.output_dtype),
        pooling_mode=library.PoolingMode.SUM if w.pooled else library.PoolingMode.NONE,
        embedding_table_index_type=w.index_dtype,
        embedding_table_offset_type=w.index_dtype,
    )
    weights = (module.weights_dev if grad.is_cuda else module.weights_host).detach()
    weights.copy_(initial)

    def step(indices: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
        output = module(indices, offsets)
        if not w.trains:
            return (output,)
        output.backward(grad)
        return output, weights

    return step


def torch_step(w: Workload, weights: Tensor, grad: Tensor) -> Step:
    """PyTorch's quickest way: all tables as one, with a sparse gradient."""
    table = weights.view(-1, w.width).requires_grad_()
    sums = torch.zeros(len(table), device=table.device)
    moments = table.new_zeros(2 if w.optimizer == "ADAM" else 0, *table.shape)
    steps = itertools.count(1)
    starts = torch.tensor([0, *itertools.accumulate(w.rows[:-1])])
    shift = starts.repeat_interleave(torch.tensor(w.ids_per_bag) * w.batch).to(weights.device)

    def forward(ids: Tensor, offsets: Tensor) -> Tensor:
        if not w.pooled:
            return functional.embedding(ids, table, sparse=True)
        bags = functional.embedding_bag(
            ids, table, offsets.long(), mode="sum", sparse=True, include_last_offset=True
        )
        return bags.view(len(w.rows), w.batch, w.width).transpose(0, 1).flatten(1).float()

    def directions(sparse: Tensor) -> tuple[Tensor, Tensor]:
        if w.optimizer == "EXACT_SGD":
            return sparse._indices()[0], sparse._values()
        sparse = sparse.coalesce()
        rows, g = sparse.indices()[0], sparse.values().float()
        if w.optimizer == "ADAM":
            t = next(steps)
            first = moments[0, rows] = moments[0, rows].lerp_(g, 1 - BETA1)
            second = moments[1, rows] = moments[1, rows].lerp_(g.square(), 1 - BETA2)
            return rows, first / (1 - BETA1**t) / ((second / (1 - BETA2**t)).sqrt_() + EPS)
        sums[rows] += g.square().mean(1)
        return rows, g.div_(sums[rows, None].sqrt() + EPS).to(w.dtype)

    def step(indices: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
        output = forward(indices + shift, offsets)
        if not w.trains:
            return (output,)
        (sparse,) = torch.autograd.grad(output, table, grad)
        with torch.no_grad():
            table.index_add_(0, *directions(sparse), alpha=-LEARNING_RATE)
        return output, weights

    return step


def race(w: Workload, device: str) -> Race:
    lengths = torch.tensor(w.ids_per_bag, device=device)[:, None].repeat(1, w.batch)
    count, length = w.long_bags
    lengths[:, torch.randperm(w.batch)[:count].to(device)] = length
    samplers = [
        id_sampler(rows, ids, w.zipf, device)
        for rows, ids in zip(w.rows, lengths.sum(1).tolist(), strict=True)
    ]
    offsets = functional.pad(lengths.flatten().cumsum(0), (1, 0)).to(w.index_dtype)
    total, widths = int(offsets[-1]), [width for _, width in w.shapes()]
    size = sum(rows * width for rows, width in w.shapes())
    weights = torch.empty(size, dtype=w.dtype, device=device).uniform_(-0.01, 0.01)
    shape = (w.batch, sum(widths)) if w.pooled else (w.room * total, w.width)
    grad = torch.randn(shape, device=device).to(w.output_dtype)

    def inputs() -> tuple[Tensor, Tensor]:
        ids = torch.cat([sample() for sample in samplers]).to(w.index_dtype)
        return functional.pad(ids, (0, (w.room - 1) * total), value=-1), offsets.clone()

    # The forward reads each distinct row. The update reads and writes it, and Adam's two moments.
    distinct = sum(len(each().unique()) * n for each, n in zip(samplers, widths, strict=True))
    visits = 1 + w.trains * (6 if w.optimizer == "ADAM" else 2)
    streams = (1 + w.trains) * size_of(grad, *inputs())
    peer = find_peer("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    theirs = peer and fused_step(peer, w, weights, grad if w.pooled else grad[:total])
    # Each side rounds 16-bit values its own way.
    eps = max(torch.finfo(dtype).eps for dtype in (w.dtype, w.output_dtype))
    return Race(
        inputs=inputs,
        sides={
            "oprack": fused_step(tbe_training, w, weights, grad),
            "fbgemm": theirs if w.room == 1 else theirs and partial(unpadded, theirs, total),
            "torch": torch_step(w, weights, grad) if w.against_torch else None,
        },
        floor_bytes=visits * distinct * w.dtype.itemsize + streams,
        tolerance=max(1e-4, eps),
        training=True,
        results=None if w.room == 1 else lambda side, given: side(*given)[1],
    )


def unpadded(step: Step, count: int, indices: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
    return step(indices[:count], offsets)


def variant(op: str, name: str, **changes: object) -> Row:
    workload = replace((WORKLOADS | FURTHER)[name], against_torch=False, **changes)  # type: ignore[arg-type]
    return Row(op, name, partial(race, workload), in_mean=False)


def backward_alone(workload: Workload, device: str) -> Race:
    """Each side runs one forward for each set of inputs, and then its backward again and again."""
    whole = race(replace(workload, trains=False), device)
    sides = {name: side for name, side in whole.sides.items() if side is not None}

    def inputs() -> tuple[dict[str, Tensor], Tensor]:
        batch = whole.inputs()
        outputs = {name: side(*batch)[0] for name, side in sides.items()}
        return outputs, torch.randn_like(outputs["oprack"])

    def backward(name: str, outputs: dict[str, Tensor], grad: Tensor) -> None:
        outputs[name].backward(grad, retain_graph=True)

    def trained_output(side: Callable[..., None], given: tuple[Any, ...]) -> Tensor:
        side(*given)
        return sides[side.args[0]](*probe)[0]  # type: ignore[attr-defined]

    probe = whole.inputs()
    backwards = {name: partial(backward, name) for name in sides}
    return Race(inputs, {**backwards}, 0, tolerance=1e-4, results=trained_output)


def on_cpu(op: str, make: Callable[[Workload, str], Race], name: str) -> Row:
    workload = replace(WORKLOADS[name], against_torch=False)
    workload.rows = [min(rows, max(rows // 8, 1000)) for rows in workload.rows]
    op += ", 1/8 of the rows"
    return Row(op, name, partial(make, workload), cpu_only=True, in_mean=False)


ROWS = [
    *(
        Row("training step", name, partial(race, workload), small=name == "small")
        for name, workload in WORKLOADS.items()
    ),
    *(variant("forward", name, trains=False) for name in WORKLOADS),
    *(variant("step, int64 ids", name, index_dtype=torch.int64) for name in WORKLOADS),
    *(variant("step, 10x the batch", name, batch=10 * w.batch) for name, w in WORKLOADS.items()),
    variant("step, one id", "zipf", zipf=float("inf")),
    *(variant("training step", name) for name in FURTHER),
    *(variant("step, twice the capacity", name, room=2) for name in WORKLOADS),
    *(on_cpu("step", race, name) for name in ("zipf", "dlrm")),
    *(on_cpu("backward", backward_alone, name) for name in ("zipf", "dlrm", "small")),
]
