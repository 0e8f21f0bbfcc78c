import pytest
import torch
from hypothesis import strategies as st
from torch import tensor

from oprack import permute_embeddings
from oprack.permute_embeddings import batch_index_select_dim0, group_index_select_dim0
from oprack.testing import FLOATS, BadInput, to_device
from oprack.testing.jagged import (
    SparseOp,
    draw_index_dtype,
    draw_values,
    random_picks,
    random_values,
    take_rows,
)
from oprack.testing.tensors import poisoned_allocations

SIX = tensor([1.0, 2, 3, 4, 5, 6])


def batch(picks, rows, columns, dtype, side_by_side, index_dtype=torch.int64):
    inputs = random_values((sum(r * c for r, c in zip(rows, columns, strict=True)),), dtype)
    indices = [random_picks(n, r, index_dtype) for n, r in zip(picks, rows, strict=True)]
    return inputs, torch.cat(indices), picks, rows, columns, side_by_side


class TestBatchSelect(SparseOp):
    package = permute_embeddings
    name = "batch_index_select_dim0"
    index_arguments = (1,)

    def samples(self):
        return {
            "end-to-end": lambda: batch([30, 9, 70], [20, 40, 3], [8, 4, 16], torch.float32, False),
            "side-by-side": lambda: batch([50] * 3, [9, 70, 5], [8, 3, 16], torch.bfloat16, True),
            "several-tiles": lambda: batch([3000] * 2, [900, 5000], [128, 20], torch.float16, True),
            "wide": lambda: batch([5, 3], [3, 2], [10_001, 1200], torch.float32, False),
            "many": lambda: batch([4] * 300, [3] * 300, [4, 2, 1] * 100, torch.float64, True),
            "ids": lambda: batch([9, 2], [4, 4], [1, 3], torch.int64, False),
            "empty-parts": lambda: batch(
                [0, 3, 0, 2], [4, 2, 0, 3], [4, 0, 2, 1], torch.float32, False
            ),
            "no-picks": lambda: batch([0, 0], [4, 2], [4, 4], torch.float32, True),
        }

    def draw(self, draw):
        count, side_by_side = draw(st.integers(1, 20)), draw(st.booleans())
        picks, rows, columns = (
            draw(st.lists(st.integers(1, most), min_size=count, max_size=count))
            for most in (40, 30, 20)
        )
        picks = picks[:1] * count if side_by_side else picks
        dtype = draw(st.sampled_from(FLOATS))
        return batch(picks, rows, columns, dtype, side_by_side, draw_index_dtype(draw))

    def reference(self, inputs, indices, picks, rows, columns, side_by_side):
        shapes = list(zip(rows, columns, strict=True))
        parts = zip(
            inputs.flatten().split([r * c for r, c in shapes]),
            shapes,
            indices.flatten().split(picks),
            strict=True,
        )
        picked = [take_rows(flat.view(shape), chosen) for flat, shape, chosen in parts]
        return (
            torch.cat(picked, 1).flatten()
            if side_by_side
            else torch.cat([x.flatten() for x in picked])
        )

    def bad_arguments(self):
        start = (SIX, tensor([0, 0, 0]))
        return [
            BadInput("hold 2, 1 and 1 numbers", (*start, [1, 2], [2], [3])),
            BadInput("input 0 has a negative size", (*start, [3], [-2], [-3])),
            BadInput("inputs has 6 elements, but its sizes add up to 4", (*start, [3], [2], [2])),
            BadInput("indices has 3 entries, but input_num_indices", (*start, [2], [2], [3])),
            BadInput("input_num_indices[1] must be 1", (*start, [1, 2], [1, 1], [3, 3], True)),
            BadInput("more than int64 holds", (*start, [3], [2**62], [4])),
        ]

    def bad_contents(self):
        def case(message, indices, result):
            arguments = (SIX, tensor(indices), [1, 2], [2, 2], [2, 1])
            return BadInput(message, arguments, tensor(result).float())

        return [
            case("index 0 of input 0 is 2, a row", [2, 1, 0], [0, 0, 6, 5]),
            case("index 1 of input 1 is -1, a row", [1, 1, -1], [3, 4, 6, 0]),
        ]


def group(*specs):
    inputs = [random_values(shape, dtype) for _, shape, dtype in specs]
    return inputs, [random_picks(picks, shape[0]) for picks, shape, _ in specs]


class TestGroupSelect(SparseOp):
    package = permute_embeddings
    name = "group_index_select_dim0"
    index_arguments = (1,)

    def samples(self):
        fp32, fp16 = torch.float32, torch.float16
        return {
            "widths": lambda: group((40, (9, 8), fp32), (25, (70, 3), fp32)),
            "mixed": lambda: group((9, (4, 2, 4), fp16), (5, (3,), fp32), (6, (3, 5), torch.int8)),
            "several-tiles": lambda: group((4000, (3000, 64), fp16), (9, (2, 9000), fp32)),
            "many": lambda: group(*[(3, (4, 4), fp32)] * 40),
            "empty-parts": lambda: group((0, (3, 4), fp32), (0, (0, 4), fp32), (2, (3, 0), fp32)),
        }

    def draw(self, draw):
        inputs = [
            draw_values(draw, draw(st.integers(1, 50))) for _ in range(draw(st.integers(1, 5)))
        ]
        counts = [draw(st.integers(0, 60)) for _ in inputs]
        dtype = draw_index_dtype(draw)
        return inputs, [random_picks(n, len(x), dtype) for n, x in zip(counts, inputs, strict=True)]

    def for_fbgemm(self, inputs, indices):
        """Its backward takes inputs of one rank and dtype, with equally many indices."""
        count = min(map(len, indices))
        matrices = [random_values((len(x), x[0].numel()), inputs[0].dtype) for x in inputs]
        return matrices, [each[:count] for each in indices]

    def reference(self, inputs, indices):
        return [take_rows(x, chosen) for x, chosen in zip(inputs, indices, strict=True)]

    def bad_arguments(self):
        indices = tensor([0])
        return [
            BadInput("input_group holds 2 tensors, but indices_group 1", ([SIX, SIX], [indices])),
            BadInput("input_group[0] must have a dimension", ([SIX[0]], [indices])),
            BadInput("indices_group[0] must be 1-D", ([SIX], [indices[None]])),
            BadInput("indices_group[0] must be int32 or int64", ([SIX], [SIX])),
        ]

    def bad_contents(self):
        arguments = ([SIX, SIX.view(3, 2)], [tensor([5]), tensor([0, 3])])
        result = [tensor([6.0]), tensor([[1.0, 2], [0, 0]])]
        return [BadInput("indices_group[1][1] is 3, a row", arguments, result)]


def test_an_empty_group():
    assert group_index_select_dim0([], []) == []


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64])
def test_popular_rows_add_up_exactly(device, dtype):
    """Each row is picked another number of times, around the runs of 32 that a GPU adds first."""
    counts = tensor([0, 31, 1, 32, 33, 63, 64, 65, 0, 96, 5000, 2, 130])
    indices = torch.arange(len(counts)).repeat_interleave(counts)[torch.randperm(int(counts.sum()))]
    picks = [indices[:-7], indices, indices[:40]]
    inputs = [torch.zeros(13, width, dtype=dtype, device=device) for width in (3, 520, 8)]
    grads = [torch.randint(-4, 6, (len(i), x.shape[1])) for i, x in zip(picks, inputs, strict=True)]
    picked = group_index_select_dim0([x.requires_grad_() for x in inputs], to_device(picks, device))
    with poisoned_allocations():
        actual = torch.autograd.grad(picked, inputs, [grad.to(device, dtype) for grad in grads])
    for result, chosen, grad in zip(actual, picks, grads, strict=True):
        sums = grad.new_zeros(result.shape).index_add(0, chosen, grad)
        assert torch.equal(result.cpu(), sums.to(dtype))


@pytest.mark.large
def test_more_than_2_31_elements(device):
    rows, width = 2**18 + 3, 2**13
    x = torch.rand(rows, 1, device=device).half().repeat(1, width).flatten().requires_grad_()
    order = torch.randperm(rows, device=device)
    picked = batch_index_select_dim0(x, order, [rows], [rows], [width])
    assert torch.equal(picked[width - 1 :: width], x[::width][order])
    assert torch.equal(torch.autograd.grad(picked, x, picked.detach())[0], x)


def test_the_caller_may_change_its_lists_before_the_backward(device):
    x, rows = torch.ones(6, device=device, requires_grad=True), [2, 4]
    picked = batch_index_select_dim0(x, tensor([1, 0], device=device), [1, 1], rows, [1, 1])
    rows.reverse()
    assert torch.autograd.grad(picked.sum(), x)[0].tolist() == [0, 1, 1, 0, 0, 0]
