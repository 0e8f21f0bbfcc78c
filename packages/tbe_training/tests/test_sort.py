"""Every way of sorting a batch by row, and of sharing out its updates."""

import pytest
import torch
from tbe_twin import Twin, assert_close, batch_for, build

from oprack.tbe_training import BoundsCheckMode, EmbOptimType, PoolingMode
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


@pytest.mark.parametrize("widths", [(1024, 8, 256, 4), (3, 200, 1)], ids=str)
def test_hot_rows_of_unlike_widths(device, widths):
    module = build([(40, width) for width in widths], device, **ADAGRAD)
    check_step(module, *batch_for(module, 300, longest=60))


def test_one_slice_far_larger_than_the_others(device):
    module = build([(40, 1024), *[(9, 4)] * 7], device, **ADAGRAD)
    check_step(module, *batch_for(module, 1200))
