import pytest
import torch
from hypothesis import strategies as st
from torch import tensor

from oprack import permute_embeddings
from oprack.permute_embeddings import permute_pooled_embs
from oprack.testing import FLOATS, BadInput
from oprack.testing.jagged import (
    SparseOp,
    draw_index_dtype,
    offsets_of,
    random_values,
    segment_rows,
    take_rows,
)


def reordered(batch, widths, dtype, order=None, index_dtype=torch.int64):
    order = torch.randperm(len(widths)) if order is None else order
    lists = offsets_of(widths), order, offsets_of(widths[order]), order.argsort()
    embs = random_values((batch, int(widths.sum())), dtype)
    return embs, *(each.to(index_dtype) for each in lists)


def blocks(batch, count, choices, dtype):
    return reordered(batch, tensor(choices)[torch.randint(len(choices), (count,))], dtype)


class TestPermutePooled(SparseOp):
    package = permute_embeddings
    name = "permute_pooled_embs"
    index_arguments = (1, 2, 3, 4)
    traced_samples = 1

    def samples(self):
        repeats = tensor([0, 2, 0, 2, 2])
        return {
            "blocks": lambda: blocks(37, 9, (4, 8, 24), torch.float32),
            "repeats": lambda: reordered(19, tensor([8, 8, 4, 8]), torch.bfloat16, repeats),
            "double-repeats": lambda: reordered(3, tensor([2, 2, 1, 2]), torch.float64, repeats),
            "several-tiles": lambda: blocks(70, 60, (64, 128, 700), torch.float32),
            "narrow-half": lambda: blocks(1100, 512, (4, 8, 12, 20), torch.float16),
            "odd-widths": lambda: blocks(9, 50, (0, 1, 3, 7), torch.bfloat16),
            "ids": lambda: blocks(5, 6, (1, 2), torch.int64),
            "no-rows": lambda: blocks(0, 4, (4,), torch.float32),
            "no-blocks": lambda: blocks(3, 0, (4,), torch.float32),
        }

    def draw(self, draw):
        width = st.integers(0, 9) | st.sampled_from([16, 64, 600])
        widths = tensor(draw(st.lists(width, min_size=1, max_size=30)))
        dtype = draw(st.sampled_from((*FLOATS, torch.int64)))
        return reordered(draw(st.integers(0, 40)), widths, dtype, None, draw_index_dtype(draw))

    def for_fbgemm(self, embs, *lists):
        return embs, *(each.long() for each in lists)

    def reference(self, embs, offsets, order, inverse_offsets, inverse):
        if not embs.numel():
            return embs.clone()
        return take_rows(embs.T, segment_rows(offsets, order)).T

    def bad_arguments(self):
        embs, offsets, order, inverse_offsets, inverse = blocks(2, 3, (2,), torch.float32)
        tail = (inverse_offsets, inverse)
        return [
            BadInput("pooled_embs must be 2-D", (embs[0], offsets, order, *tail)),
            BadInput("offset_dim_list must be 1-D and not", (embs, offsets[:0], order, *tail)),
            BadInput("but permute_list has 2 entries", (embs, offsets, order[1:], *tail)),
            BadInput("permute_list must be int32 or int64", (embs, offsets, order.float(), *tail)),
        ]

    def bad_contents(self):
        def case(message, offsets, order, inverse_offsets, result):
            lists = map(tensor, (offsets, order, inverse_offsets, order))
            return BadInput(message, (tensor([[1.0, 2, 3]]), *lists), tensor([result]).float())

        return [
            case("permute_list[1] names no block", [0, 1, 3], [1, 2], [0, 2, 3], [2, 3, 0]),
            case("permute_list[0] names no block", [0, 1, 4], [1, 0], [0, 2, 3], [0, 0, 1]),
            case("permute_list[0] names no block", [0, 2, 4], [1], [0, 3], [0, 0, 0]),
            case("inv_offset_dim_list runs from 0 to 2, but", [0, 1, 3], [1], [0, 2], [2, 3, 0]),
        ]


class TestAutoGrad(TestPermutePooled):
    name = "permute_pooled_embs_auto_grad"

    def samples(self):
        return dict(list(super().samples().items())[:2])


class TestSplit(TestAutoGrad):
    name = "permute_pooled_embs_split"


class TestAutoGradSplit(TestAutoGrad):
    name = "permute_pooled_embs_auto_grad_split"


def test_an_empty_batch_may_be_flat(device):
    _, *lists = (each.to(device) for each in blocks(0, 3, (2,), torch.float32))
    assert permute_pooled_embs(torch.empty(0, device=device), *lists).shape == (0,)


@pytest.mark.large
def test_more_than_2_31_elements(device):
    x = torch.rand(2**20 + 3, 512, device=device).half().repeat_interleave(4, dim=1)
    _, *lists = (each.to(device) for each in blocks(0, 512, (4,), torch.float16))
    assert torch.equal(permute_pooled_embs(x, *lists)[:, ::4], x[:, ::4][:, lists[1]])
