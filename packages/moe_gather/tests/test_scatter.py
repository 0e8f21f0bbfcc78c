import pytest
import torch
from hypothesis import strategies as st

from oprack import moe_gather
from oprack.moe_gather import scatter_add_along_first_dim, scatter_add_dense_tokens
from oprack.testing import FLOATS, INDICES, BadInput, Conformance, assert_same_bits, to_device

t = torch.tensor


def added(out, rows, indices, valid=None):
    """The exact bits: each token's rows are summed in order, and then added to it."""
    wide = torch.promote_types(out.dtype, torch.float32)
    count = len(indices) if valid is None else int(valid)
    sums = torch.zeros(out.shape, dtype=wide).index_add(0, indices[:count], rows[:count].to(wide))
    return (out.to(wide) + sums).to(out.dtype)


def scatter(tokens, width, pairs, dtype=torch.float32, index=torch.int32, among=None):
    indices = torch.randint(among or max(tokens, 1), (pairs,), dtype=index)
    return torch.randn(tokens, width).to(dtype), torch.randn(pairs, width).to(dtype), indices


def with_garbage_from(valid, out, rows, indices):
    rows[valid:], indices[valid:] = torch.nan, -7
    return out, rows, indices, t([valid], dtype=torch.int32)


SAMPLES = {
    "plain": lambda: scatter(9, 24, 20),
    "bfloat": lambda: scatter(16, 2880, 64, torch.bfloat16),
    "half": lambda: scatter(7, 1032, 7, torch.float16, torch.int64),
    "double": lambda: scatter(7, 6, 30, torch.float64),
    "odd-width": lambda: scatter(50, 333, 70, torch.bfloat16),
    "one-hot-token": lambda: scatter(40, 8, 3000, among=1),
    "many-blocks": lambda: scatter(17_000, 4, 9000),
    "most-pairs-to-search": lambda: scatter(3, 520, 512, torch.bfloat16),
    "wide-and-grouped": lambda: scatter(130, 1032, 513, torch.bfloat16),
    "many-chunks": lambda: scatter(3000, 2, 140_000),
    "too-many-tokens-to-count": lambda: scatter(40_000, 1, 500),
    "too-many-pairs-to-count": lambda: scatter(17_000, 2, 140_000),
    "no-pairs": lambda: scatter(5, 8, 0),
    "no-tokens": lambda: scatter(0, 8, 0),
    "no-columns": lambda: scatter(5, 0, 6),
}


class Scatter(Conformance):
    package = moe_gather
    differentiable = False
    mutated_arguments = (0,)
    reference = staticmethod(added)
    compare = staticmethod(assert_same_bits)

    def draw(self, draw):
        width = draw(st.integers(1, 70) | st.integers(1, 200).map(lambda n: 8 * n))
        tokens, pairs = draw(st.integers(1, 40) | st.just(300)), draw(st.integers(0, 900))
        return scatter(tokens, width, pairs, *(draw(st.sampled_from(c)) for c in (FLOATS, INDICES)))

    def bad_indices(self, name):
        return [
            BadInput(
                f"{name}[1] is {bad}, outside [0, {tokens})",
                (torch.zeros(tokens, 2), torch.ones(3, 2), t([0, bad, 0])),
                torch.zeros(tokens, 2).index_fill(0, t(0), 2),
            )
            for tokens, bad in [(3, 3), (3, -1), (3, 2**32), (40_000, -2)]
        ]


class TestScatterAddDenseTokens(Scatter):
    name = "scatter_add_dense_tokens"
    index_arguments = (2, 3)

    def samples(self):
        return {
            "valid-count": lambda: with_garbage_from(13, *scatter(9, 24, 20)),
            **SAMPLES,
            "valid-count-of-chunks": lambda: with_garbage_from(7001, *scatter(900, 1, 20_000)),
            "valid-count-of-many": lambda: with_garbage_from(99, *scatter(40_000, 1, 500)),
            "none-valid": lambda: with_garbage_from(0, *scatter(9, 8, 5)),
        }

    def bad_arguments(self):
        out, rows, i = scatter(4, 8, 5)
        return [
            BadInput("out_tokens must be 2-D", (out[0], rows, i)),
            BadInput(
                "out_tokens must be float32, float16, bfloat16 or float64", (out.int(), rows, i)
            ),
            BadInput("in_tokens must be float32, but is float16", (out, rows.half(), i)),
            BadInput("in_tokens has shape [5, 8], but there are 4 indices", (out, rows, i[1:])),
            BadInput("[5, 7], but there are 5 indices into rows of 8", (out, rows[:, 1:], i)),
            BadInput("token_indices must be int32 or int64", (out, rows, i.float())),
            BadInput("valid_token_count must have one element", (out, rows, i, i)),
        ]

    def bad_contents(self):
        out, rows, i = scatter(4, 8, 5)
        negative = BadInput("valid_token_count is -3", (out, rows, i, t([-3])), out)
        return [*self.bad_indices("token_indices"), negative]


class TestScatterAddAlongFirstDim(Scatter):
    name = "scatter_add_along_first_dim"
    index_arguments = (2,)

    def samples(self):
        return {name: SAMPLES[name] for name in ("plain", "bfloat", "double", "no-pairs")}

    def bad_arguments(self):
        out, rows, i = scatter(4, 8, 5)
        return [
            BadInput("Src must be 2-D", (out, rows[None], i)),
            BadInput("Index must be 1-D", (out, rows, i[None])),
            BadInput("Src must be float32, but is float64", (out, rows.double(), i)),
        ]

    def bad_contents(self):
        return self.bad_indices("Index")


def padded(ranks, counts, tokens, width, spare=0, dtype=torch.float32):
    pairs = sum(counts) + spare
    out, _, indices = scatter(tokens, width, pairs, dtype)
    indices[sum(counts) :] = -7
    return torch.randn(ranks, pairs, width).to(dtype), t(counts, dtype=torch.int32), indices, out


class TestScatterAddPaddedTokens(Scatter):
    name = "scatter_add_padded_tokens"
    index_arguments = (1, 2)
    mutated_arguments = (3,)

    def samples(self):
        return {
            "plain": lambda: padded(2, [3, 0, 4, 5], 6, 24),
            "empty-ranks-and-spare-pairs": lambda: padded(4, [0, 5, 0, 2], 6, 8, spare=3),
            "bfloat": lambda: padded(8, [2] * 32, 16, 2880, dtype=torch.bfloat16),
            "one-rank": lambda: padded(1, [3, 4], 5, 7),
            "1024-experts": lambda: padded(16, [1, 2] * 512, 700, 4),
            "too-many-tokens-to-count": lambda: padded(3, [9, 8, 7], 40_000, 1, spare=2),
            "no-pairs": lambda: padded(2, [0, 0], 5, 8),
            "no-experts": lambda: padded(2, [], 5, 8, spare=2),
        }

    def draw(self, draw):
        ranks = draw(st.integers(1, 5))
        counts = torch.randint(draw(st.integers(1, 9)), (ranks * draw(st.integers(1, 6)),)).tolist()
        sizes = [draw(st.integers(low, 40)) for low in (1, 1, 0)]
        return padded(ranks, counts, *sizes, draw(st.sampled_from(FLOATS)))

    def reference(self, rows, counts, indices, out):
        experts = torch.arange(len(counts)).repeat_interleave(counts)
        ranks = experts * len(rows) // max(len(counts), 1)
        return added(out, rows[ranks, torch.arange(len(ranks))], indices[: len(ranks)])

    def bad_arguments(self):
        rows, counts, i, out = padded(2, [3, 0, 4, 5], 6, 8)
        return [
            BadInput("in_tokens must be 3-D", (rows[0], counts, i, out)),
            BadInput("token_counts must be 1-D", (rows, counts[None], i, out)),
            BadInput(
                "3 experts of token_counts do not divide among the 2", (rows, counts[1:], i, out)
            ),
            BadInput("do not divide among the 0 ranks", (rows[:0], counts, i, out)),
            BadInput(
                "in_tokens has shape [2, 12, 8], but there are 11", (rows, counts, i[1:], out)
            ),
        ]

    def bad_contents(self):
        rows, out = torch.ones(2, 3, 4), torch.zeros(2, 4)
        return [
            BadInput(message, (rows, t(counts), t(indices), out), out + t(sums)[:, None])
            for message, counts, indices, sums in [
                ("element 1 of token_counts is negative: -1", [2, -1], [0, 1, 1], [0, 0]),
                ("token_counts adds up to more than the 3 rows", [2, 2], [0, 1, 1], [0, 0]),
                ("token_counts adds up to more than the 3", [2**63 - 1] * 2, [0, 1, 1], [0, 0]),
                ("token_indices[2] is 2, outside [0, 2)", [2, 1], [1, 1, 2], [0, 2]),
            ]
        ]


@pytest.mark.parametrize("bad", [-1, 2**32 + 1])
@pytest.mark.parametrize(("tokens", "pairs"), [(2, 500), (600, 900), (600, 20_000), (40_000, 900)])
def test_every_way_of_grouping_finds_a_bad_index(device, tokens, pairs, bad):
    out, rows, index = scatter(tokens, 4, pairs, torch.float64, torch.int64)
    index[-1] = bad
    moved = to_device((out, rows, index), device)
    with pytest.raises(RuntimeError, match=rf"Index\[{pairs - 1}\] is {bad}, outside"):
        scatter_add_along_first_dim(*moved)
        moe_gather.check_errors()
    if device == "cuda":
        torch.testing.assert_close(moved[0].cpu(), added(out, rows[:-1], index[:-1]))


def test_sums_are_rounded_once_and_other_rows_keep_their_bits(device):
    out = t([[256.0], [-0.0]], dtype=torch.bfloat16, device=device)
    scatter_add_dense_tokens(out, out.new_ones(4, 1), out.new_zeros(4, dtype=torch.int32))
    assert_same_bits(out, t([[260.0], [-0.0]], dtype=torch.bfloat16))


def test_the_source_may_overlap_the_destination(device):
    values, index = torch.randn(300, 8), torch.randperm(200)
    shared = values.to(device, copy=True)
    scatter_add_along_first_dim(shared[:200], shared[100:], index.to(device))
    assert_same_bits(shared[:200], added(values[:200], values[100:], index))


@pytest.mark.parametrize("strides", [(0, 1), (8, 0), (4, 1), (1, 1)])
def test_a_destination_that_overlaps_itself_is_refused(device, strides):
    out, rows, index = to_device(scatter(4, 8, 5), device)
    with pytest.raises(RuntimeError, match="its elements may share memory"):
        scatter_add_along_first_dim(out.as_strided(out.shape, strides), rows, index)


@pytest.mark.parametrize(
    "add", [scatter_add_dense_tokens, torch.ops.oprack.scatter_add_dense_tokens]
)
def test_autograd_learns_of_the_change(device, add):
    out, rows, index = to_device(scatter(4, 8, 5), device)
    product = out * torch.ones_like(out, requires_grad=True)
    add(out, rows, index)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()

    base = torch.ones(2, 4, 8, device=device, requires_grad=True).clone()
    add(base[1], rows, index)
    with pytest.raises(RuntimeError, match="scatter_add_dense_tokens is not differentiable"):
        base.sum().backward()


@pytest.mark.large
def test_more_than_2_31_elements(device):
    count, width = 2**18 + 3, 2**13
    rows = torch.rand(count, 1, device=device).bfloat16().repeat(1, width)
    out = torch.zeros_like(rows)
    scatter_add_dense_tokens(out, rows, torch.arange(count, device=device).flip(0))
    assert torch.equal(out[:, -1], rows[:, 0].flip(0))
