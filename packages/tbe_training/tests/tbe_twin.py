"""Modules and batches for the tests, and a float64 twin of the module in plain PyTorch."""

import torch
from torch.nn import functional

from oprack.tbe_training import (
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    PoolingMode,
    SplitTableBatchedEmbeddingBagsCodegen,
)

SGD, ADAGRAD = EmbOptimType.EXACT_SGD, EmbOptimType.EXACT_ROWWISE_ADAGRAD
PLACES = {
    "cpu": (EmbeddingLocation.HOST, ComputeDevice.CPU),
    "cuda": (EmbeddingLocation.DEVICE, ComputeDevice.CUDA),
}


def build(shapes, where="cpu", **options):
    options = {"optimizer": ADAGRAD, "learning_rate": 0.1, "eps": 0.01, **options}
    specs = [(*shape, *PLACES[where]) for shape in shapes]
    module = SplitTableBatchedEmbeddingBagsCodegen(specs, **options)
    module.init_embedding_weights_uniform(-1, 1)
    return module


def batch_for(module, size, longest=5, dtypes=(torch.int32, torch.int32)):
    """Bags of 0 to `longest` ids, on the module's device. Low ids are the popular ones."""
    rows = torch.tensor([module.embedding_specs[table][0] for table in module.feature_table_map])
    limits = rows.repeat_interleave(size)
    lengths = torch.randint(longest + 1, limits.shape) * (limits > 0)
    limits = limits.repeat_interleave(lengths)
    indices = (torch.rand(limits.shape, dtype=torch.float64) ** 3 * limits).long()
    offsets = functional.pad(lengths.cumsum(0), (1, 0))
    device = module.current_device
    return indices.to(device, dtypes[0]), offsets.to(device, dtypes[1])


def assert_close(actual, expected):
    """fp32 sums of many terms err in proportion to the largest of them, not to each result."""
    scale = max(1.0, expected.abs().max().item()) if expected.numel() else 1.0
    torch.testing.assert_close(
        actual.cpu(), expected.to(actual.dtype), rtol=1e-5, atol=1e-5 * scale
    )


class Twin:
    def __init__(self, module, eps=0.01):
        self.module, self.eps = module, eps
        self.tables = [t.cpu().double().requires_grad_() for t in module.split_embedding_weights()]
        self.sums = [state["sum"].cpu().double() for state in module.get_optimizer_state()]

    def forward(self, indices, offsets):
        indices, offsets = indices.cpu().long(), offsets.cpu().long()
        size = (len(offsets) - 1) // len(self.module.feature_table_map)
        pooled = []
        for feature, number in enumerate(self.module.feature_table_map):
            table, bounds = self.tables[number], offsets[feature * size :][: size + 1]
            lengths = bounds.diff()
            rows = table[indices[bounds[0] : bounds[-1]]]
            bags = torch.arange(size).repeat_interleave(lengths)
            sums = table.new_zeros(size, table.shape[1]).index_add(0, bags, rows)
            mean = self.module.pooling_mode == PoolingMode.MEAN
            pooled.append(sums / lengths.clamp(min=1)[:, None] if mean else sums)
        return torch.cat(pooled, dim=1)

    def step(self, indices, offsets, grad, lr=None):
        lr = lr or self.module.get_learning_rate()
        output = self.forward(indices, offsets)
        gradients = torch.autograd.grad(output, self.tables, grad.cpu().double())
        with torch.no_grad():
            for number, (table, g) in enumerate(zip(self.tables, gradients, strict=True)):
                if self.sums:
                    self.sums[number] += g.square().mean(1)
                    g = g / (self.sums[number].sqrt() + self.eps)[:, None]
                table -= lr * g
        return output.detach()

    def assert_same_state(self):
        for ours, theirs in zip(self.module.split_embedding_weights(), self.tables, strict=True):
            assert_close(ours, theirs.detach())
        for (ours,), theirs in zip(self.module.split_optimizer_states(), self.sums, strict=True):
            assert_close(ours, theirs)

    def train_both(self, indices, offsets, call=None):
        output = (self.module if call is None else call)(indices, offsets)
        grad = torch.randn_like(output)
        output.backward(grad)
        assert_close(output.detach(), self.step(indices, offsets, grad))
        self.assert_same_state()
