import pytest
import torch
from hypothesis import strategies as st

from oprack import moe_gather
from oprack.moe_gather import gather_scale_dense_tokens, index_shuffling
from oprack.testing import FLOATS, BadInput, Conformance


def reference(scores, start=None, end=None, valid=None, top_k=1):
    tokens, experts = scores.shape
    start, end = start or 0, experts if end is None else end
    ranked = scores[: tokens if valid is None else int(valid)].detach().float()
    picks = ranked.sort(dim=1, descending=True, stable=True).indices[:, :top_k].flatten()
    chosen, pairs = picks.sort(stable=True)
    kept = (chosen >= start) & (chosen < end)
    counts = [*chosen[kept].bincount(minlength=experts).tolist(), tokens, int(kept.sum())]
    tail = torch.full((tokens * top_k - counts[-1],), -1)
    indices = chosen[kept] - start, pairs[kept] // top_k
    return torch.tensor(counts).int(), *(torch.cat([each, tail]).int() for each in indices)


def count(n):
    return torch.tensor([n], dtype=torch.int32)


def favouring(experts, tokens, total):
    scores = torch.rand(tokens, total)
    scores[:, experts] += 1
    return scores


class TestIndexShuffling(Conformance):
    package = moe_gather
    name = "index_shuffling"
    index_arguments = (3,)
    reference = staticmethod(reference)

    def samples(self):
        def routed(tokens, experts, k, dtype=torch.float32):
            return lambda: (torch.randn(tokens, experts).to(dtype), None, None, None, k)

        return {
            "range-and-valid-count": lambda: (torch.randn(70, 12), 3, 9, count(61), 3),
            "defaults": lambda: (torch.randn(64, 128).bfloat16(),),
            "few-pairs": lambda: (torch.randn(16, 512), 100, 400, count(11), 8),
            "many-blocks": routed(1500, 128, 8, torch.bfloat16),
            "256-experts": routed(100, 256, 8, torch.float16),
            "320-experts": routed(50, 320, 4),
            "1024-experts": routed(40, 1024, 10, torch.bfloat16),
            "enough-experts-for-a-radix-sort": routed(3, 40_000, 2),
            "enough-pairs-for-chunks": routed(2100, 64, 64),
            "k-above-a-warp": lambda: (torch.randn(9, 50), None, None, count(4), 40),
            "one-expert": routed(5, 1, 1),
            "all-to-one-expert": lambda: (favouring([5], 3000, 16),),
            "all-tied": lambda: (torch.ones(33, 40), None, None, None, 5),
            "empty-range": lambda: (torch.randn(9, 4), 2, 2, None, 2),
            "none-valid": lambda: (torch.randn(9, 4), None, None, count(0), 2),
            "valid-count-above-all": lambda: (torch.randn(9, 4), None, 3, count(99), 2),
            "no-tokens": routed(0, 16, 2),
        }

    def draw(self, draw):
        tokens, experts = draw(st.integers(0, 90)), draw(st.integers(1, 40) | st.integers(1, 700))
        levels = draw(st.sampled_from([2, 10, 1000]))
        scores = torch.randint(-levels, levels, (tokens, experts)).to(draw(st.sampled_from(FLOATS)))
        start = draw(st.none() | st.integers(0, experts))
        end = draw(st.none() | st.integers(start or 0, experts))
        valid = draw(st.none() | st.integers(0, 100).map(count))
        return scores, start, end, valid, draw(st.integers(1, min(experts, 12)))

    def bad_arguments(self):
        s = torch.ones(3, 4)
        return [
            BadInput("routing_scores must be 2-D", (s[0],)),
            BadInput("routing_scores must be float32, float16 or bfloat16", (s.int(),)),
            BadInput("top_k is 5, but there are 4 experts", (s, None, None, None, 5)),
            BadInput("top_k is 0", (s, None, None, None, 0)),
            BadInput("expert_index_start and expert_index_end are 3 and 2", (s, 3, 2)),
            BadInput("are 0 and 5, which is no range of the 4 experts", (s, None, 5)),
            BadInput("are -1 and 4", (s, -1)),
            BadInput("valid_token_count must have one element", (s, None, None, s.int())),
        ]

    def bad_contents(self):
        s = torch.ones(3, 4)
        nothing = reference(s, valid=0)
        return [BadInput("valid_token_count is -1", (s, None, None, count(-1)), nothing)]


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_is_highest_and_the_zeros_tie(device, dtype):
    nan, inf = torch.nan, torch.inf
    scores = [
        [1, inf, nan, -nan],
        [-1, -0.0, 0.0, -inf],
        [-inf, -inf, -inf, -inf],
        [-3, -2, -4, -1],
    ]
    counts, experts, tokens = index_shuffling(torch.tensor(scores, dtype=dtype, device=device))
    assert counts.tolist() == [1, 1, 1, 1, 4, 4]
    assert (experts.tolist(), tokens.tolist()) == ([0, 1, 2, 3], [2, 1, 0, 3])


def test_the_results_feed_a_gather(device):
    x, scores = torch.randn(20, 8, device=device), torch.rand(20, 6, device=device)
    counts, experts, tokens = index_shuffling(scores, 2, 4, top_k=3)
    routed = gather_scale_dense_tokens(x, tokens, experts, scores[:, 2:4], counts[-1:])
    picked = torch.zeros_like(scores).scatter(1, scores.topk(3).indices, 1)
    expert, token = picked.T[2:4].nonzero().T
    assert torch.equal(routed[: int(counts[-1])], x[token] * scores[token, expert + 2, None])
    moe_gather.check_errors()


@pytest.mark.large
def test_more_than_2_31_scores(device):
    tokens, experts = 2**21 + 5, 1024
    scores = torch.zeros(tokens, experts, dtype=torch.bfloat16, device=device)
    scores[-1, 7] = 1
    counts, _, token_indices = index_shuffling(scores)
    assert counts[[0, 7]].tolist() == [tokens - 1, 1]
    assert torch.equal(token_indices, torch.arange(tokens, dtype=torch.int32, device=device))
