"""Small training runs for TorchRec, with their data and their unsharded twin in plain PyTorch."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.nn import functional

STEPS, RATE, EPS = 6, 0.05, 1e-3


class Table(NamedTuple):
    rows: int
    features: list[str]
    pooling: str


# Odd row counts give uneven shards.
TABLES = {
    "users": Table(100_003, ["user"], "sum"),
    "goods": Table(57, ["item", "history"], "sum"),
    "tags": Table(13, ["tag"], "mean"),
    "places": Table(3, ["place"], "mean"),
}
TABLE_OF = {feature: name for name, table in TABLES.items() for feature in table.features}
# Not in the tables' order, so that TorchRec has to permute its input.
KEYS = sorted(TABLE_OF)


@dataclass(frozen=True)
class Case:
    sharding: str | None  # None leaves it to the default planner.
    optimizer: str = "sgd"
    batch_sizes: tuple[int, int] = (8, 8)  # By rank.
    width: int = 16
    pipelined: bool = False
    variable_batch: bool = False
    weighted: bool = False
    pooled: bool = True
    index_dtype: torch.dtype = torch.int64
    all_mean: bool = False
    compute_kernel: str | None = None
    comms: tuple[str, str] | None = None  # The CommTypes of the forward and the backward.

    def pooling_of(self, table):
        return "mean" if self.all_mean else TABLES[table].pooling


CACHED = "fused_uvm_caching"
CASES = {
    "default planner": Case(None),
    "pipeline": Case("table_wise", "rowwise_adagrad", pipelined=True),
    "pipeline, row-wise": Case("row_wise", "rowwise_adagrad", pipelined=True),
    "unequal batches": Case("table_wise", batch_sizes=(5, 9)),
    # Row-wise, TorchRec would need an uneven all_gather, which gloo lacks.
    "unequal batches, int32": Case("column_wise", batch_sizes=(9, 2), index_dtype=torch.int32),
    "shared variable-batch output": Case("table_wise", "rowwise_adagrad", variable_batch=True),
    "variable batch, int32": Case("column_wise", variable_batch=True, index_dtype=torch.int32),
    # TorchRec 1.6 cannot merge the variable batches of replicated SUM and MEAN tables.
    "variable batch, replicated": Case("data_parallel", variable_batch=True, all_mean=True),
    "tables in host memory": Case("table_wise", "adam", compute_kernel="fused_uvm"),
    "cached tables": Case("table_wise", "adam", compute_kernel=CACHED),
    "cached sequences": Case("table_wise", pooled=False, compute_kernel=CACHED),
    "prefetching": Case("table_wise", "rowwise_adagrad", pipelined=True, compute_kernel=CACHED),
    "adam": Case("table_wise", "adam"),
    "adam, row-wise": Case("row_wise", "adam"),
    "adam, column-wise": Case("column_wise", "adam", weighted=True),
    "sequences": Case("row_wise", "adam", pooled=False),
    "sequences, replicated": Case("data_parallel", pooled=False),
}
# By CommType: the most that it may change the tables' total update, in the 2-norm.
COMM_ERRORS = {"fp16": 0.002, "bf16": 0.02, "int8": 0.02, "fp8": 0.15, "mx4": 0.4}
_SHARDINGS = {
    "table-wise": Case("table_wise"),
    "row-wise": Case("row_wise"),
    "column-wise": Case("column_wise"),
    "variable batch": Case("table_wise", variable_batch=True),
    "sequences": Case("row_wise", pooled=False),
}
COMMS = {
    f"{name}, {' and '.join(comms)}": replace(case, comms=comms, width=32)
    for name, case in _SHARDINGS.items()
    for kind in COMM_ERRORS
    for comms in [(kind, "fp32"), ("fp32", kind)]
}
# FBGEMM can run these on the CPU too.
CHECKPOINTED = {
    sharding: Case(sharding, "rowwise_adagrad")
    for sharding in ("table_wise", "row_wise", "column_wise")
}
CHECKPOINTED["cached"] = Case("table_wise", "rowwise_adagrad", compute_kernel=CACHED)


class Feature(NamedTuple):
    ids: torch.Tensor
    lengths: torch.Tensor
    weights: torch.Tensor | None
    bag_of_sample: torch.Tensor


def initial_state(case, seed=0):
    random = torch.Generator().manual_seed(seed)
    shapes = {name: (table.rows, case.width) for name, table in TABLES.items()}
    shapes["head"] = (len(KEYS) * case.width,)
    return {name: 0.3 * torch.randn(shape, generator=random) for name, shape in shapes.items()}


def batch_of(case, step, rank):
    """The features by key, with empty bags and repeated ids, and a target for each sample."""
    random = torch.Generator().manual_seed(100 * step + rank)
    size, features = case.batch_sizes[rank], {}
    for number, key in enumerate(KEYS):
        bags = 1 + (number + 3 * rank) % size if case.variable_batch else size
        lengths = torch.randint(4, (bags,), generator=random)
        rows = TABLES[TABLE_OF[key]].rows
        ids = torch.randint(20, (int(lengths.sum()),), generator=random) * 7919 % rows
        weights = torch.rand(len(ids), generator=random) if case.weighted else None
        features[key] = Feature(ids, lengths, weights, torch.arange(size) % bags)
    return features, torch.randn(size, generator=random)


def loss_of(embeddings, head, targets):
    return functional.mse_loss(torch.cat(embeddings, dim=1).tanh() @ head, targets)


def _embed(case, table, feature, pooling):
    starts = feature.lengths.cumsum(0) - feature.lengths
    sums = functional.embedding_bag(
        feature.ids, table, starts, mode="sum", per_sample_weights=feature.weights
    )
    if case.pooled and pooling == "mean":
        sums = sums / feature.lengths.clamp(min=1)[:, None]
    return sums[feature.bag_of_sample]


def _step(optimizer, table, moments, rows, count):
    """Only the rows that were looked up change."""
    first, second = moments
    change = gradient = table.grad[rows]
    if optimizer == "rowwise_adagrad":
        second[rows] += gradient.square().mean(1, keepdim=True)
        change = gradient / (second[rows].sqrt() + EPS)
    elif optimizer == "adam":
        first[rows] = 0.9 * first[rows] + 0.1 * gradient
        second[rows] = 0.999 * second[rows] + 0.001 * gradient.square()
        change = first[rows] / (1 - 0.9**count) / ((second[rows] / (1 - 0.999**count)).sqrt() + EPS)
    table[rows] -= RATE * change


def train_twin(case, ranks):
    """Return each step's loss by rank, and the final state. The ranks' gradients are averaged."""
    state = {name: values.requires_grad_() for name, values in initial_state(case).items()}
    moments = {name: torch.zeros(2, *state[name].shape) for name in TABLES}
    losses = torch.zeros(STEPS, ranks)
    for step in range(STEPS):
        used = {name: [] for name in TABLES}
        for rank in range(ranks):
            features, targets = batch_of(case, step, rank)
            embeddings = []
            for key, feature in features.items():
                name = TABLE_OF[key]
                embeddings.append(_embed(case, state[name], feature, case.pooling_of(name)))
                used[name].append(feature.ids)
            loss = loss_of(embeddings, state["head"], targets)
            (loss / ranks).backward()
            losses[step, rank] = loss.detach()
        with torch.no_grad():
            for name, ids in used.items():
                _step(case.optimizer, state[name], moments[name], torch.cat(ids).unique(), step + 1)
            state["head"] -= RATE * state["head"].grad
        for values in state.values():
            values.grad = None
    return losses, {name: values.detach() for name, values in state.items()}
