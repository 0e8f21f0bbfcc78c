import pytest
import torch
from hypothesis import strategies as st
from moe_inputs import gate_and_up, valid_rows, with_zeros_up_to
from torch.nn.functional import silu

from oprack import moe_gather
from oprack.moe_gather import silu_mul
from oprack.testing import FLOATS, BadInput, Conformance, poisoned_allocations, to_device


class TestSiluMul(Conformance):
    package = moe_gather
    name = "silu_mul"
    index_arguments = (2,)

    def samples(self):
        return {
            "all-valid": lambda: (*gate_and_up(9, 24), torch.tensor([9], dtype=torch.int32)),
            "bfloat": lambda: gate_and_up(16, 2880, torch.bfloat16),
            "half": lambda: gate_and_up(7, 768, torch.float16),
            "odd-width": lambda: gate_and_up(50, 333, torch.bfloat16),
            "one-column": lambda: gate_and_up(300, 1),
            "no-rows": lambda: gate_and_up(0, 8),
            "no-columns": lambda: gate_and_up(5, 0),
        }

    def draw(self, draw):
        width = draw(st.integers(1, 70) | st.integers(1, 300).map(lambda n: 8 * n))
        return gate_and_up(draw(st.integers(0, 40)), width, draw(st.sampled_from(FLOATS)))

    def reference(self, x0, x1, valid=None):
        gate, up = valid_rows(valid, x0.double(), x1.double())
        return with_zeros_up_to(len(x0), silu(gate) * up).to(x0.dtype)

    def bad_arguments(self):
        x0, x1 = gate_and_up(4, 8)
        return [
            BadInput("x0 must be 2-D", (x0[0], x1[0])),
            BadInput("x0 must be float32, float16 or bfloat16", (x0.int(), x1.int())),
            BadInput("x1 must be float32, but is float16", (x0, x1.half())),
            BadInput("x1 has shape [3, 8], but x0 [4, 8]", (x0, x1[1:])),
            BadInput("valid_token_count must be int32 or int64", (x0, x1, x0[0, 0])),
        ]


@pytest.mark.parametrize("valid", [0, 7, 99])
def test_rows_past_the_valid_count_are_skipped(device, valid):
    both = torch.randn(12, 80, device=device)
    both[valid:] = torch.nan
    x0, x1 = both.requires_grad_().chunk(2, dim=1)
    with poisoned_allocations():
        out = silu_mul(x0, x1, torch.tensor([valid], device=device))
    expected = silu(x0[:valid]) * x1[:valid]
    torch.testing.assert_close(out[:valid], expected)
    assert not out[valid:].any()

    grad = torch.randn_like(out)
    grad[valid:] = torch.nan
    torch.testing.assert_close(
        torch.autograd.grad(out, both, grad), torch.autograd.grad(expected, both, grad[:valid])
    )


def test_extreme_gates(device):
    x0 = torch.tensor([[-3e38, -200, -88, 0, 88, 200, 3e38]], device=device, requires_grad=True)
    out = silu_mul(x0, torch.ones_like(x0))
    torch.testing.assert_close(out, x0.relu())
    out.sum().backward()
    torch.testing.assert_close(x0.grad.cpu(), torch.tensor([[0, 0, 0, 0.5, 1, 1, 1]]))


def test_the_whole_range_is_accurate(device):
    x0 = torch.linspace(-85, 90, 100_001)[None]
    out = silu_mul(*to_device((x0, torch.ones_like(x0)), device))
    torch.testing.assert_close(out.cpu(), silu(x0.double()).float(), rtol=1e-6, atol=0)


def test_nan_and_infinity_are_as_in_torch(device):
    x0 = torch.tensor([[torch.nan, torch.inf, -torch.inf]], device=device).repeat(1, 16)
    torch.testing.assert_close(silu_mul(x0, torch.ones_like(x0)), silu(x0), equal_nan=True)


def test_negative_valid_count_is_an_error(device):
    with pytest.raises(RuntimeError, match="silu_mul: valid_token_count is -2"):
        silu_mul(*to_device((*gate_and_up(5, 8), torch.tensor([-2])), device))
        moe_gather.check_errors()


@pytest.mark.large
def test_more_than_2_31_elements(device):
    x = torch.rand(2**18 + 3, 1, device=device).bfloat16().repeat(1, 2**13)
    torch.testing.assert_close(silu_mul(x, x)[:, -1], silu(x[:, 0]) * x[:, 0])
