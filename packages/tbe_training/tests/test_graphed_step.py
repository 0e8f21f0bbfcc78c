"""GraphedStep must train as the plain loop does."""

import copy

import pytest
import torch
from tbe_twin import ADAM, batch_for, build, stored
from torch import nn

from oprack.tbe_training import GraphedStep, PoolingMode
from oprack.testing import to_device

CAPACITY = {"indices": 400, "weights": 400}
OPTIMIZERS = {
    "fused SGD": lambda given, _: torch.optim.SGD(given, 0.05, momentum=0.9, fused=True),
    "Adam": lambda given, device: torch.optim.Adam(given, 0.01, capturable=device == "cuda"),
    "plain SGD": lambda given, _: torch.optim.SGD(given, 0.05),
}


class Model:
    def __init__(self, device, optimizer="fused SGD"):
        torch.manual_seed(1)
        shapes = [(300, 8), (7, 4)]
        self.tables = build(shapes, device, optimizer=ADAM, pooling_mode=PoolingMode.MEAN)
        self.head = nn.Linear(12, 1, device=device)
        self.optimizer = OPTIMIZERS[optimizer](self.head.parameters(), device)

    def loss(self, indices, offsets, weights, labels):
        return (self.head(self.tables(indices, offsets, weights))[:, 0] - labels).square().mean()

    def step(self, **batch):
        self.optimizer.zero_grad()
        loss = self.loss(**batch)
        loss.backward()
        self.optimizer.step()
        return {"loss": loss}

    def batch(self, size=64, longest=5):
        indices, offsets = to_device(batch_for(self.tables, size, longest), "cpu")
        weights, labels = torch.rand(len(indices)), torch.randn(size)
        return {"indices": indices, "offsets": offsets, "weights": weights, "labels": labels}

    def state(self):
        return [stored(self.tables), self.tables.iter, [*self.head.parameters()]]


def train_both(device, batches, optimizer="fused SGD", between=lambda model, step: None):
    ours, plain = Model(device, optimizer), Model(device, optimizer)
    graphed, results, expected = GraphedStep(ours.step, device, CAPACITY), [], []
    for step, batch in enumerate(batches(ours)):
        expected.append(plain.step(**{name: t.to(device) for name, t in batch.items()}))
        results.append(graphed(**batch))
        between(ours, step)
        between(plain, step)
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(ours.state(), plain.state(), rtol=1e-4, atol=1e-4)
    assert graphed.eager_steps + graphed.replayed_steps == ours.tables.iter == len(results)
    return graphed.replayed_steps if device == "cuda" else None


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_batch_trains_once(device, optimizer):
    def batches(model):
        for step in range(20):
            yield model.batch(*{1: (64, 12), 9: (64, 12), 13: (5,), 19: (1,)}.get(step, ()))

    assert train_both(device, batches, optimizer) in (None, 13)


def test_a_new_batch_size_is_captured_anew(device):
    sizes = [64] * 6 + [32] * 6
    assert train_both(device, lambda model: map(model.batch, sizes)) in (None, 6)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
def test_learning_rates_follow_their_schedules(device, optimizer):
    def between(model, step):
        if step == 0:
            every = 6 if optimizer == "plain SGD" else 1
            model.scheduler = torch.optim.lr_scheduler.StepLR(model.optimizer, every, 0.8)
        model.scheduler.step()
        model.tables.set_learning_rate(0.1 / (step + 1))
        assert isinstance(model.optimizer.param_groups[0]["lr"], float)

    replayed = train_both(device, lambda m: (m.batch() for _ in range(18)), optimizer, between)
    assert replayed in (None, 8 if optimizer == "plain SGD" else 14)


def test_a_checkpoint_can_be_loaded_between_replays(device):
    def between(model, step):
        parts = model.tables, model.head, model.optimizer
        if step == 4:
            model.saved = copy.deepcopy([part.state_dict() for part in parts])
        if step == 7:
            for part, state in zip(parts, model.saved, strict=True):
                part.load_state_dict(state)
            model.tables.set_optimizer_step(8)
            model.tables.set_learning_rate(0.03)

    replayed = train_both(device, lambda m: (m.batch() for _ in range(14)), "Adam", between)
    assert replayed in (None, 8)


@pytest.mark.gpu
@pytest.mark.parametrize("place", ["pinned", "cuda"])
def test_the_caller_may_reuse_its_buffers_at_once(place):
    def batches(model):
        buffers = {name: t.new_empty(400) for name, t in model.batch().items()}
        buffers = {k: t.cuda() if place == "cuda" else t.pin_memory() for k, t in buffers.items()}
        for _ in range(10):
            batch = {k: buffers[k][: len(t)].copy_(t) for k, t in model.batch().items()}
            yield batch
            for buffer in buffers.values():
                buffer.zero_()

    assert train_both("cuda", batches, between=lambda *_: torch.cuda._sleep(10**7)) == 7


def test_a_bad_id_still_warns(device):
    model = Model(device)
    graphed = GraphedStep(model.step, device, CAPACITY)
    for _ in range(5):
        graphed(**model.batch())
    bad = model.batch()
    bad["indices"][0] = 300
    with pytest.warns(UserWarning, match=r"indices\[0\] is 300"):
        graphed(**bad)
        graphed(**model.batch())
        graphed(**model.batch())
    assert model.tables.bounds_check_warning == 1


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("fault", ["scheduler", "hyperparameters", "optimizer's step"])
def test_what_a_replay_would_drop_is_refused(fault):
    model = Model("cuda")
    scheduler = torch.optim.lr_scheduler.StepLR(model.optimizer, 100)

    def step(**batch):
        if fault == "optimizer's step":
            return model.loss(**batch).backward()
        model.step(**batch)
        return scheduler.step() if fault == "scheduler" else model.tables.set_learning_rate(0.1)

    graphed = GraphedStep(step, "cuda", CAPACITY)
    with pytest.raises(RuntimeError, match=fault):
        for _ in range(4):
            graphed(**model.batch())
            if fault == "optimizer's step":
                model.optimizer.step()
                model.optimizer.zero_grad()
    assert model.optimizer.param_groups[0]["lr"] == 0.05


@pytest.mark.gpu
def test_steps_that_never_fit_bring_a_warning():
    model = Model("cuda")
    graphed = GraphedStep(model.step, "cuda", CAPACITY)
    with pytest.warns(UserWarning, match="because of offsets and labels"):
        for size in range(1, 33):
            graphed(**model.batch(size))


def test_other_arguments_are_refused():
    graphed = GraphedStep(lambda **_: None, "cpu", {"ids": 4})
    ids = torch.zeros(3, dtype=torch.int64)
    for batch, message in [
        ({"ids": ids, "more": [ids]}, "more must be a tensor .* but is a list"),
        ({"ids": ids, "x": torch.ones(1, requires_grad=True)}, "x must be a tensor that needs no"),
        ({"indices": ids}, "ids has a capacity"),
    ]:
        with pytest.raises(TypeError, match=message):
            graphed(**batch)
