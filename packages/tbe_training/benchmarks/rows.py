"""Training steps (forward, backward and update) in fp32, with int32 ids and SUM pooling."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from oprack import tbe_training
from oprack.bench import Race, Row, find_peer, size_of

Step = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
LEARNING_RATE, EPS = 0.01, 1e-8
M = 1_000_000


@dataclass
class Workload:
    rows: list[int]
    width: int
    batch: int
    ids_per_bag: list[int]
    zipf: float  # 0 is uniform.
    optimizer: str


# Criteo-like.
DLRM_ROWS = [4 * M, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 4 * M, 3067956, 405282, 10, 2209]
DLRM_ROWS += [11938, 155, 4, 976, 14, 4 * M, 4 * M, 4 * M, 590152, 12973, 108, 36]
DLRM_IDS = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
WORKLOADS = {
    "uniform": Workload([M] * 32, 128, 4096, [20] * 32, 0, "EXACT_ROWWISE_ADAGRAD"),
    "zipf": Workload([M] * 32, 128, 4096, [20] * 32, 1.15, "EXACT_ROWWISE_ADAGRAD"),
    "dlrm": Workload(DLRM_ROWS, 128, 8192, DLRM_IDS, 1.05, "EXACT_ROWWISE_ADAGRAD"),
    "narrow": Workload([M] * 100, 16, 8192, [2] * 100, 1.05, "EXACT_SGD"),
    "small": Workload([100_000] * 26, 64, 512, [1] * 26, 1.05, "EXACT_SGD"),
}


def id_sampler(rows: int, count: int, exponent: float, device: str) -> Callable[[], Tensor]:
    """Ids of a Zipf law, with the popular ones scattered over the table."""
    cumulative = (torch.arange(1, rows + 1, device=device).double() ** -exponent).cumsum(0)
    scatter = torch.randperm(rows, device=device, dtype=torch.int32)

    def sample() -> Tensor:
        points = torch.rand(count, dtype=torch.float64, device=device) * cumulative[-1]
        return scatter[torch.searchsorted(cumulative, points).clamp(max=rows - 1)]

    return sample


def fused_step(library: ModuleType, w: Workload, initial: Tensor, grad: Tensor) -> Step:
    """oprack and FBGEMM take the same arguments."""
    place = (library.EmbeddingLocation.HOST, library.ComputeDevice.CPU)
    if grad.is_cuda:
        place = (library.EmbeddingLocation.DEVICE, library.ComputeDevice.CUDA)
    optimizers = getattr(library, "EmbOptimType", None) or library.OptimType
    module = library.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, w.width, *place) for rows in w.rows],
        optimizer=optimizers[w.optimizer],
        learning_rate=LEARNING_RATE,
        eps=EPS,
        embedding_table_index_type=torch.int32,
        embedding_table_offset_type=torch.int32,
    )
    weights = (module.weights_dev if grad.is_cuda else module.weights_host).detach()
    weights.copy_(initial)

    def step(indices: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        output = module(indices, offsets)
        output.backward(grad)
        return output, weights

    return step


def torch_step(w: Workload, weights: Tensor, grad: Tensor) -> Step:
    """PyTorch's quickest way: all tables as one EmbeddingBag, with a sparse gradient."""
    table = weights.view(-1, w.width).requires_grad_()
    state = weights.new_zeros(len(table))
    starts = torch.tensor([0, *itertools.accumulate(w.rows[:-1])])
    shift = starts.repeat_interleave(torch.tensor(w.ids_per_bag) * w.batch).to(weights.device)

    def step(indices: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        bags = functional.embedding_bag(
            indices + shift,
            table,
            offsets.long(),
            mode="sum",
            sparse=True,
            include_last_offset=True,
        )
        output = bags.view(len(w.rows), w.batch, w.width).transpose(0, 1).flatten(1)
        (sparse,) = torch.autograd.grad(output, table, grad)
        with torch.no_grad():
            if w.optimizer == "EXACT_SGD":
                table.index_add_(0, sparse._indices()[0], sparse._values(), alpha=-LEARNING_RATE)
            else:
                sparse = sparse.coalesce()
                rows, sums = sparse.indices()[0], sparse.values()
                state[rows] += sums.square().mean(1)
                sums /= state[rows, None].sqrt() + EPS
                table.index_add_(0, rows, sums, alpha=-LEARNING_RATE)
        return output, weights

    return step


def training_step(w: Workload, device: str) -> Race:
    samplers = [
        id_sampler(rows, ids * w.batch, w.zipf, device)
        for rows, ids in zip(w.rows, w.ids_per_bag, strict=True)
    ]
    lengths = torch.tensor(w.ids_per_bag, device=device).repeat_interleave(w.batch)
    offsets = functional.pad(lengths.cumsum(0), (1, 0)).int()
    weights = torch.empty(sum(w.rows) * w.width, device=device).uniform_(-0.01, 0.01)
    grad = torch.randn(w.batch, len(w.rows) * w.width, device=device)

    ids = [sample() for sample in samplers]
    distinct = sum(len(table.unique()) for table in ids)
    peer = find_peer("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    return Race(
        inputs=lambda: (torch.cat([sample() for sample in samplers]), offsets.clone()),
        sides={
            "oprack": fused_step(tbe_training, w, weights, grad),
            "fbgemm": peer and fused_step(peer, w, weights, grad),
            "torch": torch_step(w, weights, grad),
        },
        # Each distinct row is read by the forward, and read and written by the update.
        floor_bytes=3 * distinct * w.width * 4 + 2 * size_of(grad, offsets, *ids),
        tolerance=1e-4,
        training=True,
    )


ROWS = [
    Row("training step", name, partial(training_step, workload), small=name == "small")
    for name, workload in WORKLOADS.items()
]
