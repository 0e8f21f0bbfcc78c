"""Train a small recommender on oprack, beside a twin in plain PyTorch, and compare them.

The model predicts "rated 4 or 5" from the user, the item, and the user's jagged history: the items
that they liked and disliked before, in the training set. A random fifth of the ratings is held out.
Last, the trained tables are quantized, saved, reloaded and scored.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from movielens import Rating, RatingsError, read_ratings
from torch import Tensor, nn

from oprack.jagged_cumsum import asynchronous_complete_cumsum
from oprack.permute_embeddings import kt_regroup_arguments, permute_multi_embedding
from oprack.tbe_inference import IntNBitTableBatchedEmbeddingBagsCodegen, SparseType
from oprack.tbe_inference import PoolingMode as ServedPooling
from oprack.tbe_training import (
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    PoolingMode,
    SplitTableBatchedEmbeddingBagsCodegen,
)

FEATURES = ["user", "item", "liked", "disliked"]
TABLE_OF_FEATURE = [0, 1, 2, 2]  # The two histories share a table.
TOWERS = [["user", "liked", "disliked"], ["item"]]
WIDTH, HISTORY, BATCH = 32, 20, 512
TABLE_RATE, TABLE_EPS, DENSE_RATE = 0.02, 1e-6, 2e-3
FEWEST_RATINGS = 50


class Batch(NamedTuple):
    ids: Tensor  # Feature by feature, then sample by sample.
    lengths: Tensor
    labels: Tensor


def generated_ratings(users: int = 400, items: int = 300, count: int = 30_000) -> list[Rating]:
    """Ratings from hidden tastes and biases, with noise."""
    user, item = torch.randint(users, (count,)), (torch.rand(count) ** 2 * items).long()
    tastes = (torch.randn(users, 4)[user] * torch.randn(items, 4)[item]).mean(1)
    biases = 0.5 * torch.randn(users)[user] + 0.6 * torch.randn(items)[item]
    stars = (3.5 + tastes + biases + 0.6 * torch.randn(count)).round().clamp(1, 5)
    return list(map(Rating, user.tolist(), item.tolist(), stars.tolist(), range(count)))


def make_batches(ratings: list[Rating], device: str) -> tuple[list[int], list[Batch], list[Batch]]:
    """Return the tables' row counts, the training batches and the held-out ones."""
    users: dict[int, int] = {}
    items: dict[int, int] = {}
    history: dict[tuple[int, bool], deque[int]] = defaultdict(lambda: deque(maxlen=HISTORY))
    held_out = (torch.randperm(len(ratings)) < len(ratings) // 5).tolist()
    parts: tuple[list[tuple[list[list[int]], bool]], ...] = ([], [])
    for rating, held in zip(sorted(ratings, key=lambda r: r.time), held_out, strict=True):
        user = users.setdefault(rating.user, len(users))
        item = items.setdefault(rating.item, len(items))
        liked = rating.stars >= 4
        bags = [[user], [item], list(history[user, True]), list(history[user, False])]
        parts[held].append((bags, liked))
        if not held:
            history[user, liked].append(item)

    def batches(samples: list[tuple[list[list[int]], bool]]) -> list[Batch]:
        result = []
        for chosen in torch.randperm(len(samples)).split(BATCH):
            picked = [samples[i] for i in chosen.tolist()]
            bags = [bags[feature] for feature in range(len(FEATURES)) for bags, _ in picked]
            columns = (
                torch.tensor([i for bag in bags for i in bag], dtype=torch.int32),
                torch.tensor([len(bag) for bag in bags], dtype=torch.int32),
                torch.tensor([float(liked) for _, liked in picked]),
            )
            result.append(Batch(*(column.to(device) for column in columns)))
        return result

    return [len(users), len(items), len(items)], batches(parts[0]), batches(parts[1])


class OprackTowers(nn.Module):
    """Lengths to offsets, one lookup for all features, then one copy into the two towers."""

    def __init__(self, initial: list[Tensor]) -> None:
        super().__init__()
        place = (EmbeddingLocation.HOST, ComputeDevice.CPU)
        if initial[0].is_cuda:
            place = (EmbeddingLocation.DEVICE, ComputeDevice.CUDA)
        self.tables = SplitTableBatchedEmbeddingBagsCodegen(
            [(len(table), WIDTH, *place) for table in initial],
            TABLE_OF_FEATURE,
            optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=TABLE_RATE,
            eps=TABLE_EPS,
            pooling_mode=PoolingMode.MEAN,
        )
        for table, values in zip(self.tables.split_embedding_weights(), initial, strict=True):
            table.copy_(values)
        self.plan = kt_regroup_arguments(initial[0], [FEATURES], [[WIDTH] * len(FEATURES)], TOWERS)
        self.look_up: Callable[[Tensor, Tensor], Tensor] = self.tables.__call__

    def forward(self, batch: Batch) -> list[Tensor]:
        pooled = self.look_up(batch.ids, asynchronous_complete_cumsum(batch.lengths))
        return permute_multi_embedding([pooled], *self.plan)


class TorchTowers(nn.Module):
    """The same model: one EmbeddingBag for all tables, with rowwise Adagrad in a gradient hook."""

    def __init__(self, initial: list[Tensor]) -> None:
        super().__init__()
        self.bags = nn.EmbeddingBag.from_pretrained(
            torch.cat(initial), freeze=False, mode="mean", include_last_offset=True
        )
        self.bags.weight.register_post_accumulate_grad_hook(self.update)
        self.sums = initial[0].new_zeros(self.bags.num_embeddings, 1)
        starts = [sum(map(len, initial[:table])) for table in TABLE_OF_FEATURE]
        self.starts = torch.tensor(starts, device=initial[0].device)

    def update(self, weight: Tensor) -> None:
        assert weight.grad is not None
        self.sums += weight.grad.square().mean(1, keepdim=True)
        weight.data.addcdiv_(weight.grad, self.sums.sqrt() + TABLE_EPS, value=-TABLE_RATE)
        weight.grad = None

    def forward(self, batch: Batch) -> list[Tensor]:
        counts = batch.lengths.view(len(FEATURES), -1).sum(1)
        ids = batch.ids + self.starts.repeat_interleave(counts, output_size=len(batch.ids))
        offsets = nn.functional.pad(batch.lengths.cumsum(0), (1, 0))
        pooled = dict(zip(FEATURES, self.bags(ids, offsets).chunk(len(FEATURES)), strict=True))
        return [torch.cat([pooled[name] for name in tower], dim=1) for tower in TOWERS]


class Head(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.user = nn.Linear(WIDTH * len(TOWERS[0]), WIDTH)
        self.mlp = nn.Sequential(nn.Linear(3 * WIDTH, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, user: Tensor, item: Tensor) -> Tensor:
        user = self.user(user)
        return self.mlp(torch.cat([user, item, user * item], dim=1)).squeeze(1)


def auc(scores: Tensor, labels: Tensor) -> float:
    """The chance that a liked item outscores a disliked one, ties counting half."""
    liked, disliked = scores[labels == 1], scores[labels == 0].sort().values
    wins = torch.searchsorted(disliked, liked) + torch.searchsorted(disliked, liked, right=True)
    return wins.sum().item() / (2 * len(liked) * len(disliked))


class Trainer:
    """Towers and a head, which starts from the same values in every trainer."""

    def __init__(self, towers: nn.Module, device: str) -> None:
        torch.manual_seed(1)
        self.towers, self.head, self.device = towers, Head().to(device), device
        self.optimizer = torch.optim.Adam(self.head.parameters(), lr=DENSE_RATE, fused=True)
        self.step_seconds: list[float] = []

    def step(self, batch: Batch) -> None:
        start = time.perf_counter()
        self.optimizer.zero_grad()
        logits = self.head(*self.towers(batch))
        loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels)
        torch.autograd.backward(loss)  # This also updates the tables.
        self.optimizer.step()
        torch.get_device_module(self.device).synchronize()
        self.step_seconds.append(time.perf_counter() - start)

    @torch.no_grad()
    def evaluate(self, batches: list[Batch]) -> float:
        scores = torch.cat([self.head(*self.towers(batch)) for batch in batches])
        return auc(scores, torch.cat([batch.labels for batch in batches]))


def score_quantized(towers: OprackTowers, trainer: Trainer, test: list[Batch]) -> None:
    """Serve the same model from tables of each type, which have been through a file."""
    for row_type in (
        SparseType.FP32,
        SparseType.FP16,
        SparseType.INT8,
        SparseType.INT4,
        SparseType.INT2,
    ):
        quantized = IntNBitTableBatchedEmbeddingBagsCodegen.from_trained(towers.tables, row_type)
        reloaded = IntNBitTableBatchedEmbeddingBagsCodegen(
            quantized.embedding_specs,
            TABLE_OF_FEATURE,
            pooling_mode=ServedPooling.MEAN,
            output_dtype=SparseType.FP32,
        )
        with tempfile.TemporaryDirectory() as folder:
            torch.save(quantized.state_dict(), file := Path(folder, "tables.pt"))
            reloaded.load_state_dict(torch.load(file))
            size = file.stat().st_size
        towers.look_up = reloaded.__call__
        score = trainer.evaluate(test)
        print(f"{row_type.name} tables: {size / 1000:6.0f} kB, held-out AUC {score:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", nargs="?", type=Path, help="a MovieLens ratings file")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is one")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda, but torch sees no GPU")
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")

    torch.manual_seed(0)
    try:
        ratings = read_ratings(options.ratings) if options.ratings else generated_ratings()
    except RatingsError as error:
        sys.exit(f"error: {error}")
    if len(ratings) < FEWEST_RATINGS:
        sys.exit(f"error: {len(ratings)} ratings are too few; training needs {FEWEST_RATINGS}")
    rows, training, test = make_batches(ratings, device)
    if len(torch.cat([batch.labels for batch in test]).unique()) < 2:
        sys.exit("error: an AUC needs held-out ratings both below 4 and from 4 up")

    card = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(f"{len(ratings)} ratings by {rows[0]} users of {rows[1]} items, on {card}")
    initial = [(torch.randn(count, WIDTH) * 0.02).to(device) for count in rows]
    towers = OprackTowers(initial)
    trainers = {
        "oprack": Trainer(towers, device),
        "PyTorch": Trainer(TorchTowers(initial), device),
    }
    for batch in training * options.epochs:
        for trainer in trainers.values():  # In turns, so that both meet the same conditions.
            trainer.step(batch)
    aucs = [trainer.evaluate(test) for trainer in trainers.values()]
    for (name, trainer), score in zip(trainers.items(), aucs, strict=True):
        step = statistics.median(trainer.step_seconds) * 1e3
        print(f"{name:8} held-out AUC {score:.4f}, {step:.2f} ms a step")
    if not abs(aucs[0] - aucs[1]) <= 0.002:
        sys.exit("error: the two AUCs differ by more than 0.002")
    score_quantized(towers, trainers["oprack"], test)


if __name__ == "__main__":
    main()
