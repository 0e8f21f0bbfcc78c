"""The modules under bad input, in threads and without memory."""

import copy
import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from tbe_reference import Lookups, updated
from tbe_twin import ADAM, Twin, assert_close, batch_for, build, name_of, stored

from oprack import tbe_training
from oprack.tbe_training import BoundsCheckMode, PoolingMode, SparseType
from oprack.tbe_training._arguments import Gradient
from oprack.testing import assert_same_bits, to_device
from oprack.testing.damage import damage
from oprack.testing.hostile import is_refused
from oprack.testing.memory import assert_no_growth, with_growing_memory
from oprack.testing.tensors import finite_parts

SHAPES = [(30, 8), (7, 8)]


def train(module, *arguments):
    output = module(*arguments)
    output.backward(torch.ones_like(output))
    return output.detach()


def valid_arguments(module, rng):
    """Of `forward`, up to `vbe_output_offsets`."""
    pooled = module.pooling_mode != PoolingMode.NONE
    sizes = [[3, 1], [0, 4]] if pooled and rng.random() < 0.5 else None
    indices, offsets = batch_for(module, sizes or 5)
    weighted = [torch.rand(len(indices)), torch.tensor([1, 0])] if pooled else [None, None]
    shared = [None, None]
    if sizes and rng.random() < 0.5:
        shared = [torch.zeros(80), torch.tensor([[0, 24], [28, 40]])]
    others = to_device([*weighted, sizes, None, None, None, *shared], indices.device)
    return [indices, offsets, *others]


def check_accepted(module, arguments):
    """Compare the output and the step with the reference's."""
    indices, offsets, weights, _, sizes, *_, buffer, starts = arguments
    if module.pooling_mode == PoolingMode.NONE:
        weights = None
    plain = copy.deepcopy(module).cpu()
    tables, batch = (
        plain._tables(),
        plain._batch(*to_device([indices, offsets, weights], "cpu"), sizes),
    )
    output = Lookups(tables, batch).output()
    gradient = Gradient(torch.ones_like(output), plain._hyperparameters)
    expected = updated(tables, batch, gradient, plain._optimizer_arguments(torch.float32))
    if buffer is not None:
        lengths = [8 * size for rank in zip(*sizes, strict=True) for size in rank]
        blocks, output = output.split(lengths), buffer.cpu().double()
        for block, start in zip(blocks, starts.flatten().tolist(), strict=True):
            output[start:][: len(block)] = block
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        actual = [train(module, *arguments), module._tables().weights]
        tbe_training.check_errors()
    for pair in zip(
        *finite_parts(to_device(actual, "cpu"), [output.float(), expected[0]]), strict=True
    ):
        assert_close(*pair)


@pytest.mark.parametrize("pooling", PoolingMode, ids=name_of)
@pytest.mark.parametrize("mode", ["FATAL", "WARNING", "NONE"])
def test_generated_bad_input(device, pooling, mode, pytestconfig, record_property):
    options = {"pooling_mode": pooling, "bounds_check_mode": BoundsCheckMode[mode]}
    fresh = build(SHAPES, device, optimizer=ADAM, **options)
    good = batch_for(fresh, 4)
    expected = train(after := copy.deepcopy(fresh), *good)
    module, rng, refusals = copy.deepcopy(fresh), random.Random(0), 0
    for trial in range(trials := pytestconfig.getoption("--bad-inputs")):
        arguments = valid_arguments(module, rng)
        what = f"{damage(rng, arguments, range(len(arguments)))}, in trial {trial},"
        if arguments[2] is not None and arguments[2].is_floating_point():
            arguments[2].requires_grad_()
        untouched = copy.deepcopy(arguments)
        refused = is_refused(partial(train, module, *arguments), tbe_training, what)
        module.load_state_dict(fresh.state_dict())
        if refused:
            refusals += 1
            assert_same_bits([train(module, *good), stored(module)], [expected, stored(after)])
        else:
            try:
                check_accepted(copy.deepcopy(fresh), untouched)
            except Exception as error:
                raise AssertionError(f"damage to {what} was accepted, wrongly") from error
    assert refusals
    record_property("bad inputs", (device, trials, refusals))


@pytest.mark.parametrize("precision", [SparseType.FP32, SparseType.FP16], ids=name_of)
def test_a_step_without_memory_leaves_the_tables_as_they_were(device, precision):
    options = {"weights_precision": precision, "stochastic_rounding": False}
    module = build([(3000, 8), (7, 8)], device, optimizer=ADAM, **options)
    batch = batch_for(module, 300 if device == "cuda" else 1_000_000)
    expected = train(twin := copy.deepcopy(module), *batch)
    before = to_device(stored(module), "cpu")

    def check_unchanged():
        assert_same_bits(to_device(stored(module), "cpu"), before)

    output, failures = with_growing_memory(partial(train, module, *batch), check_unchanged, device)
    assert failures > 1
    assert_same_bits([output, stored(module)], [expected, stored(twin)])


def test_two_modules_train_in_two_threads(device):
    modules = [build(SHAPES, device, optimizer=ADAM) for _ in range(2)]
    twins, batches = copy.deepcopy(modules), [batch_for(module, 500) for module in modules]

    def run(module, batch):
        devices = torch.get_device_module(device)
        devices.synchronize()
        with devices.stream(devices.Stream()):
            for _ in range(50):
                train(module, *batch)
        devices.synchronize()
        return stored(module)

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(run, modules, batches))
    assert_same_bits(together, list(map(run, twins, batches)))


def test_autocast_leaves_the_tables_in_their_own_precision(device):
    module = build(SHAPES, device, optimizer=ADAM)

    def call(*arguments, **keywords):
        with torch.autocast(device, torch.bfloat16):
            return module(*arguments, **keywords)

    Twin(module).train_both(*batch_for(module, 9), call=call)


@pytest.mark.soak
def test_memory_does_not_grow(device):
    module = build(SHAPES, device, optimizer=ADAM)
    assert_no_growth(partial(train, module, *batch_for(module, 9)), device)
