"""Train a DLRM with TorchRec on generated data, its 26 Criteo-like tables sharded table-wise.

    torchrun --standalone --nproc-per-node=1 docs/examples/torchrec_dlrm.py
    torchrun --standalone --nproc-per-node=2 docs/examples/torchrec_dlrm.py --device cpu \\
        --max-rows 1000 --batch-size 64 --steps 40 --rate 0.003 --eager

Nothing here names oprack: with oprack-fbgemm-compat, OPRACK_REPLACE_FBGEMM chooses the kernels.
The full tables take 12.4 GB.
"""

import argparse
import itertools
import os
import time
from collections.abc import Iterator
from functools import partial

import fbgemm_gpu
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DenseArch, InteractionArch, OverArch
from torchrec.modules.regroup import KTRegroupAsDict
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.optimizers import in_backward_optimizer_filter

M = 1_000_000
ROWS = [4 * M, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 4 * M, 3067956, 405282, 10, 2209]
ROWS += [11938, 155, 4, 976, 14, 4 * M, 4 * M, 4 * M, 590152, 12973, 108, 36]
IDS_PER_BAG = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
KEYS = [f"feature{i}" for i in range(len(ROWS))]
WIDTH, DENSE, ZIPF, BATCHES = 128, 13, 1.05, 8


def generate(rows: list[int], size: int, device: torch.device) -> Iterator[Batch]:
    """Batches in host memory. Ids follow a Zipf law, with the popular ones scattered.

    A label follows from one dense feature and from the id in the table of three rows.
    """
    columns = []
    for count, per_bag in zip(rows, IDS_PER_BAG, strict=True):
        cumulative = (torch.arange(1, count + 1, device=device).double() ** -ZIPF).cumsum(0)
        points = torch.rand(BATCHES, size * per_bag, dtype=torch.float64, device=device)
        ranks = torch.searchsorted(cumulative, points * cumulative[-1]).clamp(max=count - 1)
        columns.append(torch.randperm(count, dtype=torch.int32, device=device)[ranks].cpu())
    lengths = torch.tensor(IDS_PER_BAG, dtype=torch.int32).repeat_interleave(size)
    totals = [size * per_bag for per_bag in IDS_PER_BAG]
    for ids, telling in zip(torch.cat(columns, dim=1), columns[5], strict=True):
        dense = torch.randn(size, DENSE)
        sparse = KeyedJaggedTensor(KEYS, ids, lengths=lengths, length_per_key=totals)
        batch = Batch(dense, sparse, (dense[:, 0] + telling - 1 > 0).float())
        yield batch.pin_memory() if device.type == "cuda" else batch


class Towers(nn.Module):
    """All that is dense, with the layer sizes of MLPerf's DLRM. On a GPU it runs in bf16."""

    def __init__(self) -> None:
        super().__init__()
        self.bottom = DenseArch(DENSE, [512, 256, WIDTH])
        self.interaction = InteractionArch(len(KEYS))
        pairs = len(KEYS) * (len(KEYS) + 1) // 2
        self.top = OverArch(WIDTH + pairs, [1024, 1024, 512, 256, 1])

    def forward(self, dense: Tensor, pooled: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(dense.device.type, torch.bfloat16, enabled=dense.is_cuda):
            bottom = self.bottom(dense)
            embeddings = pooled.view(-1, len(KEYS), WIDTH).to(bottom.dtype)
            logits = self.top(self.interaction(bottom, embeddings)).squeeze(1)
        return nn.functional.binary_cross_entropy_with_logits(logits.float(), labels)


class Dlrm(nn.Module):
    def __init__(self, rows: list[int], device: torch.device) -> None:
        super().__init__()
        configs = [
            EmbeddingBagConfig(count, WIDTH, f"{key}_table", feature_names=[key])
            for count, key in zip(rows, KEYS, strict=True)
        ]
        self.tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
        self.in_order = KTRegroupAsDict([KEYS], ["all"])  # Sharded tables answer rank by rank.
        self.towers = Towers().to(device)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        pooled = self.in_order([self.tables(batch.sparse_features)])["all"]
        loss = self.towers(batch.dense_features, pooled, batch.labels)
        return loss, loss.detach()


class Trainer:
    def __init__(self, options: argparse.Namespace) -> None:
        self.device = device = torch.device(options.device)
        if device.type == "cuda":
            self.device = device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        ranks, rows = dist.get_world_size(), [min(count, options.max_rows) for count in ROWS]
        torch.manual_seed(dist.get_rank())
        self.batches = itertools.cycle(list(generate(rows, options.batch_size, device)))

        model = Dlrm(rows, device)
        if not options.eager:
            model.towers.compile(mode="reduce-overhead")
        apply_optimizer_in_backward(RowWiseAdagrad, model.tables.parameters(), {"lr": 0.01})
        narrow = {f"embedding_table_{what}_type": torch.int32 for what in ("index", "offset")}
        sharder = EmbeddingBagCollectionSharder(fused_params=narrow)
        places = {f"{key}_table": sharding_plan.table_wise(i % ranks) for i, key in enumerate(KEYS)}
        plan = sharding_plan.construct_module_sharding_plan(
            model.tables, places, sharder, device_type=device.type
        )
        self.model = DistributedModelParallel(
            model,
            device=device,
            plan=ShardingPlan({"tables": plan}),
            sharders=[sharder],
            init_data_parallel=ranks > 1,  # One rank has no gradients to average.
        )
        dense = dict(in_backward_optimizer_filter(self.model.named_parameters()))
        sgd = KeyedOptimizerWrapper(dense, partial(torch.optim.SGD, lr=options.rate, fused=True))
        self.optimizer = CombinedOptimizer([self.model.fused_optimizer, sgd])
        self.pipeline = None
        if options.pipeline:
            self.pipeline = TrainPipelineSparseDist(self.model, self.optimizer, device)

    def step(self) -> Tensor:
        if self.pipeline:
            return self.pipeline.progress(self.batches)
        self.optimizer.zero_grad()
        loss, value = self.model(next(self.batches).to(self.device, non_blocking=True))
        loss.backward()
        self.optimizer.step()
        return value


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    parser.add_argument("--batch-size", type=int, default=8192, help="samples per rank and step")
    parser.add_argument("--max-rows", type=int, default=max(ROWS), help="cut the larger tables")
    parser.add_argument("--steps", type=int, default=1000, help="reported in five parts")
    parser.add_argument("--rate", type=float, default=0.1, help="the dense layers' learning rate")
    parser.add_argument("--eager", action="store_true", help="do not compile the dense layers")
    parser.add_argument("--pipeline", action="store_true", help="use TrainPipelineSparseDist")
    options = parser.parse_args(arguments)
    if min(options.batch_size, options.max_rows, options.steps // 5) < 1:
        parser.error("--batch-size and --max-rows must be positive, and --steps at least 5")
    if "RANK" not in os.environ:
        parser.error("start this with torchrun")
    return options


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    options = parse()
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    trainer = Trainer(options)
    report(f"fbgemm_gpu {fbgemm_gpu.__version__}, {dist.get_world_size()} x {options.device}")
    steps = options.steps // 5
    for part in range(1, 6):  # The first includes compiling.
        start = time.perf_counter()
        for _ in range(steps):
            loss = trainer.step()
        value = loss.item()
        rate = steps * options.batch_size * dist.get_world_size() / (time.perf_counter() - start)
        report(f"step {part * steps}: loss {value:.4f}, {rate:,.0f} samples/s")
    if options.device == "cuda":
        report(f"peak GPU memory: {torch.cuda.max_memory_allocated() / 1e9:.2f} GB")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
