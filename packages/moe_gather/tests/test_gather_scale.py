import pytest
import torch
from hypothesis import strategies as st
from moe_inputs import routed, valid_rows, with_zeros_up_to

from oprack import moe_gather
from oprack.moe_gather import gather_scale_dense_tokens
from oprack.testing import (
    FLOATS,
    INDICES,
    BadInput,
    Conformance,
    assert_same_bits,
    poisoned_allocations,
    to_device,
)


def reference(x, tokens, experts, scores, valid_token_count=None):
    t, e = valid_rows(valid_token_count, tokens, experts)
    products = x.double()[t] * scores.double()[t, e, None]
    return with_zeros_up_to(len(tokens), products).float().to(x.dtype)


class TestGatherScale(Conformance):
    package = moe_gather
    name = "gather_scale_dense_tokens"
    index_arguments = (1, 2, 4)
    reference = staticmethod(reference)

    def samples(self):
        return {
            "all-valid": lambda: (*routed(9, 24, 4, 20), torch.tensor([20], dtype=torch.int32)),
            "bfloat": lambda: routed(16, 2880, 8, 64, torch.bfloat16),
            "half-with-fp32-scores": lambda: routed(7, 1032, 3, 7, torch.float16, torch.float32),
            "odd-width": lambda: routed(50, 333, 5, 70, torch.bfloat16, index=torch.int64),
            "one-column": lambda: routed(300, 1, 2, 20_000),
            "many-chunks": lambda: routed(2000, 8, 7, 9000, torch.bfloat16),
            "no-pairs": lambda: routed(5, 8, 2, 0),
            "no-tokens": lambda: routed(0, 8, 2, 0),
            "no-columns": lambda: routed(5, 0, 2, 6),
        }

    def draw(self, draw):
        width = draw(st.integers(1, 70) | st.integers(1, 300).map(lambda n: 8 * n))
        tokens, experts, pairs = (draw(st.integers(low, 40)) for low in (1, 1, 0))
        dtypes = [draw(st.sampled_from(choices)) for choices in (FLOATS, FLOATS, INDICES)]
        return routed(tokens, width, experts, pairs, *dtypes)

    def compare(self, actual, expected):
        # Gradients are fp32 sums of up to thousands of terms near 1.
        tolerance = {"rtol": 1e-5, "atol": 5e-5} if actual.dtype == torch.float32 else {}
        torch.testing.assert_close(actual, expected, **tolerance)

    def bad_arguments(self):
        x, t, e, s = routed(4, 8, 3, 5)
        return [
            BadInput("x must be 2-D, but has shape [32]", (x.flatten(), t, e, s)),
            BadInput("x must be float32, float16 or bfloat16, but is int64", (x.long(), t, e, s)),
            BadInput("token_indices must be int32 or int64, but is float32", (x, t.float(), e, s)),
            BadInput("expert_indices has shape [4], but token_indices [5]", (x, t, e[1:], s)),
            BadInput("scores must have a row for each of the 4 tokens", (x, t, e, s[1:])),
            BadInput("valid_token_count must have one element, but has shape [5]", (x, t, e, s, t)),
        ]

    def bad_contents(self):
        x, scores, t = torch.ones(3, 8), torch.ones(3, 2), torch.tensor
        middle_zeroed = t([[1.0], [0.0], [1.0]]).expand(3, 8)
        return [
            BadInput(message, (x, t(tokens), t(experts), scores), middle_zeroed)
            for message, tokens, experts in [
                ("token_indices[1] is 3, outside [0, 3)", [0, 3, 2], [0, 1, 0]),
                ("token_indices[1] is 4294967296, outside", [0, 2**32, 2], [0, 1, 0]),
                ("expert_indices[1] is -1, outside [0, 2)", [0, 1, 2], [0, -1, 0]),
            ]
        ]


@pytest.mark.parametrize("dtype", FLOATS)
def test_product_is_rounded_once(device, dtype):
    arguments = routed(64, 512, 8, 128, dtype, torch.float32)
    assert_same_bits(
        gather_scale_dense_tokens(*to_device(arguments, device)), reference(*arguments)
    )


@pytest.mark.parametrize("valid", [0, 7, 12, 99])
def test_pairs_past_the_valid_count_are_skipped(device, valid):
    x, tokens, experts, scores = to_device(routed(5, 40, 3, 12), device)
    tokens[valid:], experts[valid:] = 10**9, -5
    inputs = (x.requires_grad_(), scores.requires_grad_())
    count = torch.tensor([valid], dtype=torch.int32, device=device)
    with poisoned_allocations():
        out = gather_scale_dense_tokens(x, tokens, experts, scores, count)
    expected = reference(x, tokens[:valid], experts[:valid], scores)
    torch.testing.assert_close(out[:valid], expected)
    assert not out[valid:].any()

    grad = torch.randn_like(out)
    grad[valid:] = torch.nan
    torch.testing.assert_close(
        torch.autograd.grad(out, inputs, grad), torch.autograd.grad(expected, inputs, grad[:valid])
    )
    moe_gather.check_errors()


@pytest.mark.gpu
def test_bad_pairs_add_nothing_to_the_gradients():
    x, tokens, experts, scores = to_device(routed(5, 40, 3, 12), "cuda")
    inputs, grad = (x.requires_grad_(), scores.requires_grad_()), torch.randn(12, 40, device="cuda")
    good = reference(x, tokens[2:], experts[2:], scores)
    tokens, experts = tokens.clone(), experts.clone()
    tokens[0], experts[1], grad[:2] = 5, -1, torch.nan
    with torch.no_grad():
        actual = torch.ops.oprack._gather_scale_backward(grad, x, tokens, experts, scores, None)
    with pytest.raises(RuntimeError, match=r"_indices.*outside"):
        moe_gather.check_errors()
    torch.testing.assert_close(actual, torch.autograd.grad(good, inputs, grad[2:]))


def test_negative_valid_count_is_an_error(device):
    arguments = to_device((*routed(5, 8, 3, 4), torch.tensor([-2])), device)
    with pytest.raises(RuntimeError, match="valid_token_count is -2"):
        gather_scale_dense_tokens(*arguments)
        moe_gather.check_errors()


def test_second_derivative_is_an_error(device):
    x, *rest = to_device(routed(5, 8, 3, 4), device)
    out = gather_scale_dense_tokens(x.requires_grad_(), *rest)
    (grad,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.sum().backward()


@pytest.mark.large
def test_more_than_2_31_elements(device):
    count, width = 2**18 + 3, 2**13
    x = torch.rand(count, 1, device=device).bfloat16().repeat(1, width).requires_grad_()
    tokens = torch.arange(count, dtype=torch.int32, device=device).flip(0)
    scores = torch.full((count, 1), 2.0, device=device)
    out = gather_scale_dense_tokens(x, tokens, torch.zeros_like(tokens), scores)
    assert torch.equal(out[:, -1], 2 * x[:, 0].flip(0))
    out.backward(out.detach())
    assert torch.equal(x.grad[:, -1], 4 * x[:, 0])
