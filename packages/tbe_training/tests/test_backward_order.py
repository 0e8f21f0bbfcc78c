"""Whether a backward updates the tables, and that its gradients come from the rows as they were."""

import copy

import pytest
import torch
from tbe_twin import ADAM, SGD, Twin, assert_close, batch_for, build, stored
from torch.utils.checkpoint import checkpoint

from oprack.tbe_training import SparseType
from oprack.testing import assert_same_bits

SHAPES = [(6, 8), (4, 8)]
MODES = pytest.mark.parametrize("mode", ["eager", "compiled"])


def prepared(function, mode):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True) if mode == "compiled" else function


def weighted_batch(module, size=9):
    indices, offsets = batch_for(module, size)
    return indices, offsets, torch.randn(len(indices), device=indices.device, requires_grad=True)


@pytest.mark.parametrize("mode", ["eager", "compiled", "two-graphs", "mixed"])
def test_every_lookup_of_a_backward_sees_the_old_rows(device, mode):
    module = build(SHAPES, device, optimizer=SGD)
    twin, batches = Twin(module), [weighted_batch(module) for _ in range(2)]
    first = prepared(module, "compiled" if mode in ("two-graphs", "mixed") else "eager")
    second = first if mode == "two-graphs" else module
    prepared(lambda a, b: (first(*a) + second(*b)).sum(), mode)(*batches).backward()
    grad = torch.ones(9, 16)
    for indices, offsets, weights in batches:
        assert_close(weights.grad, twin.gradients(indices, offsets, grad, weights)[2])
    for indices, offsets, weights in batches:
        twin.step(indices, offsets, grad, weights)
    twin.assert_same_state()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("last_is_plain", [False, True])
def test_checkpoints_recompute_from_the_old_rows(device, reentrant, last_is_plain):
    results = []
    for checkpoints in (False, True):
        torch.manual_seed(0)
        module = build(SHAPES, device, optimizer=ADAM, weights_precision=SparseType.BF16)
        batches = [batch_for(module, 9) for _ in range(3)]
        x = y = torch.randn(9, 16, device=device, requires_grad=True)
        for i, batch in enumerate(batches):

            def layer(y, module=module, batch=batch):
                return (module(*batch) * y).tanh()

            plain = not checkpoints or (last_is_plain and i == 2)
            y = layer(y) if plain else checkpoint(layer, y, use_reentrant=reentrant)
        y.sum().backward()
        assert module.iter.item() == 3
        results.append([x.grad, stored(module)])
    assert_same_bits(*results)


@MODES
def test_asking_for_other_gradients_does_not_train(device, mode):
    module = build(SHAPES, device, optimizer=ADAM)
    twin, batch = Twin(module), weighted_batch(module)
    x = torch.ones(16, device=device, requires_grad=True)
    loss = prepared(lambda x, *batch: (module(*batch) * x).sum(), mode)
    (gradient,) = torch.autograd.grad(loss(x, *batch), batch[2])
    assert_close(gradient, twin.gradients(*batch[:2], torch.ones(9, 16), batch[2])[2])
    torch.autograd.grad(loss(x, *batch), x)
    loss(x, *batch).backward(inputs=[x, batch[2]])
    twin.assert_same_state()
    assert module.iter.item() == 0


@MODES
def test_asking_for_the_placeholders_gradient_trains(device, mode):
    module = build(SHAPES, device)
    twin, batch, call = Twin(module), batch_for(module, 9), prepared(module, mode)
    (placeholder,) = module.parameters()
    assert torch.autograd.grad(call(*batch).sum(), placeholder)[0].shape == (0,)
    call(*batch).sum().backward(inputs=[placeholder])
    call(*batch).sum().backward()
    for _ in range(3):
        twin.step(*batch, torch.ones(9, 16))
    twin.assert_same_state()
    assert placeholder.grad is None


def test_a_gradient_penalty_trains_once(device):
    module = build(SHAPES, device, optimizer=ADAM)
    x = torch.ones(16, device=device, requires_grad=True)
    loss = (module(*batch_for(module, 9)) * x).square().sum()
    penalty, _ = torch.autograd.grad(loss, [x, *module.parameters()], create_graph=True)
    assert module.iter.item() == 0
    (loss + penalty.square().sum()).backward()
    assert module.iter.item() == 1


def test_a_failed_backward_leaves_no_update_waiting(device):
    module = build(SHAPES, device, optimizer=SGD)
    twin, batch = Twin(module), batch_for(module, 9)
    first = module(*batch)
    first.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (first + module(*batch)).sum().backward()
    twin.assert_same_state()
    twin.train_both(*batch)


def test_a_lookup_that_is_never_used_delays_nothing_past_the_backward(device):
    module = build(SHAPES, device)
    twin, unused = Twin(module), module(*batch_for(module, 9))
    twin.train_both(*batch_for(module, 9))
    assert unused.requires_grad


def test_a_compiled_copy_trains_itself(device):
    module = build(SHAPES, device)
    twin, other = Twin(module), copy.deepcopy(module)
    other.given = module.given
    Twin(other).train_both(*batch_for(other, 9), call=prepared(other, "compiled"))
    twin.assert_same_state()


@pytest.mark.gpu
def test_lookups_on_two_streams():
    module = build(SHAPES, "cuda", optimizer=SGD)
    twin, batch, side = Twin(module), batch_for(module, 9), torch.cuda.Stream()
    first = module(*batch)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        second = module(*batch).clone()
        second.register_hook(lambda grad: (torch.cuda._sleep(50_000_000), 2 * grad)[1])
    torch.cuda.current_stream().wait_stream(side)
    (first + second).sum().backward()
    twin.step(*batch, torch.full((9, 16), 3.0))
    twin.assert_same_state()


@pytest.mark.gpu
def test_a_step_that_inductor_captures():
    torch.compiler.reset()
    module = build(SHAPES, "cuda", optimizer=ADAM)
    twin, batch = Twin(module), batch_for(module, 9)
    loss = torch.compile(lambda x: (module(*batch) * x).sum(), mode="reduce-overhead")
    for _ in range(5):
        x = torch.randn(9, 16, device="cuda", requires_grad=True)
        loss(x).backward()
        assert_close(x.grad, twin.step(*batch, x.detach()))
        twin.assert_same_state()
