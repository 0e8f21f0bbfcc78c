import pytest
import torch
from hypothesis import strategies as st
from moe_inputs import gate_and_up, routed, valid_rows, with_zeros_up_to

from oprack import moe_gather
from oprack.moe_gather import _native, gather_scale_quant_dense_tokens, silu_mul_quant
from oprack.testing import (
    FLOATS,
    INDICES,
    BadInput,
    Conformance,
    assert_same_bits,
    poisoned_allocations,
    to_device,
)

t = torch.tensor
LIMITS = st.none() | st.sampled_from([0.01, 1.5, 1200.0]).map(lambda limit: t([limit]))
WIDTHS = st.integers(1, 70) | st.integers(1, 300).map(lambda n: 8 * n)


def quantized(rows, limit=None, count=None):
    """Zeros follow up to `count` rows."""
    amax = torch.nn.functional.pad(rows.detach().abs().nan_to_num(0, torch.inf), (0, 1)).amax(1)
    multipliers = t(448.0) / amax.clamp(max=torch.inf if limit is None else limit.item()).clamp(
        1e-12
    )
    values = (rows.detach() * multipliers[:, None]).clamp(-448, 448)
    values, scales = (with_zeros_up_to(count or len(rows), x) for x in (values, 1 / multipliers))
    return values.to(torch.float8_e4m3fn), scales


def plain_gather(x, tokens, experts, scores, limit=None, valid=None):
    i, e = valid_rows(valid, tokens, experts)
    return quantized(x.float()[i] * scores.float()[i, e, None], limit, len(tokens))


class TestGatherScaleQuant(Conformance):
    package = moe_gather
    name = "gather_scale_quant_dense_tokens"
    differentiable = False
    index_arguments = (1, 2, 5)
    reference = staticmethod(plain_gather)
    compare = staticmethod(assert_same_bits)

    def samples(self):
        return {
            "limit-and-count": lambda: (
                *routed(9, 24, 4, 20),
                t([0.7]),
                t([20], dtype=torch.int32),
            ),
            "bfloat": lambda: routed(16, 2880, 8, 64, torch.bfloat16),
            "half-with-fp32-scores": lambda: routed(7, 7168, 3, 7, torch.float16, torch.float32),
            "half-limit": lambda: (*routed(7, 16, 3, 7), t(0.5, dtype=torch.float16)),
            "odd-width": lambda: routed(50, 333, 5, 70, torch.bfloat16, index=torch.int64),
            "wider-than-a-block-holds": lambda: routed(3, 20_000, 2, 4, torch.bfloat16),
            "odd-and-wider": lambda: routed(3, 4099, 2, 4),
            "no-pairs": lambda: routed(5, 8, 2, 0),
            "no-tokens": lambda: routed(0, 8, 2, 0),
            "no-columns": lambda: routed(5, 0, 2, 6),
        }

    def draw(self, draw):
        tokens, experts, pairs = (draw(st.integers(low, 40)) for low in (1, 1, 0))
        dtypes = [draw(st.sampled_from(choices)) for choices in (FLOATS, FLOATS, INDICES)]
        x, *indices, scores = routed(tokens, draw(WIDTHS), experts, pairs, *dtypes)
        return x, *indices, scores - 0.5, draw(LIMITS)

    def bad_arguments(self):
        x, i, e, s = routed(4, 8, 3, 5)
        return [
            BadInput("x must be 2-D", (x[0], i, e, s)),
            BadInput("scale_ub must have one element, but has shape [8]", (x, i, e, s, x[0])),
            BadInput("scale_ub must be float32, float16 or bfloat16", (x, i, e, s, i[:1])),
        ]

    def bad_contents(self):
        x, scores, first = torch.ones(3, 8), torch.ones(3, 2), t([0, 0, 0])
        middle_zeroed = quantized(t([[1.0], [0.0], [1.0]]).expand(3, 8))
        return [
            BadInput("token_indices[1] is 3", (x, t([0, 3, 2]), first, scores), middle_zeroed),
            BadInput("expert_indices[1] is -1", (x, first, t([0, -1, 0]), scores), middle_zeroed),
            BadInput(
                "scale_ub is 0, but must be positive",
                (x, first, first, scores, t([0.0])),
                quantized(x),
            ),
        ]


class TestSiluMulQuant(Conformance):
    package = moe_gather
    name = "silu_mul_quant"
    differentiable = False
    index_arguments = (3,)

    def samples(self):
        return {
            "limit-and-count": lambda: (*gate_and_up(9, 24), t([2.0]), t([9], dtype=torch.int32)),
            "bfloat": lambda: gate_and_up(16, 2880, torch.bfloat16),
            "odd-width": lambda: gate_and_up(50, 333, torch.float16),
            "wider-than-a-block-holds": lambda: gate_and_up(3, 20_000, torch.bfloat16),
            "no-rows": lambda: gate_and_up(0, 8),
            "no-columns": lambda: gate_and_up(5, 0),
        }

    def draw(self, draw):
        rows, dtype = draw(st.integers(0, 40)), draw(st.sampled_from(FLOATS))
        return *gate_and_up(rows, draw(WIDTHS), dtype), draw(LIMITS)

    def reference(self, x0, x1, limit=None, valid=None):
        gate, up = valid_rows(valid, x0.double(), x1)
        return quantized((torch.nn.functional.silu(gate) * up).float(), limit, len(x0))

    def compare(self, actual, expected):
        if actual.dtype == torch.float32:
            return torch.testing.assert_close(actual, expected, rtol=2e-6, atol=0)
        # The last bits of the exponential tip a rare value to its neighbour.
        steps = (actual.view(torch.uint8).int() - expected.view(torch.uint8).int()).abs()
        assert (steps <= 1).all() and steps.sum() <= 1 + steps.numel() / 1000

    def bad_arguments(self):
        x0, x1 = gate_and_up(4, 8)
        return [
            BadInput("x1 has shape [3, 8], but x0 [4, 8]", (x0, x1[1:])),
            BadInput("scale_ub must have one element", (x0, x1, x0)),
        ]

    def bad_contents(self):
        x = torch.ones(3, 8)
        return [
            BadInput(f"scale_ub is {limit}, but must", (x, x, t([limit])), self.reference(x, x))
            for limit in (-1.5, torch.nan)
        ]


@pytest.mark.parametrize("valid", [1500, 1001, 0])
def test_tokens_too_large_for_the_cache_are_read_once(device, valid):
    x, tokens, experts, scores = routed(260, 2**13 + 4, 8, 1500)
    assert _native.plan_quantized_run(len(tokens), len(x), x[0].nbytes) == 6
    tokens[:40], tokens[valid:] = 17, -1
    arguments = to_device((x, tokens, experts, scores, t([1.0]), t([valid])), device)
    with poisoned_allocations():
        results = gather_scale_quant_dense_tokens(*arguments)
    assert not any(each[valid:].float().any() for each in results)
    expected = plain_gather(x, tokens[:valid], experts[:valid], scores, t(1.0))
    assert_same_bits([each[:valid] for each in results], expected)
    moe_gather.check_errors()


@pytest.mark.gpu
def test_bad_pairs_among_tokens_read_once_are_zeroed():
    x, tokens, experts, scores = routed(260, 2**13 + 4, 8, 1500)
    values, _ = plain_gather(x, tokens, experts, scores)
    tokens[5], experts[9] = 260, 8
    values.view(torch.uint8)[[5, 9]] = 0
    results = gather_scale_quant_dense_tokens(*to_device((x, tokens, experts, scores), "cuda"))
    with pytest.raises(RuntimeError, match="outside"):
        moe_gather.check_errors()
    assert_same_bits(results[0], values)


def test_zeros_nan_and_infinity(device):
    x = t([[0, 0], [torch.nan, -2], [torch.inf, 1]], device=device)
    tokens, ones = torch.arange(3, device=device), torch.ones(3, 1, device=device)

    def check(limit, expected_values, expected_scales):
        values, scales = gather_scale_quant_dense_tokens(x, tokens, tokens * 0, ones, limit)
        actual = values.float().cpu(), scales.cpu() * 448
        expected = t(expected_values), t(expected_scales)
        torch.testing.assert_close(actual, expected, equal_nan=True, rtol=1e-6, atol=0)

    check(None, [[0, 0], [torch.nan, -448], [torch.nan, 0]], [1e-12, 2, torch.inf])
    check(4 * ones[0], [[0, 0], [torch.nan, -448], [448, 112]], [1e-12, 2, 4])


@pytest.mark.parametrize("width", [40, 41, 20_000])
def test_rows_past_the_valid_count_are_zeros(device, width):
    x0, x1, valid = to_device((*gate_and_up(12, width), t([7])), device)
    x, tokens, experts, scores = to_device(routed(5, width, 4, 12), device)
    with poisoned_allocations():
        gated = silu_mul_quant(x0, x1, None, valid)
        gathered = gather_scale_quant_dense_tokens(x, tokens, experts, scores, None, valid)
    assert_same_bits([each[:7] for each in gated], silu_mul_quant(x0[:7], x1[:7]))
    expected = gather_scale_quant_dense_tokens(x, tokens[:7], experts[:7], scores)
    assert_same_bits([each[:7] for each in gathered], expected)
    assert not any(each[7:].float().any() for each in (*gated, *gathered))


@pytest.mark.large
def test_more_than_2_31_elements(device):
    count = 2**18 + 3
    x = torch.rand(count, 1, device=device).add(1).bfloat16().repeat(1, 2**13)
    tokens = torch.arange(count, device=device).flip(0)
    scores, first = torch.ones(count, 1, device=device), x[:, 0].float()
    for op, arguments, expected in [
        (gather_scale_quant_dense_tokens, (x, tokens, tokens * 0, scores), first.flip(0)),
        (silu_mul_quant, (x, x), first * first.sigmoid() * first),
    ]:
        values, scales = op(*arguments)
        torch.testing.assert_close(values[:, -1].float() * scales, expected)
