"""Optimizer state that is another optimizer's, or that lacks its count of updates."""

import copy
import itertools

import pytest
import torch
from tbe_twin import ADAM, Twin, batch_for, build, name_of, stored

from oprack.tbe_training import EmbOptimType
from oprack.testing import assert_same_bits

SHAPES = [(9, 4), (5, 8)]
ADAGRAD, LARS = EmbOptimType.EXACT_ADAGRAD, EmbOptimType.LARS_SGD


def trained(device, optimizer, steps=3):
    module = build(SHAPES, device, optimizer=optimizer)
    for _ in range(steps):
        output = module(*batch_for(module, 20))
        output.backward(torch.randn_like(output))
    return module


def copy_through_views(target, source):
    """As TorchRec loads."""
    target_tables, target_states = stored(target)
    tables, states = stored(source)
    ours, theirs = itertools.chain(target_tables, *target_states), itertools.chain(tables, *states)
    for view, values in zip(ours, theirs, strict=True):
        view.copy_(values)


PAIRS = list(itertools.permutations([ADAGRAD, LARS, ADAM, EmbOptimType.LAMB], 2))


@pytest.mark.parametrize(("saved", "ours"), PAIRS, ids=name_of)
def test_another_optimizers_state_is_refused_and_its_weights_load(device, saved, ours):
    source, module = trained(device, saved), build(SHAPES, device, optimizer=ours)
    checkpoint, before = source.state_dict(), copy.deepcopy(stored(module))
    with pytest.raises(
        RuntimeError, match=f"state of {saved.name}, but these tables use {ours.name}"
    ):
        module.load_state_dict(checkpoint, strict=False)
    assert_same_bits(stored(module), before)
    weights = {key: value for key, value in checkpoint.items() if "momentum" not in key}
    module.load_state_dict(weights, strict=False)
    assert_same_bits(stored(module), [stored(source)[0], before[1]])


@pytest.mark.parametrize(
    ("saved", "ours", "message"),
    [(LARS, ADAGRAD, "LARS_SGD"), (ADAM, ADAGRAD, "2 tensors"), (ADAGRAD, ADAM, "1 tensors")],
)
def test_without_metadata_the_values_tell(device, saved, ours, message):
    checkpoint = dict(trained(device, saved).state_dict())
    with pytest.raises(RuntimeError, match=message):
        build(SHAPES, device, optimizer=ours).load_state_dict(checkpoint, strict=False)


def test_negative_sums_written_through_views_are_refused(device):
    module = build(SHAPES, device, optimizer=ADAGRAD)
    copy_through_views(module, trained(device, LARS))
    with pytest.raises(RuntimeError, match="cannot be negative"):
        module(*batch_for(module, 9)).sum().backward()


@pytest.mark.parametrize("then", ["nothing", "copy", "move", "compile"])
def test_moments_without_their_count_raise_until_it_is_given(device, then):
    torch.compiler.reset()
    module = build(SHAPES, "cpu" if then == "move" else device, optimizer=ADAM)
    copy_through_views(module, trained(device, ADAM))
    module = copy.deepcopy(module) if then == "copy" else module.to(device)
    call = torch.compile(module, fullgraph=True) if then == "compile" else module
    twin, batch = Twin(module, steps=3), batch_for(module, 9)
    with torch.no_grad():
        call(*batch)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="set_optimizer_step"):
            call(*batch).sum().backward()
    twin.assert_same_state()
    module.set_optimizer_step(3)
    twin.train_both(*batch, call=call)


def test_fresh_moments_need_no_count(device):
    module = build(SHAPES, device, optimizer=ADAM)
    copy_through_views(module, trained(device, ADAM, steps=0))
    Twin(module).train_both(*batch_for(module, 9))


def test_a_batch_without_ids_counts(device):
    module = build(SHAPES, device, optimizer=ADAM)
    module(*batch_for(module, 4, longest=0)).sum().backward()
    assert module.iter.item() == 1
