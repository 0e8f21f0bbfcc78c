import pytest
import torch
from hypothesis import strategies as st
from torch import tensor

from oprack import jagged_cumsum
from oprack.jagged_cumsum import jagged_index_select, keyed_jagged_index_select_dim1
from oprack.testing import BadInput, to_device
from oprack.testing.jagged import (
    SparseOp,
    draw_index_dtype,
    draw_lengths,
    draw_values,
    offsets_of,
    random_lengths,
    random_picks,
    random_values,
    segment_rows,
    take_rows,
)

FIVE, LENGTHS = tensor([[1.0], [2], [3], [4], [5]]), tensor([2, 3])


def column(*values):
    return tensor(values).float()[:, None]


def selection(segments, most, picks, row, dtype, spread="even", given=True):
    lengths, indices = random_lengths(segments, most, spread), random_picks(picks, segments)
    if spread == "skewed":
        indices[:2] = lengths.argmax()
    values = random_values((int(lengths.sum()), *row), dtype)
    return values, lengths, indices, int(lengths[indices].sum()) if given else None


SELECTIONS = {
    "rows": lambda: selection(60, 20, 80, (8,), torch.float32),
    "no-total": lambda: selection(9, 5, 12, (4,), torch.bfloat16, given=False),
    "ids": lambda: selection(5000, 6, 7000, (), torch.int64),
    "odd-width": lambda: selection(20, 9, 200, (3,), torch.float16),
    "double": lambda: selection(20, 9, 30, (2,), torch.float64),
    "full-tiles": lambda: selection(900, 100, 700, (64,), torch.float32, "skewed"),
    "mostly-empty": lambda: selection(60_000, 1, 50_000, (), torch.float32, "sparse"),
    "no-picks": lambda: selection(4, 3, 0, (4,), torch.float32),
    "no-rows": lambda: selection(4, 0, 3, (4,), torch.float32),
    "no-segments": lambda: selection(0, 3, 0, (4,), torch.float32),
}


def draw_selection(draw):
    lengths = draw_lengths(draw, draw(st.integers(0, 200)))
    indices = random_picks(draw(st.integers(0, 200)), len(lengths), draw_index_dtype(draw))
    total = int(lengths[indices].sum()) if draw(st.booleans()) else None
    return draw_values(draw, int(lengths.sum())), lengths, indices, total


def fbgemm_rows(values):
    """It takes 2-D values only."""
    values = values[:, None] if values.dim() == 1 else values.flatten(1)
    return values.float() if values.dtype in (torch.float64, torch.uint8) else values


class Select(SparseOp):
    package = jagged_cumsum

    def waits(self, *arguments):
        return arguments[-1] is None


class TestSelect(Select):
    name = "jagged_index_select"
    index_arguments = (1, 2)
    draw = staticmethod(draw_selection)

    def samples(self):
        return SELECTIONS

    def for_fbgemm(self, values, lengths, indices, total):
        if len(indices) == 0:  # FBGEMM raises.
            return None
        return fbgemm_rows(values), lengths, indices, total

    def reference(self, values, lengths, indices, total):
        return take_rows(values, segment_rows(offsets_of(lengths), indices)), lengths[indices]

    def bad_arguments(self):
        return [
            BadInput("values must have a dimension", (FIVE[0, 0], LENGTHS, LENGTHS)),
            BadInput("lengths must be 1-D", (FIVE, LENGTHS[None], LENGTHS)),
            BadInput("indices must be int32 or int64", (FIVE, LENGTHS, FIVE)),
            BadInput("num_dense_output_rows is negative", (FIVE, LENGTHS, tensor([0]), -1)),
        ]

    def bad_contents(self):
        def case(message, lengths, indices, total, values=(), picked=()):
            arguments = (FIVE, tensor(lengths), tensor(indices), total)
            return BadInput(message, arguments, (column(*values), tensor(picked)))

        return [
            case("indices[0] is 2, outside [0, 2)", [2, 3], [2, 0], 2, [1, 2], [0, 2]),
            case("indices[1] is -1, outside", [2, 3], [0, -1], None),
            case("lengths[0] is -2, but values has 5", [-2, 3], [0, 1], 3, [1, 2, 3], [0, 3]),
            case("lengths add up to 6, but values has 5", [3, 3], [1], 3, [0] * 3, [3]),
            case(
                "num_dense_output_rows is 2, but the segments have 3", [2, 3], [1], 2, [3, 4], [3]
            ),
            case("num_dense_output_rows is 3, but", [2, 3], [0], 3, [1, 2, 0], [2]),
        ]


def by_offsets(values, lengths, indices, total):
    sums = (each.cumsum(0, dtype=lengths.dtype) for each in (lengths, lengths[indices]))
    return values, indices, *sums, total


class TestSelectByOffsets(Select):
    name = "jagged_index_select_2d_forward_v2"
    index_arguments = (1, 2, 3)

    def samples(self):
        return {name: lambda make=make: by_offsets(*make()) for name, make in SELECTIONS.items()}

    def draw(self, draw):
        return by_offsets(*draw_selection(draw))

    def for_fbgemm(self, values, indices, input_offsets, output_offsets, total):
        if len(indices) == 0 and total is None:  # FBGEMM raises, as in jagged_index_select.
            return None
        return fbgemm_rows(values), indices, input_offsets.long(), output_offsets.long(), total

    def reference(self, values, indices, input_offsets, output_offsets, total):
        return take_rows(values, segment_rows(torch.cat([tensor([0]), input_offsets]), indices))

    def bad_arguments(self):
        arguments = (FIVE, tensor([0]), LENGTHS, LENGTHS)
        return [BadInput("output_offsets has shape [2], but indices has [1]", arguments)]

    def bad_contents(self):
        def case(message, indices, inputs, outputs, *values):
            arguments = (FIVE, tensor(indices), tensor(inputs), tensor(outputs), len(values))
            return BadInput(message, arguments, column(*values))

        return [
            case("indices[0] is 5, outside [0, 2)", [5, 0], [2, 5], [1, 3], 0, 1, 2),
            case("input_offsets puts segment 1 at rows [2, 6)", [1], [2, 6], [4], 0, 0, 0, 0),
            case("output_offsets gives segment 0 2 rows, but", [1, 0], [2, 5], [2, 4], 0, 0, 1, 2),
        ]


def keyed_picks(lengths, indices, batch_size):
    keys = len(lengths) // max(batch_size, 1)
    return (torch.arange(keys)[:, None] * batch_size + indices).flatten()


def keyed(values, lengths, indices, batch_size, weights, given=True):
    total = int(lengths[keyed_picks(lengths, indices, batch_size)].sum()) if given else None
    return values, lengths, offsets_of(lengths), indices, batch_size, weights, total


def bags(keys, batch_size, most, picks, dtype, weighted, given=True):
    lengths = random_lengths(keys * batch_size, most)
    values = random_values((int(lengths.sum()),), dtype)
    weights = torch.randn(len(values)) if weighted else None
    return keyed(values, lengths, random_picks(picks, batch_size), batch_size, weights, given)


class TestKeyed(Select):
    name = "keyed_jagged_index_select_dim1"
    index_arguments = (1, 2, 3)
    fbgemm_devices = ("cpu", "cuda")

    def samples(self):
        return {
            "weighted": lambda: bags(3, 30, 20, 45, torch.float32, True),
            "no-total": lambda: bags(2, 5, 4, 3, torch.int64, True, given=False),
            "ids": lambda: bags(26, 300, 6, 200, torch.int32, False),
            "whole-keys": lambda: bags(1, 20, 50_000, 20, torch.int64, False),
            "floats": lambda: bags(2, 5, 4, 9, torch.float16, False),
            "no-batch": lambda: bags(3, 0, 4, 0, torch.int64, True),
            "no-keys": lambda: bags(0, 4, 4, 2, torch.int64, False),
        }

    def draw(self, draw):
        keys, batch_size = draw(st.integers(1, 5)), draw(st.integers(1, 60))
        lengths = draw_lengths(draw, keys * batch_size)
        indices = random_picks(draw(st.integers(0, 70)), batch_size, draw_index_dtype(draw))
        values = draw_values(draw, int(lengths.sum()))
        weights = draw_values(draw, len(values)) if draw(st.booleans()) else None
        return keyed(values, lengths, indices, batch_size, weights, draw(st.booleans()))

    def for_fbgemm(self, values, lengths, offsets, indices, batch_size, weights, total):
        flat = random_values(values.shape[:1], fbgemm_rows(values).dtype)
        weights = None if weights is None else torch.randn(len(values))
        return flat, lengths, offsets, indices, batch_size, weights, total

    def fbgemm(self, values, lengths, offsets, indices, batch_size, weights, total):
        picks = keyed_picks(lengths.cpu(), indices.cpu(), batch_size).int().to(values.device)
        if values.is_cuda and lengths[picks].any():
            return super().fbgemm(values, lengths, offsets, indices, batch_size, weights, total)
        # That op fails if it picks nothing, and has no CPU kernel. There TorchRec calls this one.
        on_cpu = to_device((picks, lengths, values, weights, total), "cpu")
        results = torch.ops.fbgemm.permute_1D_sparse_data(*on_cpu)
        return results[1], results[0], results[2]

    def reference(self, values, lengths, offsets, indices, batch_size, weights, total):
        picks = keyed_picks(lengths, indices, batch_size)
        rows = segment_rows(offsets, picks)
        new_weights = None if weights is None else take_rows(weights, rows)
        return take_rows(values, rows), lengths[picks], new_weights

    def bad_arguments(self):
        start = (FIVE, LENGTHS, offsets_of(LENGTHS), tensor([0]))
        return [
            BadInput("no multiple of batch_size, 3", (*start, 3)),
            BadInput("no multiple of batch_size, 0", (*start, 0)),
            BadInput("weights has shape [4, 1], but values has 5", (*start, 2, FIVE[1:])),
            BadInput("offsets has shape [2], but", (FIVE, LENGTHS, LENGTHS, tensor([0]), 2)),
        ]

    def bad_contents(self):
        def case(message, offsets, index, values, picked):
            arguments = (FIVE, LENGTHS, tensor(offsets), tensor([index]), 1, None, len(values))
            return BadInput(message, arguments, (column(*values), tensor(picked)))

        return [
            case("indices[0] is 1, outside [0, 1)", [0, 2, 5], 1, [], [0, 0]),
            case("lengths gives output bag 1 3 values, but", [0, 2, 4], 0, [1, 2, 0, 0, 0], [2, 3]),
            case("offsets puts segment 1 at rows [3, 6)", [1, 3, 6], 0, [2, 3, 0, 0, 0], [2, 3]),
            case("selected_lengths_sum is 1, but the lengths add up", [0, 2, 5], 0, [1], [2, 3]),
        ]


def test_values_past_the_last_segment_get_no_gradient(device):
    values = torch.ones(7, device=device, requires_grad=True)
    lengths, indices = tensor([1, 2], device=device), tensor([0, 0], device=device)
    offsets = tensor([2, 3, 5], device=device)
    keyed_jagged_index_select_dim1(values, lengths, offsets, indices, 2)[0].sum().backward()
    assert values.grad.tolist() == [0, 0, 2, 0, 0, 0, 0]


@pytest.mark.large
def test_more_than_2_31_elements(device):
    values = torch.rand(2**18 + 3, 1, device=device).bfloat16().repeat(1, 2**13).requires_grad_()
    lengths, indices = tensor([5, 2**18 - 2], device=device), tensor([1, 0], device=device)
    picked, _ = jagged_index_select(values, lengths, indices)
    assert torch.equal(picked[:, -1], values[:, -1].roll(-5))
    assert torch.equal(torch.autograd.grad(picked, values, picked.detach())[0], values)
