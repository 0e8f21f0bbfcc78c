"""Bad ids and offsets, in each bounds mode."""

import contextlib
import copy
import re
import warnings

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from tbe_twin import ADAM, SGD, Twin, assert_close, batch_for, build, name_of

from oprack.tbe_training import BoundsCheckMode, PoolingMode, SparseType, check_errors
from oprack.testing import assert_same_bits, to_device

SHAPES = [(5, 8), (3, 8)]
POOLINGS = pytest.mark.parametrize("pooling", [PoolingMode.SUM, PoolingMode.NONE], ids=name_of)
GOOD = ([1, 2, 4, 0, 2], [0, 1, 3, 3, 5])
PADDED = ([1, 2, 4, -1, 2], GOOD[1])
# What is given, what is used in its place, and the message.
FAULTS = {
    "large-id": (
        ([1, 2, 4, 3, 2], GOOD[1]),
        PADDED,
        r"indices\[3\] is 3, outside \[0, 3\), the rows of table 1",
    ),
    "negative-id": (([1, 2, 4, -2, 2], GOOD[1]), PADDED, r"indices\[3\] is -2"),
    "huge-id": (([1, 2, 4, 2**32 + 1, 2], GOOD[1]), PADDED, r"indices\[3\] is 4294967297"),
    "negative-offset": ((GOOD[0], [-7, 1, 3, 3, 5]), GOOD, r"bag 0 the range \[-7, 1\)"),
    "offset-past-the-end": ((GOOD[0], [0, 1, 3, 3, 99]), GOOD, r"bag 3 the range \[3, 99\)"),
    "short-last-offset": ((GOOD[0], [0, 1, 3, 3, 4]), GOOD, r"bag 3 the range \[3, 4\)"),
}


def tensors(batch, device):
    return tuple(torch.tensor(values, dtype=torch.int64, device=device) for values in batch)


@contextlib.contextmanager
def silence():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("mode", [BoundsCheckMode.FATAL, BoundsCheckMode.V2_FATAL])
@POOLINGS
def test_fatal_raises_from_the_forward_and_changes_nothing(device, mode, fault, pooling):
    given, _, message = FAULTS[fault]
    options = {"optimizer": ADAM, "weights_precision": SparseType.FP16, "pooling_mode": pooling}
    module = build(SHAPES, device, bounds_check_mode=mode, **options)
    twin, before = Twin(module), copy.deepcopy(module.state_dict())
    with pytest.raises(RuntimeError, match=message):
        module(*tensors(given, device))
    assert_same_bits(list(module.state_dict().values()), list(before.values()))
    twin.train_both(*tensors(GOOD, device))


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    "mode", [BoundsCheckMode.WARNING, BoundsCheckMode.IGNORE, BoundsCheckMode.NONE]
)
@POOLINGS
def test_other_modes_repair_and_leave_the_inputs_alone(device, mode, fault, pooling):
    given, used, message = FAULTS[fault]
    if (mode, fault) == (BoundsCheckMode.NONE, "short-last-offset"):
        used = given  # NONE takes the ids past the last offset for padding.
    module = build(SHAPES, device, bounds_check_mode=mode, pooling_mode=pooling)
    twin, batch = Twin(module), tensors(given, device)
    loud = mode == BoundsCheckMode.WARNING
    with pytest.warns(UserWarning, match=message) if loud else silence():
        output = module(*batch)
        check_errors()
    grad = torch.randn_like(output)
    output.backward(grad)
    assert_close(output.detach(), twin.step(*tensors(used, "cpu"), grad))
    twin.assert_same_state()
    assert_same_bits(batch, tensors(given, "cpu"))
    assert module.bounds_check_warning.item() == loud


@pytest.mark.parametrize("mode", list(BoundsCheckMode)[:4], ids=name_of)
def test_minus_one_is_padding_that_counts_in_a_mean(device, mode):
    module = build([(5, 8)], device, bounds_check_mode=mode, pooling_mode=PoolingMode.MEAN)
    table = module.split_embedding_weights()[0]
    table[0] = torch.nan
    weights = torch.tensor([1, torch.nan, torch.inf, 2, 5], device=device, requires_grad=True)
    before = table.clone()
    with silence():
        output = module(*tensors(([2, -1, -1, -1, -1], [0, 4, 5]), device), weights)
        output.sum().backward()
        check_errors()
    assert_same_bits(output.detach(), torch.stack([before[2] / 4, torch.zeros_like(before[2])]))
    assert_same_bits(table[[0, 1, 3, 4]], before[[0, 1, 3, 4]])
    assert not weights.grad[1:].any() and module.bounds_check_warning.item() == 0


@pytest.mark.parametrize("pooling", PoolingMode, ids=name_of)
@pytest.mark.parametrize("features", [[0, 1, 1, 2], [1, 0, 2, 1]], ids=["adjacent", "apart"])
@pytest.mark.parametrize(("rows", "size"), [(3, 40), (256, 40), (256, 9000), (2**11, 9000)])
def test_ids_outside_their_tables_read_and_train_nothing(device, pooling, features, rows, size):
    """Tables whose rows use up every value of a sort's digits leave none spare for such ids."""
    shapes = [(rows, 8), (rows, 8), (rows // 2, 8)]
    options = {"feature_table_map": features, "bounds_check_mode": BoundsCheckMode.IGNORE}
    module = build(shapes, device, optimizer=ADAM, pooling_mode=pooling, **options)
    twin = Twin(module)
    for _ in range(2):
        indices, offsets = batch_for(module, size, dtypes=(torch.int64, torch.int64))
        strays = torch.tensor([-1, -1, -5, rows, rows + 1, 2 * rows, 2**40], device=device)
        strays = strays[torch.randint(len(strays), indices.shape)]
        indices = indices.where(torch.rand(indices.shape, device=device) < 0.6, strays)
        weights = torch.ones(len(indices), device=device).requires_grad_(
            pooling != PoolingMode.NONE
        )
        grad = torch.randint_like(module(indices, offsets), 1, 4)  # No sum is near zero.
        output = module(indices, offsets, weights)
        output.backward(grad)
        assert_close(output, twin.step(indices, offsets, grad, weights))
        twin.assert_same_state()
        if weights.requires_grad:
            assert_close(weights.grad, twin.sample_gradient)


@POOLINGS
def test_the_warning_names_the_table(device, pooling):
    names = ["shop", "città" + "é" * 99]
    module = build(
        SHAPES, device, feature_table_map=[0, 0, 1], table_names=names, pooling_mode=pooling
    )
    for ids, label in [([0, 0, 9], r"1 \(cittàé+$"), ([0, 9, 0], r"0 \(shop\)$")]:
        with pytest.warns(UserWarning) as caught:
            module(*tensors((ids, [0, 1, 2, 3]), device))
            check_errors()
        assert re.search("the rows of table " + label, str(caught[0].message).split(" (Trig")[0])


@POOLINGS
def test_a_table_without_rows_skips_its_ids(device, pooling):
    module = build([(0, 4), (2, 4)], device, pooling_mode=pooling)
    before = module.split_embedding_weights()[1].clone()
    with pytest.warns(UserWarning, match=r"indices\[0\] is 0, outside \[0, 0\)"):
        output = module(*tensors(([0], [0, 1, 1]), device))
        check_errors()
    output.sum().backward()
    assert not output.any()
    assert_same_bits(module.split_embedding_weights()[1], before)


@POOLINGS
def test_any_garbage_is_survived_alike_on_both_devices(device, pooling):
    number = st.integers(-3, 12) | st.integers(-(2**63), 2**63 - 1)

    @hypothesis.given(st.lists(number, max_size=12), st.lists(number, min_size=7, max_size=7))
    def check(indices, offsets):
        results = []
        for where in ("cpu", device):
            module = build(
                SHAPES,
                where,
                optimizer=SGD,
                learning_rate=1,
                pooling_mode=pooling,
                bounds_check_mode=BoundsCheckMode.NONE,
            )
            module.init_embedding_weights_uniform(1, 1)
            weights = torch.ones(len(indices), device=where, requires_grad=True)
            output = module(*tensors((indices, offsets), where), weights)
            output.sum().backward()
            tables = module.split_embedding_weights()
            results.append(to_device([weights.grad, output.detach(), *tables], "cpu"))
        assert_same_bits(*results)
        _, output, *tables = results[0]
        assert ((output >= 0) & (output <= len(indices))).all()
        assert 0 <= sum((1 - table[:, 0]).sum() for table in tables) <= len(indices)

    check()


@pytest.mark.gpu
def test_fatal_is_refused_in_a_capture():
    module = build(SHAPES, "cuda", bounds_check_mode=BoundsCheckMode.FATAL)
    batch = tensors(GOOD, "cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        batch[0].clone()
        with pytest.raises(RuntimeError, match="FATAL waits for the GPU"):
            module(*batch)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_bad_id_is_a_python_warning_also_without_autograd(device, mode):
    module = build([(4, 4)], device)
    with mode(), pytest.warns(UserWarning, match=r"indices\[0\] is 9"):
        for ids in ([9], [0]):
            module(torch.tensor(ids, device=device), torch.tensor([0, 1], device=device))
            torch.get_device_module(device).synchronize()
