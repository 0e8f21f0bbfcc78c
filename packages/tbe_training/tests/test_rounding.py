"""Stochastic rounding. Each statistical bound is five standard deviations, under a fixed seed."""

import pytest
import torch
from tbe_twin import SGD, build, name_of

from oprack.tbe_training import SparseType
from oprack.testing import assert_same_bits

ROWS, WIDTH = 1024, 64
pytestmark = pytest.mark.parametrize("precision", [SparseType.FP16, SparseType.BF16], ids=name_of)


class Nudger:
    """Adds an amount to every weight of a table that starts at one value."""

    def __init__(self, device, precision, start=1.0, width=WIDTH, **options):
        options |= {"optimizer": SGD, "learning_rate": 1, "weights_precision": precision}
        self.module = build([(ROWS, width)], device, **options)
        self.table = self.module.split_embedding_weights()[0].fill_(start)
        self.offsets = torch.arange(ROWS + 1, device=device)
        self.spacing = torch.finfo(self.table.dtype).eps  # Just above 1.

    def add(self, amount):
        output = self.module(self.offsets[:-1], self.offsets)
        output.backward(torch.full_like(output, -amount))
        return self.table.cpu().double()


def assert_frequency(events, probability):
    deviation = (probability * (1 - probability) / events.numel()) ** 0.5
    assert abs(events.double().mean() - probability) < 5 * deviation


@pytest.mark.parametrize("width", [WIDTH, 33, 520])
@pytest.mark.parametrize("start", [1.0, -1.0, 0.0, 2**-15, 768.0])
@pytest.mark.parametrize("share", [0.01, 0.3, 0.5])
def test_rounds_to_a_neighbour_by_nearness(device, precision, start, share, width):
    nudger = Nudger(device, precision, start, width)
    low = torch.tensor(start, dtype=nudger.table.dtype)
    spacing = low.nextafter(torch.ones_like(low) * torch.inf).item() - start
    moved = nudger.add(share * spacing) - start
    assert set(moved.unique().tolist()) == {0, spacing}
    assert_frequency(moved > 0, share)


def test_noise_is_unrelated_across_rows_columns_and_steps(device, precision):
    nudger = Nudger(device, precision)
    up = nudger.add(nudger.spacing / 2) > 1
    nudger.table.fill_(1)
    assert_frequency(up == (nudger.add(nudger.spacing / 2) > 1), 0.5)
    for distance in (1, 2, 3, 4, 16):
        assert_frequency(up[distance:] == up[:-distance], 0.5)
        assert_frequency(up[:, distance:] == up[:, :-distance], 0.5)
        assert_frequency(up[distance:, :-1] == up[:-distance, 1:], 0.5)


def test_steps_too_small_for_nearest_add_up(device, precision):
    stochastic, nearest = (
        Nudger(device, precision, stochastic_rounding=on) for on in (True, False)
    )
    for _ in range(40):
        tables = [side.add(side.spacing / 8) for side in (stochastic, nearest)]
    deviation = (40 * 1 / 8 * 7 / 8 / tables[0].numel()) ** 0.5
    assert abs((tables[0].mean() - 1) / stochastic.spacing - 5) < 5 * deviation
    assert (tables[1] == 1).all()
    assert (nearest.add(0.6 * nearest.spacing) == 1 + nearest.spacing).all()


def test_the_seed_decides_the_noise_on_either_device(device, precision):
    def rounded(seed, where, evaluations=0, start=1.0, amount=None):
        torch.manual_seed(seed)
        nudger = Nudger(where, precision, start)
        with torch.no_grad():
            for _ in range(evaluations):
                nudger.module(nudger.offsets[:-1], nudger.offsets)
        return nudger.add(amount or nudger.spacing / 2)

    assert_same_bits(rounded(1, device, evaluations=2), rounded(1, "cpu"))
    tiny = {"start": 0.0, "amount": -(2**-26)}
    assert_same_bits(rounded(1, device, **tiny), rounded(1, "cpu", **tiny))
    assert_frequency(rounded(1, device) == rounded(2, device), 0.5)


def test_exact_and_special_values_are_kept(device, precision):
    largest = torch.finfo(precision.as_dtype()).max
    for start in (largest, -largest, torch.inf, -torch.inf, torch.nan, 2**-24, 0.0):
        table = Nudger(device, precision, start).add(0)
        torch.testing.assert_close(
            table, torch.full_like(table, start), rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.gpu
def test_each_replay_has_fresh_noise(precision):
    nudger = Nudger("cuda", precision)
    grad = torch.full((ROWS, WIDTH), -nudger.spacing / 2, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        nudger.module(nudger.offsets[:-1], nudger.offsets).backward(grad)
    rounded = []
    for _ in range(2):
        nudger.table.fill_(1)
        graph.replay()
        rounded.append(nudger.table > 1)
        assert_frequency(rounded[-1], 0.5)
    assert_frequency(rounded[0] == rounded[1], 0.5)
