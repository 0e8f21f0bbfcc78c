import itertools

import pytest
import torch
from hypothesis import strategies as st

from oprack import moe_gather
from oprack.moe_gather import combine_shuffling, gather_along_first_dim, split_shuffling
from oprack.testing import FLOATS, INDICES, BadInput, Conformance, assert_same_bits, to_device

t = torch.tensor
DTYPES = (*FLOATS, torch.float64, torch.int8, torch.int64)


def values(shape, dtype=torch.float32):
    return torch.randn(shape).mul(1 if dtype.is_floating_point else 30).to(dtype)


def selection(shape, picks, dtype=torch.float32, index=torch.int64):
    return values(shape, dtype), torch.randint(max(shape[0], 1), (picks,), dtype=index)


class TestGatherAlongFirstDim(Conformance):
    package = moe_gather
    name = "gather_along_first_dim"
    index_arguments = (1,)

    def samples(self):
        return {
            "plain": lambda: selection((9, 24), 20),
            "three-dimensions": lambda: selection((5, 3, 2), 8, torch.float16),
            "bfloat": lambda: selection((16, 2880), 64, torch.bfloat16, torch.int32),
            "fewer-rows": lambda: selection((90, 1032), 40, torch.bfloat16),
            "one-dimension": lambda: selection((300,), 1000, torch.float64),
            "bytes": lambda: selection((6, 333), 9, torch.int8),
            "fp8": lambda: selection((6, 32), 9, torch.float8_e4m3fn),
            "no-picks": lambda: selection((5, 8), 0),
            "no-rows": lambda: selection((0, 8), 0),
            "no-columns": lambda: selection((5, 0), 6),
        }

    def draw(self, draw):
        shape = draw(st.integers(1, 40)), draw(st.integers(1, 70) | st.integers(1, 1500))
        dtypes = [draw(st.sampled_from(each)) for each in (DTYPES, INDICES)]
        return selection(shape, draw(st.integers(0, 90)), *dtypes)

    def reference(self, data, index):
        return data.double()[index].to(data.dtype)

    def bad_arguments(self):
        data, index = selection((4, 8), 5)
        return [
            BadInput("Data must have a dimension, but is a scalar", (data[0, 0], index)),
            BadInput("Index must be 1-D", (data, index[None])),
            BadInput("Index must be int32 or int64, but is bool", (data, index.bool())),
        ]

    def bad_contents(self):
        data, zeroed = torch.ones(3, 8), t([[1.0], [0.0]]).expand(2, 8)
        return [
            BadInput(f"Index[1] is {bad}, outside [0, 3)", (data, t([2, bad])), zeroed)
            for bad in (3, -1, 2**32)
        ]


def kept_rows(rows, counts, start=None, end=None, padded=False):
    """The (rank, expert) places of the rows that combine_shuffling keeps, in its order."""
    blocks, row = {}, 0
    for rank, of_rank in enumerate(counts.tolist()):
        row = rank * rows // len(counts) if padded else row
        for expert, size in enumerate(of_rank):
            blocks[expert, rank], row = range(row, row + size), row + size
    keys = itertools.product(range(counts.shape[1])[start:end], range(len(counts)))
    return t([row for key in keys for row in blocks[key]], dtype=torch.int64)


def plain_combine(tokens, counts, start=None, end=None, padded=False):
    totals = counts.sum(0)[start:end]
    kept = tokens[kept_rows(len(tokens), counts, start, end, padded)]
    rows = torch.cat([kept, torch.zeros_like(tokens[len(kept) :])])
    return rows, torch.cat([totals, totals.sum()[None]]).to(counts.dtype)


def plain_split(tokens, counts, start=None, end=None, padded=False, zeros=False):
    places = kept_rows(len(tokens), counts, start, end, padded)
    return torch.zeros_like(tokens).index_put((places,), tokens[: len(places)])


def exchanged(ranks, experts, most, row, dtype=torch.float32):
    """Tokens and counts that leave no row over."""
    counts = torch.randint(most + 1, (ranks, experts), dtype=torch.int32)
    return values((int(counts.sum()), *row), dtype), counts


def with_gaps(ranks, experts, most, row, start, end, padded, dtype=torch.float32):
    _, counts = exchanged(ranks, experts, most, ())
    rows = ranks * int(counts.sum(1).max()) if padded else int(counts.sum()) + 3
    return values((rows, *row), dtype), counts, start, end, padded


WHOLE = {
    "plain": lambda: exchanged(3, 4, 5, (24,)),
    "padded-and-full": lambda: (values((10, 8)), t([[2, 3], [5, 0]]), 0, 2, True),
    "bfloat": lambda: exchanged(4, 8, 3, (2880,), torch.bfloat16),
    "odd-bytes": lambda: exchanged(2, 3, 9, (3, 5), torch.int8),
    "many-blocks": lambda: exchanged(8, 256, 2, ()),
    "one-rank": lambda: exchanged(1, 5, 4, (7,), torch.float16),
    "no-tokens": lambda: exchanged(2, 4, 0, (8,)),
    "no-experts": lambda: exchanged(2, 0, 0, (8,)),
    "no-columns": lambda: exchanged(2, 4, 3, (0,)),
}
GAPS = {
    "range": lambda: with_gaps(3, 6, 4, (24,), 2, 5, False),
    "padded": lambda: with_gaps(4, 3, 4, (9,), None, None, True),
    "padded-range": lambda: with_gaps(8, 128, 2, (8,), 16, 32, True, torch.bfloat16),
    "empty-range": lambda: with_gaps(2, 3, 4, (8,), 1, 1, None),
}


class Shuffle(Conformance):
    package = moe_gather
    index_arguments = (1,)
    compare = staticmethod(assert_same_bits)

    def bad_arguments(self):
        tokens, counts = values((7, 8)), t([[2, 1], [3, 1]])
        return [
            BadInput("tokens must have a dimension", (tokens[0, 0], counts)),
            BadInput("token_counts must be 2-D", (tokens, counts[0])),
            BadInput("token_counts must be int32 or int64", (tokens, counts.float())),
            BadInput("token_counts must have a rank, but has shape [0, 2]", (tokens, counts[:0])),
            BadInput("expert_start and expert_end are 1 and 3", (tokens, counts, 1, 3)),
            BadInput("7 padded tokens do not divide among 2 ranks", (tokens, counts, 0, 2, True)),
        ]

    def bad_contents(self):
        tokens = torch.ones(6, 8)
        return [
            BadInput(message, (tokens, t(counts), 0, 2, padded), self.zeros(tokens))
            for message, counts, padded in [
                ("element 2 of token_counts is negative: -1", [[1, 1], [-1, 9]], False),
                ("token_counts adds up to more than the 6 rows", [[2, 2], [2, 1]], False),
                ("token_counts adds up to more than the 6", [[2**62] * 2] * 2, False),
                ("token_counts[1] adds up to more than a rank's 3 rows", [[0, 1], [2, 2]], True),
            ]
        ]


class TestCombineShuffling(Shuffle):
    name = "combine_shuffling"
    reference = staticmethod(plain_combine)

    def samples(self):
        return WHOLE | GAPS

    def draw(self, draw):
        ranks, experts, most, width = (draw(st.integers(1, high)) for high in (6, 40, 5, 90))
        return exchanged(ranks, experts, most, (width,), draw(st.sampled_from(DTYPES)))

    def zeros(self, tokens):
        return torch.zeros_like(tokens), t([0, 0, 0])


class TestSplitShuffling(Shuffle):
    name = "split_shuffling"
    reference = staticmethod(plain_split)
    zeros = staticmethod(torch.zeros_like)

    def samples(self):
        return GAPS | WHOLE

    def draw(self, draw):
        ranks, experts, most, width = (draw(st.integers(1, high)) for high in (6, 40, 5, 90))
        start = draw(st.none() | st.integers(0, experts))
        end = draw(st.none() | st.integers(start or 0, experts))
        options = start, end, draw(st.booleans()), draw(st.sampled_from(DTYPES))
        return *with_gaps(ranks, experts, most, (width,), *options), draw(st.booleans())


def test_example(device):
    tokens, counts = torch.arange(8, device=device), t([[1, 2], [2, 1]], device=device)
    rows, totals = combine_shuffling(tokens, counts, is_padded=True)
    assert (rows[:6].tolist(), totals.tolist()) == ([0, 4, 5, 1, 2, 6], [3, 3, 6])
    back = split_shuffling(rows, counts, is_padded=True, init_with_zeros=True)
    assert back.tolist() == [0, 1, 2, 0, 4, 5, 6, 0]


@pytest.mark.parametrize("sample", GAPS)
def test_combine_with_rows_left_over(device, sample):
    tokens, *layout = GAPS[sample]()
    ours, *our_layout = to_device((tokens, *layout), device)
    rows, totals = combine_shuffling(ours.requires_grad_(), *our_layout)
    expected = plain_combine(tokens, *layout)
    kept = expected[1][-1]
    assert_same_bits((rows, totals), expected)

    seed = torch.randn_like(tokens)
    seed[kept:] = torch.nan
    assert_same_bits(torch.autograd.grad(rows, ours, seed.to(device)), plain_split(seed, *layout))


def test_shuffles_have_second_derivatives(device):
    tokens, *layout = to_device(with_gaps(2, 3, 2, (2,), 1, 3, True, torch.float64), device)
    assert torch.autograd.gradgradcheck(
        lambda x: split_shuffling(x, *layout, True).square(), tokens.requires_grad_()
    )


@pytest.mark.large
def test_more_than_2_31_elements(device):
    half, width = 2**17 + 2, 2**13
    tokens = torch.randint(99, (2 * half, 1), dtype=torch.int8, device=device).repeat(1, width)
    counts = t([[0, half], [half, 0]], device=device)
    swapped = tokens[:, 0].roll(half)
    assert torch.equal(combine_shuffling(tokens, counts)[0][:, -1], swapped)
    assert torch.equal(split_shuffling(tokens, counts)[:, -1], swapped)
    backwards = torch.arange(2 * half, device=device).flip(0)
    assert torch.equal(gather_along_first_dim(tokens, backwards)[:, -1], tokens[:, 0].flip(0))
