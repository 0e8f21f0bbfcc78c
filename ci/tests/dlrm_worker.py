"""Trains torchrec_dlrm.py beside float64 tables in plain PyTorch, and saves how far they differ.

Once a last bit has flipped a ReLU, two right runs drift apart for good. So the float64 tables have
no dense layers of their own, and train on the gradients that the run's own tables get.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.functional import embedding_bag

sys.path.append(str(Path(__file__).parents[2] / "docs" / "examples"))
import fbgemm_gpu
from torchrec_dlrm import BATCHES, KEYS, Trainer, parse

from oprack.testing.processes import leave_process_group

STEPS = 300


class Reference:
    def __init__(self, tables):
        self.tables = [table.double().requires_grad_() for table in tables]
        self.sums = [table.new_zeros(len(table), 1) for table in self.tables]

    def step(self, features, grad):
        """Return the pooled rows, and then apply row-wise Adagrad."""
        pooled = torch.cat(
            [
                embedding_bag(ids.values().long(), table, ids.offsets()[:-1].long(), mode="sum")
                for table, ids in zip(self.tables, features.to_dict().values(), strict=True)
            ],
            dim=1,
        )
        gradients = torch.autograd.grad(pooled, self.tables, grad.double())
        for table, total, g in zip(self.tables, self.sums, gradients, strict=True):
            total += g.square().mean(1, keepdim=True)
            table.detach().sub_(0.01 * g / (total.sqrt() + 1e-8))
        return pooled.detach()


def error(actual, expected):
    return ((actual - expected).abs().max() / expected.abs().max()).item()


def main():
    dist.init_process_group("gloo")
    sizes = ["--max-rows", "200", "--batch-size", "32", "--rate", "0.003"]
    trainer = Trainer(parse([*sizes, "--device", "cpu", "--eager", "--pipeline"]))
    batches = [next(trainer.batches) for _ in range(BATCHES)]
    state, tables = trainer.model.state_dict(), []
    for key in KEYS:  # Each library draws its first weights in its own way.
        (shard,) = state[f"tables.embedding_bags.{key}_table.weight"].local_shards()
        generator = torch.Generator().manual_seed(len(tables))
        shard.tensor.uniform_(-0.05, 0.05, generator=generator)
        tables.append(shard.tensor)
    reference, seen, losses, errors = Reference(tables), [], [], []

    def watch(_, inputs):
        pooled = inputs[1]
        pooled.register_hook(lambda grad: seen.append((pooled.detach().clone(), grad.clone())))

    trainer.model.module.towers.register_forward_pre_hook(watch)
    for step in range(STEPS):
        losses.append(trainer.step().item())
        pooled, grad = seen.pop()
        errors.append(error(pooled, reference.step(batches[step % BATCHES].sparse_features, grad)))
    errors += map(error, tables, reference.tables)
    torch.save((fbgemm_gpu.__version__, torch.tensor(losses), torch.tensor(errors)), sys.argv[1])
    leave_process_group()


if __name__ == "__main__":
    main()
