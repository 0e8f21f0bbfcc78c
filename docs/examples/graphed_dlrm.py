"""Train the DLRM of torchrec_dlrm.py on one GPU, with each whole step in one CUDA graph.

    python docs/examples/graphed_dlrm.py
    python docs/examples/graphed_dlrm.py --no-graph   # The same steps in a plain loop.

The bags vary in length, around those of torchrec_dlrm.py. With --fixed-lengths they are that
example's own, and the program also runs on FBGEMM's tables, which take no padding.
"""

import argparse
import itertools
import time
from collections.abc import Iterator

import fbgemm_gpu.split_table_batched_embeddings_ops_training as tbe
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from torch import Tensor
from torchrec_dlrm import BATCHES, IDS_PER_BAG, ROWS, WIDTH, Towers, generate

from oprack.tbe_training import GraphedStep

TELLING = 5  # The feature that the labels follow from.


def batches(
    rows: list[int], size: int, device: torch.device, vary: bool
) -> Iterator[dict[str, Tensor]]:
    """In host memory. A varying bag has from none to twice its usual number of ids."""
    usual = torch.tensor(IDS_PER_BAG).repeat_interleave(size)
    starts = usual.cumsum(0) - usual
    for batch in generate(rows, size, device):
        ids, lengths = batch.sparse_features.values(), usual
        if vary:
            lengths = (torch.rand(len(usual)) * (2 * usual + 1)).long()
            lengths.view(-1, size)[TELLING] = 1
            bags = torch.arange(len(usual)).repeat_interleave(lengths)
            places = torch.arange(len(bags)) - (lengths.cumsum(0) - lengths)[bags]
            # The ids past a bag's own are those of the next bags of its feature.
            first = starts[bags - bags % size]
            ids = ids[first + (starts[bags] - first + places) % (usual[bags] * size)]
        tensors = {
            "indices": ids,
            "offsets": torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int(),
            "dense": batch.dense_features,
            "labels": batch.labels,
        }
        yield {k: v.pin_memory() if device.type == "cuda" else v for k, v in tensors.items()}


class Trainer:
    def __init__(self, options: argparse.Namespace) -> None:
        self.device = device = torch.device(options.device)
        rows, on_gpu = [min(count, options.max_rows) for count in ROWS], device.type == "cuda"
        torch.manual_seed(0)
        data = list(batches(rows, options.batch_size, device, not options.fixed_lengths))
        self.batches = itertools.cycle(data)

        place = tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU
        if on_gpu:
            place = tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA
        self.tables = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(count, WIDTH, *place) for count in rows],
            optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=0.01,
            output_dtype=SparseType.BF16 if on_gpu else SparseType.FP32,  # As the towers take it.
            embedding_table_index_type=torch.int32,
            embedding_table_offset_type=torch.int32,
        )
        for table in self.tables.split_embedding_weights():
            table.uniform_(-(len(table) ** -0.5), len(table) ** -0.5)
        self.towers = Towers().to(device)
        if not options.eager:
            self.towers.compile(dynamic=False)
        self.optimizer = torch.optim.SGD(self.towers.parameters(), options.rate, fused=True)

        # A little over the mean: the rare batch with more ids is trained without the graph.
        room = 1 if options.fixed_lengths else 1.02
        capacity = int(room * sum(len(batch["indices"]) for batch in data) / BATCHES)
        self.graphed = GraphedStep(self.train, device, capacity={"indices": capacity})
        self.plain_loop = options.no_graph

    def train(self, indices: Tensor, offsets: Tensor, dense: Tensor, labels: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.towers(dense, self.tables(indices, offsets), labels)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def step(self) -> Tensor:
        batch = next(self.batches)
        if self.plain_loop:
            return self.train(**{k: v.to(self.device, non_blocking=True) for k, v in batch.items()})
        return self.graphed(**batch)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    parser.add_argument("--batch-size", type=int, default=8192)
    parser.add_argument("--max-rows", type=int, default=max(ROWS), help="cut the larger tables")
    parser.add_argument("--steps", type=int, default=1000, help="reported in five parts")
    parser.add_argument("--rate", type=float, default=0.1, help="the dense layers' learning rate")
    parser.add_argument("--eager", action="store_true", help="do not compile the dense layers")
    parser.add_argument("--no-graph", action="store_true", help="run the step in a plain loop")
    parser.add_argument("--fixed-lengths", action="store_true", help="do not vary the bags")
    options = parser.parse_args(arguments)
    if min(options.batch_size, options.max_rows, options.steps // 5) < 1:
        parser.error("--batch-size and --max-rows must be positive, and --steps at least 5")
    return options


def main() -> None:
    options = parse()
    trainer, steps = Trainer(options), options.steps // 5
    for part in range(1, 6):  # The first includes compiling.
        start = time.perf_counter()
        loss = torch.stack([trainer.step() for _ in range(steps)]).mean().item()
        rate = steps * options.batch_size / (time.perf_counter() - start)
        print(f"step {part * steps}: mean loss {loss:.6g}, {rate:,.0f} samples/s", flush=True)
    print(f"{trainer.graphed.replayed_steps} steps were replayed")


if __name__ == "__main__":
    main()
