"""Ids that are padded to a capacity, and bags too long for one warp."""

import warnings

import pytest
import torch
from tbe_twin import ADAM, SGD, Twin, assert_close, batch_for, build, name_of
from torch.nn.functional import pad

from oprack.tbe_training import (
    BoundsCheckMode,
    DenseTableBatchedEmbeddingBagsCodegen,
    EmbOptimType,
    PoolingMode,
    SparseType,
    check_errors,
)
from oprack.testing import assert_same_bits

LENIENT = [BoundsCheckMode.WARNING, BoundsCheckMode.IGNORE, BoundsCheckMode.NONE]
SHAPES = [(300, 8), (7, 8)]

pytestmark = pytest.mark.filterwarnings("error:SplitTableBatched")


@pytest.mark.parametrize("mode", LENIENT, ids=name_of)
@pytest.mark.parametrize("pooling", PoolingMode, ids=name_of)
@pytest.mark.parametrize(("size", "padding"), [(0, 9), (40, 1), (40, 50_000), (5000, 30_000)])
def test_padding_is_in_no_bag(device, mode, pooling, size, padding):
    module = build(SHAPES, device, optimizer=ADAM, pooling_mode=pooling, bounds_check_mode=mode)
    twin = Twin(module)
    for _ in range(2):
        indices, offsets = batch_for(module, size)
        indices = pad(indices, (0, padding), value=-1)
        weights = None
        if pooling != PoolingMode.NONE:
            weights = torch.rand(len(indices), device=device)
            weights[-padding:] = torch.nan
            weights.requires_grad_()
        output = module(indices, offsets, weights)
        grad = torch.randint_like(output, 1, 4)  # No sum is near zero.
        output.backward(grad)
        assert_close(output, twin.step(indices, offsets, grad, weights))
        twin.assert_same_state()
        if weights is not None:
            assert_close(weights.grad, twin.sample_gradient)
    check_errors()
    assert module.bounds_check_warning.item() == 0


@pytest.mark.parametrize("width", [8, 1024])
@pytest.mark.parametrize("kind", ["sparse", "dense"])
def test_gradients_leave_the_padding_out(device, kind, width):
    if kind == "sparse":
        module = build([(300, width)], device, optimizer=EmbOptimType.NONE)
    else:
        module = DenseTableBatchedEmbeddingBagsCodegen([(300, width)], use_cpu=device == "cpu")
    indices = torch.randint(300, (2000,), device=device)
    offsets, gradients = torch.arange(0, 2001, 4, device=device), []
    for padding in (0, 9000):
        output = module(pad(indices, (0, padding), value=-1), offsets)
        tables = max(module.parameters(), key=torch.numel)
        gradients.append(torch.autograd.grad(output.sum(), tables)[0].to_dense().view(300, width))
    counts = indices.bincount(minlength=300).float()[:, None].expand(-1, width)
    assert_same_bits(gradients, [counts, counts])


@pytest.mark.parametrize("pooling", [PoolingMode.MEAN, PoolingMode.NONE], ids=name_of)
def test_an_id_inside_the_padding_is_reported_and_left_out(device, pooling):
    module = build(SHAPES, device, pooling_mode=pooling)
    twin, (indices, offsets) = Twin(module), batch_for(module, 40)
    indices = pad(indices, (0, 20_000), value=-1)
    indices[-7] = 3
    with pytest.warns(UserWarning, match=rf"indices\[{len(indices) - 7}\] is 3, but lies in the"):
        twin.train_both(indices, offsets)
        check_errors()
    assert module.bounds_check_warning.item() == 1


def test_fatal_refuses_padding_past_the_last_offset(device):
    module = build(SHAPES, device, bounds_check_mode=BoundsCheckMode.FATAL)
    indices, offsets = batch_for(module, 4)
    with pytest.raises(RuntimeError, match=r"must end at len\(indices\)"):
        module(pad(indices, (0, 3), value=-1), offsets)


@pytest.mark.parametrize("pooling", [PoolingMode.SUM, PoolingMode.MEAN], ids=name_of)
@pytest.mark.parametrize("precision", [SparseType.FP32, SparseType.BF16], ids=name_of)
@pytest.mark.parametrize("widths", [(4, 128), (7, 70), (260, 48)], ids=str)
@pytest.mark.parametrize("sizes", [3, 30_000, [[3, 9], [20, 1]]], ids=str)
def test_long_bags(device, pooling, precision, widths, sizes):
    options = {"optimizer": SGD, "learning_rate": 1e-3, "stochastic_rounding": False}
    shapes = [(50, width) for width in widths]
    module = build(shapes, device, pooling_mode=pooling, weights_precision=precision, **options)
    bags = 2 * sizes if isinstance(sizes, int) else 33
    lengths = torch.randint(3, (bags,))
    lengths[[0, 1, bags // 2, -2, -1]] = torch.tensor([257, 5000, 512, 256, 1025]) + bags // 2
    offsets = pad(lengths.cumsum(0), (1, 0)).to(device)
    indices = torch.randint(-1, 50, (int(lengths.sum()),), device=device)
    indices[[3, -3]] = 50
    weights = torch.rand(len(indices), device=device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        Twin(module).train_both(indices, offsets, weights, None, None if bags != 33 else sizes)
        check_errors()
    assert module.bounds_check_warning.item() == 2
