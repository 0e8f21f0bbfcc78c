"""Every way of grouping a batch by row, and the plans that choose among the kernels."""

import pytest
import torch
from tbe_twin import Twin, assert_close, batch_for, build

from oprack.tbe_training import BoundsCheckMode, EmbOptimType, PoolingMode, _native
from oprack.testing import assert_same_bits, to_device

# Adagrad squares a row's sum, so a row that is split into two runs shows in its state.
ADAGRAD = {"optimizer": EmbOptimType.EXACT_ADAGRAD}


def check_step(module, indices, offsets):
    """Whole gradients add up exactly in any order, however many a row has."""
    twin, output = Twin(module), module(indices, offsets)
    grad = torch.randint_like(output, -3, 4)
    output.backward(grad)
    assert_close(output, twin.step(indices, offsets, grad))
    twin.assert_same_state()
    assert_same_bits(module.split_optimizer_states(), [[s.float()] for (s,) in twin.states])


@pytest.mark.parametrize("rows", [1, 256, 257, 1024, 2048, 2049, 2**18, 2**20, 2**22, 2**22 + 1])
def test_each_number_of_passes_and_digit_bits(device, rows):
    module = build(
        [(5, 1), (rows, 1), (0, 1), (300, 1)], device, feature_table_map=[0, 1, 1, 2, 3], **ADAGRAD
    )
    indices, offsets = batch_for(module, 3000, longest=8)
    own = indices[offsets[3000] : offsets[9000]]
    own[::3] = (rows - 1 - own[::3] // 64 * 64).clamp(min=0)  # Ids that differ only in high bits.
    check_step(module, indices, offsets)


@pytest.mark.parametrize(
    "lookups", [31, 32, 33, 4095, 4096, 8192, 8193, 32768, 32769, 300_000, 1_100_000]
)
def test_batches_on_the_edges_of_tiles(device, lookups):
    module = build([(3000, 4)], device, pooling_mode=PoolingMode.NONE, **ADAGRAD)
    indices = (torch.rand(lookups, device=device) ** 8 * 2999).int()
    check_step(module, indices, torch.tensor([0, 5, lookups], device=device))


@pytest.mark.parametrize("size", [3, 60])
def test_many_small_tables(device, size):
    module = build([(1 + table % 50, 4) for table in range(300)], device, **ADAGRAD)
    check_step(module, *batch_for(module, size))


@pytest.mark.parametrize("features", [[0, 1, 1, 2], [1, 0, 2, 1]], ids=["adjacent", "apart"])
@pytest.mark.parametrize("size", [40, 6000])
@pytest.mark.parametrize("disorder", [0, 0.01, 1])
def test_padding_and_disordered_offsets_train_alike_on_both_devices(
    device, features, size, disorder
):
    shapes = [(3000, 4), (70, 4), (0, 4)]
    indices = torch.randint(-5, 3005, (12 * size + 5000 * (size > 100),))
    offsets = torch.arange(4 * size + 1) * 2 + size
    wild = torch.rand(offsets.shape) < disorder
    offsets[wild] += torch.randint(-size, size, offsets.shape)[wild]
    results = []
    for where in ("cpu", device):
        options = {"feature_table_map": features, "bounds_check_mode": BoundsCheckMode.NONE}
        module = build(shapes, where, pooling_mode=PoolingMode.NONE, **ADAGRAD, **options)
        module.init_embedding_weights_uniform(1, 1)
        output = module(indices.to(where), offsets.to(where))
        output.sum().backward()
        uses = torch.cat([state["sum"][:, 0] for state in module.get_optimizer_state()]).sqrt()
        assert uses.sum() == output[:, 0].sum() > 0
        results.append(to_device([output.detach(), uses], "cpu"))
    assert_same_bits(*results)


@pytest.mark.parametrize("rows", [0, 1, 2, 2047, 2048, 10**6, 2**22 - 1, 2**22, 2**40])
def test_passes_cover_the_rows_with_none_to_spare(rows):
    plan = _native.plan_grouping(lookups=10**6, features=8, max_rows=rows, total_rows=8 * rows)
    assert 2 ** (plan["passes"] * plan["digit_bits"]) > rows  # One more for ids outside the table.
    assert plan["passes"] == 1 or rows >= 2 ** (11 * (plan["passes"] - 1))


def test_only_small_segments_are_placed_by_counting():
    def passes(lookups, features, max_rows=1000):
        return _native.plan_grouping(lookups, features, max_rows, 1000 * features)["passes"]

    assert passes(13_312, 26) == 0
    assert passes(13_312, 1) == passes(10**6, 10**5) == 1
    assert passes(100, 2, max_rows=-1) > 0


@pytest.mark.parametrize("width", [4, 16, 20, 128, 132, 512, 516, 8192])
@pytest.mark.parametrize("lookups", [0, 10**5, 10**9])
def test_update_plan_holds_the_row_or_streams_it(width, lookups):
    for vector in (1, 4):
        plan = _native.plan_update(width, vector == 4, lookups)
        assert plan["tile"] % plan["chunk"] == plan["chunk"] % 4 == 0
        if plan["slots"]:
            assert width <= plan["lanes"] * plan["slots"] * vector
            assert plan["tile"] <= 512
        else:
            assert width > 128 * vector
            assert plan["tile"] <= plan["lanes"]


def test_unlike_widths_get_their_own_sweeps():
    assert _native.plan_sweeps([4, 64, 128], True) == [128]
    assert _native.plan_sweeps([16, 128, 256, 512, 516, 8192], True) == [128, 512, 8192]
    assert _native.plan_sweeps([1, 127, 129], False) == [127, 129]


@pytest.mark.parametrize("widths", [(1024, 8, 256, 4), (3, 200, 1)], ids=str)
def test_hot_rows_of_unlike_widths(device, widths):
    module = build([(40, width) for width in widths], device, **ADAGRAD)
    check_step(module, *batch_for(module, 300, longest=60))


def test_one_slice_far_larger_than_the_others(device):
    module = build([(40, 1024), *[(9, 4)] * 7], device, **ADAGRAD)
    check_step(module, *batch_for(module, 1200))


def test_only_few_long_bags_get_deep_lookups():
    assert _native.plan_lookup_depth(lookups=10**5, bags=1000, threads=32_000) == 8
    assert _native.plan_lookup_depth(lookups=1000, bags=1000, threads=32_000) == 1
    assert _native.plan_lookup_depth(lookups=10**7, bags=10**5, threads=3_200_000) == 4
