"""Modules and batches for the tests, and a float64 twin of the module in plain PyTorch."""

import itertools
from types import SimpleNamespace

import torch
from torch.nn import functional

from oprack.tbe_training import (
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    PoolingMode,
    SplitTableBatchedEmbeddingBagsCodegen,
    WeightDecayMode,
)

SGD, ADAGRAD = EmbOptimType.EXACT_SGD, EmbOptimType.EXACT_ROWWISE_ADAGRAD
ADAM = EmbOptimType.ADAM
FUSED = [
    EmbOptimType[name]
    for name in (
        *("EXACT_SGD", "LAMB", "ADAM", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD", "LARS_SGD"),
        *("PARTIAL_ROWWISE_ADAM", "PARTIAL_ROWWISE_LAMB"),
    )
]
PLACES = {
    "cpu": (EmbeddingLocation.HOST, ComputeDevice.CPU),
    "cuda": (EmbeddingLocation.DEVICE, ComputeDevice.CUDA),
    "managed": (EmbeddingLocation.MANAGED, ComputeDevice.CUDA),
    "cached": (EmbeddingLocation.MANAGED_CACHING, ComputeDevice.CUDA),
}
USUAL = {"optimizer": ADAGRAD, "learning_rate": 0.1, "eps": 0.01}
DEFAULTS = {
    "beta1": 0.9,
    "beta2": 0.999,
    "momentum": 0.9,
    "eta": 0.001,
    "weight_decay": 0.0,
    "weight_decay_mode": WeightDecayMode.NONE,
    "max_norm": 0.0,
    "gradient_clipping": False,
    "max_gradient": 1.0,
}


def name_of(value):
    return getattr(value, "name", None)


def build(shapes, where="cpu", **options):
    """`where` is a key of PLACES, or one per table."""
    places = [where] * len(shapes) if isinstance(where, str) else where
    specs = [(*shape, *PLACES[place]) for shape, place in zip(shapes, places, strict=True)]
    module = SplitTableBatchedEmbeddingBagsCodegen(specs, **USUAL | options)
    module.init_embedding_weights_uniform(-1, 1)
    module.given = options
    return module


def stored(module):
    return [module.split_embedding_weights(), module.split_optimizer_states()]


def batch_for(module, size, longest=5, dtypes=(torch.int32, torch.int32)):
    """Bags of 0 to `longest` ids, on the module's device. Low ids are the popular ones.

    `size` is the batch size, or a variable batch's sizes.
    """
    rows = torch.tensor([module.embedding_specs[table][0] for table in module.feature_table_map])
    limits = rows.repeat_interleave(size if isinstance(size, int) else torch.tensor(size).sum(1))
    lengths = torch.randint(longest + 1, limits.shape) * (limits > 0)
    limits = limits.repeat_interleave(lengths)
    indices = (torch.rand(limits.shape, dtype=torch.float64) ** 3 * limits).long()
    offsets = functional.pad(lengths.cumsum(0), (1, 0))
    device = module.current_device
    return indices.to(device, dtypes[0]), offsets.to(device, dtypes[1])


def assert_close(actual, expected):
    """fp32 sums of many terms err in proportion to the largest of them, not to each result.

    A 16-bit result may also be one of its steps away.
    """
    scale = max(1.0, expected.abs().max().item()) if expected.numel() else 1.0
    rtol = torch.finfo(actual.dtype).eps if actual.itemsize == 2 else 1e-5
    torch.testing.assert_close(
        actual.detach().cpu().double(), expected.detach().double(), rtol=rtol, atol=1e-5 * scale
    )


def trust_ratio(ratio, a, b):
    """`ratio`, which is made from these two norms, or 1 where either is zero."""
    return torch.where((a == 0) | (b == 0), 1, ratio)


def optimizer_step(o, lr, t, w, g, state):
    """The new rows and state. State that is per row comes as a column."""
    kind, decay = o.optimizer.name, o.weight_decay

    def norm(x):
        return x.norm(dim=1, keepdim=True)

    if kind == "EXACT_SGD":
        return w - lr * g, []
    if kind == "EXACT_ADAGRAD":
        s = state[0] + g**2
        return w - lr * g / (s.sqrt() + o.eps), [s]
    if kind == "EXACT_ROWWISE_ADAGRAD":
        if o.weight_decay_mode == WeightDecayMode.L2:
            g = g + decay * w
        s = state[0] + (g**2).mean(1, keepdim=True)
        kept = 1 - lr * decay if o.weight_decay_mode == WeightDecayMode.DECOUPLE else 1
        w = kept * w - lr * g / (s.sqrt() + o.eps)
        return w.renorm(2, 0, o.max_norm) if o.max_norm else w, [s]
    if kind == "LARS_SGD":
        rate = lr * trust_ratio(o.eta * norm(w) / (norm(g) + decay * norm(w)), norm(w), norm(g))
        m = o.momentum * state[0] + rate * (g + decay * w)
        return w - m, [m]
    m = o.beta1 * state[0] + (1 - o.beta1) * g
    squares = (g**2).mean(1, keepdim=True) if "ROWWISE" in kind else g**2
    v = o.beta2 * state[1] + (1 - o.beta2) * squares
    u = m / (1 - o.beta1**t) / ((v / (1 - o.beta2**t)).sqrt() + o.eps) + decay * w
    trust = trust_ratio(norm(w) / norm(u), norm(w), norm(u)) if "LAMB" in kind else 1
    return w - lr * trust * u, [m, v]


class Twin:
    """Starts from a module's values, and takes the arguments of its forward."""

    def __init__(self, module, steps=0):
        self.module, self.steps = module, steps
        self.options = SimpleNamespace(**DEFAULTS | USUAL | getattr(module, "given", {}))
        self.tables = [t.cpu().double().requires_grad_() for t in module.split_embedding_weights()]
        states = getattr(module, "split_optimizer_states", list)() or [[]] * len(self.tables)
        self.states = [[s.cpu().double() for s in state] for state in states]

    def forward(self, indices, offsets, weights=None, wanted=None, sizes=None):
        indices, offsets = indices.cpu().long(), offsets.cpu().long()
        features, pooling = self.module.feature_table_map, self.module.pooling_mode
        counts = [sum(ranks) for ranks in sizes or []] or [(len(offsets) - 1) // len(features)]
        counts *= len(features) // len(counts)
        self.used = [torch.zeros(len(table), dtype=torch.bool) for table in self.tables]
        parts = []
        for feature, first in enumerate(itertools.accumulate(counts[:-1], initial=0)):
            number, size = features[feature], counts[feature]
            table, bounds = self.tables[number], offsets[first:][: size + 1]
            lengths, ids = bounds.diff(), indices[bounds[0] : bounds[-1]]
            found = (ids >= 0) & (ids < len(table))
            self.used[number][ids[found]] = True
            rows = functional.pad(table, (0, 0, 0, 1))[ids.where(found, len(table))]
            if pooling == PoolingMode.NONE:
                parts.append(rows)
                continue
            if weights is not None:
                factors = weights[bounds[0] : bounds[-1], None].cpu().double()
                rows = rows * (factors if wanted is None or wanted[feature] else factors.detach())
            bags = torch.arange(size).repeat_interleave(lengths)
            sums = table.new_zeros(size, table.shape[1]).index_add(0, bags, rows)
            mean = pooling == PoolingMode.MEAN
            parts.append(sums / lengths.clamp(min=1)[:, None] if mean else sums)
        if pooling == PoolingMode.NONE:
            return functional.pad(torch.cat(parts), (0, 0, offsets[0], len(indices) - offsets[-1]))
        if sizes is None:
            return torch.cat(parts, dim=1)
        blocks = [part.split(ranks) for part, ranks in zip(parts, sizes, strict=True)]
        return torch.cat([block.flatten() for rank in zip(*blocks, strict=True) for block in rank])

    def gradients(self, indices, offsets, grad, weights=None, wanted=None, sizes=None):
        """The output, the tables' gradients, and that of the sample weights."""
        grad = grad.cpu().double()
        if self.options.gradient_clipping:
            grad = grad.clamp(-self.options.max_gradient, self.options.max_gradient)
        factors = torch.ones(len(indices)) if weights is None else weights.detach()
        factors = factors.cpu().double().requires_grad_()
        output = self.forward(indices, offsets, factors, wanted, sizes)
        *tables, samples = torch.autograd.grad(
            output, [*self.tables, factors], grad, materialize_grads=True
        )
        return output.detach(), tables, samples

    def step(self, indices, offsets, grad, *others, lr=None):
        self.steps += 1
        lr = lr or self.module.get_learning_rate()
        output, gradients, self.sample_gradient = self.gradients(indices, offsets, grad, *others)
        for table, g, states, used in zip(
            self.tables, gradients, self.states, self.used, strict=True
        ):
            used = used & g.isfinite().all(1)
            columns = [state if state.dim() == 2 else state[:, None] for state in states]
            rows, changed = optimizer_step(
                self.options,
                lr,
                self.steps,
                table.detach()[used],
                g[used],
                [c[used] for c in columns],
            )
            for target, values in zip([table.detach(), *columns], [rows, *changed], strict=True):
                target[used] = values
        return output

    def assert_same_state(self):
        """16-bit tables then go on from their rounded values."""
        for ours, theirs in zip(self.module.split_embedding_weights(), self.tables, strict=True):
            assert_close(ours, theirs)
            if ours.itemsize == 2:
                theirs.detach().copy_(ours)
        states = itertools.chain(*self.module.split_optimizer_states())
        for ours, theirs in zip(states, itertools.chain(*self.states), strict=True):
            assert_close(ours, theirs)

    def train_both(self, indices, offsets, weights=None, wanted=None, sizes=None, call=None):
        others = (weights, wanted, sizes)
        output = (self.module if call is None else call)(indices, offsets, *others)
        grad = torch.randn_like(output)
        output.backward(grad)
        assert_close(output, self.step(indices, offsets, grad, *others))
        self.assert_same_state()
        if weights is not None and weights.requires_grad:
            assert_close(weights.grad, self.sample_gradient)
