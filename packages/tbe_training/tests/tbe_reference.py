"""The table ops in float64 PyTorch, from their argument groups alone, for any ids and offsets."""

from types import SimpleNamespace

import torch
from tbe_twin import ADAGRAD, optimizer_step

from oprack.tbe_training import BoundsCheckMode, PoolingMode, WeightDecayMode
from oprack.tbe_training._optimizers import OPTIMIZERS


class Lookups:
    """Pairs of a position in `indices` and a bag that it is in."""

    def __init__(self, tables, batch, backward=False):
        self.tables, self.batch = tables, batch
        self.features = tables.features.tolist()
        self.pooled = batch.pooling_mode != PoolingMode.NONE
        offsets, count = batch.offsets.long(), len(batch.indices)
        begins = offsets[:-1].clamp(0, count)
        ends = offsets[1:].clamp(max=count).maximum(begins)
        padded = 0 <= offsets[-1] < count and batch.indices[offsets[-1]] == -1
        takes_rest = len(ends) and {BoundsCheckMode.FATAL: True, BoundsCheckMode.NONE: False}.get(
            batch.bounds_mode, not padded
        )
        first, last = offsets[[0, -1]].clamp(0, count).tolist()
        end = count if takes_rest else max(first, last)
        self.strays = int((batch.indices[end:] != -1).sum())
        if takes_rest:
            ends[-1] = count
        self.repaired = int(((begins != offsets[:-1]) | (ends != offsets[1:])).sum())
        lengths = ends - begins
        if self.pooled and not backward:
            self.bags = torch.arange(len(lengths)).repeat_interleave(lengths)
            skipped = begins - (lengths.cumsum(0) - lengths)
            self.positions = torch.arange(len(self.bags)) + skipped[self.bags]
        else:
            self.positions = torch.arange(first, end)
            self.bags = owners(offsets, self.positions)
        self.ids = batch.indices.long()[self.positions]
        mean = batch.pooling_mode == PoolingMode.MEAN
        self.scales = 1 / lengths.clamp(min=1).double()[self.bags] ** mean
        self.place_bags(len(lengths))

    def place_bags(self, count):
        """Find each bag's feature, and where it starts in the flat output."""
        widths, sizes = torch.tensor([f[3] for f in self.features]), self.batch.batch_sizes
        if not sizes:
            size, numbers = count // len(widths), torch.arange(count)
            self.bag_features = numbers // max(size, 1)
            columns = (widths.cumsum(0) - widths)[self.bag_features]
            self.bag_starts = numbers % max(size, 1) * widths.sum() + columns
            unpooled = [len(self.batch.indices), int(widths[0])]
            self.shape = [size, int(widths.sum())] if self.pooled else unpooled
            return
        sizes = torch.tensor(sizes)
        slices = torch.arange(len(sizes)).repeat_interleave(sizes)
        self.bag_features, ranks = slices // (each := len(sizes) // len(widths)), slices % each
        order = ranks.argsort(stable=True)
        in_order = widths[self.bag_features][order]
        self.bag_starts = (in_order.cumsum(0) - in_order)[order.argsort()]
        self.shape = [int(in_order.sum())]

    def found(self):
        rows = torch.tensor([feature[2] for feature in self.features])
        return (self.ids >= 0) & (self.ids < rows[self.bag_features[self.bags]])

    def bad_count(self):
        bad = self.repaired + self.strays + int((~self.found() & (self.ids != -1)).sum())
        return bad * (self.batch.bounds_mode == BoundsCheckMode.WARNING)

    def of_feature(self, number):
        return self.found() & (self.bag_features[self.bags] == number)

    def used(self, first_row):
        """The ids that were looked up in the table that starts at this row."""
        numbers = [i for i, f in enumerate(self.features) if f[1] == first_row and f[2]]
        return torch.cat([self.ids[self.of_feature(i)] for i in numbers]).unique()

    def output(self, weights=None, factors=None):
        weights = self.tables.weights.detach().flatten().double() if weights is None else weights
        factors = self.factors() if factors is None else factors
        output = torch.zeros(self.shape, dtype=torch.float64).flatten()
        for number, (first, _, rows, width, _) in enumerate(self.features):
            own = self.of_feature(number)
            table, positions = (
                weights[first:][: rows * width].view(rows, width),
                self.positions[own],
            )
            starts = self.bag_starts[self.bags[own]] if self.pooled else positions * width
            terms = table[self.ids[own]] * (factors[positions] * self.scales[own])[:, None]
            places = starts[:, None] + torch.arange(width)
            output = output.index_add(0, places.flatten(), terms.flatten())
        return output.view(self.shape)

    def factors(self):
        given = self.batch.sample_weights
        return (
            torch.ones(len(self.batch.indices)).double()
            if given is None
            else given.detach().double()
        )

    def gradients(self, gradient):
        """Of the flat weights, and of the sample weights."""
        grad, options = gradient.grad_output.double(), options_of(gradient.hyperparameters)
        if options.clips:
            grad = grad.clamp(-options.max_gradient, options.max_gradient) + 0 * grad
        inputs = [
            t.requires_grad_()
            for t in (self.tables.weights.detach().flatten().double(), self.factors())
        ]
        return torch.autograd.grad(self.output(*inputs), inputs, grad, materialize_grads=True)

    def table_shapes(self):
        """Of each table with rows: its first weight, its first row, its rows and its width."""
        return sorted({tuple(feature[:4]) for feature in self.features if feature[2]})


def owners(offsets, positions):
    """The bag that a bisection of the offsets finds for each position, whatever their order."""
    bags, low = len(offsets) - 1, torch.zeros_like(positions)
    for level in reversed(range(max(bags - 1, 0).bit_length())):
        later = low + 2**level
        low = later.where((later < bags) & (offsets[later.clamp(max=bags)] <= positions), low)
    return low


def options_of(hyperparameters, number=0):
    lr, eps, l2, decay, first, second, momentum, eta, max_norm, clips, most, *_ = (
        hyperparameters.tolist()
    )
    return SimpleNamespace(
        optimizer=next(kind for kind, each in OPTIMIZERS.items() if each.number == number),
        lr=lr,
        eps=eps,
        weight_decay=l2 + decay,
        weight_decay_mode=WeightDecayMode.L2 if l2 else WeightDecayMode.DECOUPLE,
        beta1=1 - first,
        beta2=1 - second,
        momentum=momentum,
        eta=eta,
        max_norm=max_norm,
        clips=clips,
        max_gradient=most,
    )


def updated(tables, batch, gradient, state):
    """The new weights, then each tensor of the optimizer's state that was given."""
    lookups, options = (
        Lookups(tables, batch, True),
        options_of(gradient.hyperparameters, state.optimizer),
    )
    sums, kinds = lookups.gradients(gradient)[0], OPTIMIZERS[options.optimizer].states
    given = [t for t in (tables.weights, state.momentum1, state.momentum2) if t is not None]
    weights, *moments = results = [t.flatten().double() for t in given]
    step = 1 if state.step is None else int(state.step) + 1
    for first, first_row, rows, width in lookups.table_shapes():
        table, g = (t[first:][: rows * width].view(rows, width) for t in (weights, sums))
        states = [
            t[first_row:][:rows, None]
            if kind.per_row
            else t[first:][: rows * width].view(rows, width)
            for t, kind in zip(moments, kinds, strict=True)
        ]
        used = lookups.used(first_row)
        g = g.float()  # Its square overflows, as in torch's own optimizers.
        checked = g[used] ** (1 + any(kind.per_row for kind in kinds))
        if options.optimizer == ADAGRAD:  # Its g includes a multiple of the weights.
            checked = checked + 0 * table[used]
        used = used[checked.sum(1).float().isfinite()]
        new, changed = optimizer_step(
            options, options.lr, step, table[used], g[used], [s[used] for s in states]
        )
        for target, values in zip([table, *states], [new, *changed], strict=True):
            target[used] = values
    results = [new.to(old.dtype).view(old.shape) for new, old in zip(results, given, strict=True)]
    return results + ([] if state.step is None else [state.step + 1])
