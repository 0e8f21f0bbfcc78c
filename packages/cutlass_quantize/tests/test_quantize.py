import math

import pytest
import torch
from hypothesis import strategies as st

from oprack import cutlass_quantize
from oprack.cutlass_quantize import _native, quantize_fp8_per_row
from oprack.testing import FLOATS, BadInput, Conformance, assert_same_bits

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def rows(shape, dtype=torch.bfloat16):
    """Rows whose sizes differ by orders of magnitude."""
    return (torch.randn(shape) * 10 ** torch.empty((*shape[:-1], 1)).uniform_(-7, 3)).to(dtype)


def reference(input, bs=None, scale_ub=None, output_dtype=None):
    dtype = output_dtype or E4M3
    most = torch.tensor(torch.finfo(dtype).max)
    x = input.float().reshape(math.prod(input.shape[:-1]), input.shape[-1])
    amax = torch.nn.functional.pad(x.abs(), (0, 1)).amax(1)
    if scale_ub is not None:
        amax = torch.minimum(amax, scale_ub.float())
    scale = torch.maximum(amax / most, 1 / (512 * most))
    return [(x / scale[:, None]).clamp(-most, most).to(dtype).view(input.shape), scale]


class TestQuantizePerRow(Conformance):
    package = cutlass_quantize
    name = "quantize_fp8_per_row"
    differentiable = False
    reference = staticmethod(reference)
    compare = staticmethod(assert_same_bits)

    def samples(self):
        return {
            "capped": lambda: (rows((9, 64)), None, torch.tensor([1.5])),
            "3-D": lambda: (rows((2, 3, 1024)),),
            "e5m2": lambda: (rows((5, 512)), None, None, E5M2),
            "with-bs": lambda: (rows((4, 32)), torch.tensor([2])),
            "half": lambda: (rows((200, 8192), torch.float16),),
            "float": lambda: (rows((300, 2052), torch.float32),),
            "odd-width": lambda: (rows((7, 4099)),),
            "wide": lambda: (rows((3, 28672)),),
            "wider-than-registers": lambda: (rows((2, 100_000)),),
            "1-D": lambda: (rows((5,)),),
            "no-rows": lambda: (rows((0, 16)),),
            "no-columns": lambda: (rows((3, 0)),),
        }

    def draw(self, draw):
        width = draw(st.integers(1, 200) | st.integers(1, 1500).map(lambda n: 8 * n))
        x = rows((draw(st.integers(1, 150)), width), draw(st.sampled_from(FLOATS)))
        cap = draw(st.none() | st.floats(0.01, 100).map(lambda value: torch.tensor([value])))
        return x, None, cap, draw(st.sampled_from([None, E4M3, E5M2]))

    def bad_arguments(self):
        x = rows((2, 8))
        return [
            BadInput("input must be float32, float16 or bfloat16, but is int32", (x.int(),)),
            BadInput("input must have at least one dimension", (x[0, 0],)),
            BadInput("scale_ub must have one element, but has shape [8]", (x, None, x[0])),
            BadInput("or float8_e5m2, but is int8", (x, None, None, torch.int8)),
            BadInput("stochastic_rounding=True is not supported", (x, None, None, None, True)),
        ]


@pytest.mark.parametrize("fp8", [E4M3, E5M2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_finite_16_bit_value_rounds_as_a_division_does(device, dtype, fp8):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    values = values.nan_to_num(0, 0, 0)
    limits = torch.cat([torch.arange(128, 256) / 64, 10 ** torch.linspace(-9, 38, 40)])
    x = torch.where(values.abs() <= limits[:, None], values, 0)
    actual = quantize_fp8_per_row(x.to(device), output_dtype=fp8)
    assert_same_bits(actual, reference(x, output_dtype=fp8))


def test_zero_rows_nan_and_infinity(device):
    x = torch.zeros(3, 8, dtype=torch.bfloat16, device=device)
    x[1, :2] = torch.tensor([torch.nan, 2])
    x[2, :3] = torch.tensor([torch.inf, -torch.inf, 1])
    q, scale = quantize_fp8_per_row(x, scale_ub=torch.tensor([4.0], device=device))
    expected = torch.tensor([[0, 0, 0], [torch.nan, 448, 0], [448, -448, 112]])
    torch.testing.assert_close(q.float().cpu()[:, :3], expected, equal_nan=True)
    assert_same_bits(scale, torch.tensor([1 / 512, 2, 4]) / torch.tensor(448.0))

    q, scale = quantize_fp8_per_row(x[2])
    assert scale.item() == math.inf
    assert q.float().isnan().tolist() == [True, True] + [False] * 6


@pytest.mark.parametrize("count", [1, 10_000])
@pytest.mark.parametrize("vectors", [0, 1, 33, 128, 1024, 4096, 10**6])
def test_plan_holds_the_row_in_registers_where_a_block_can(count, vectors):
    plan = _native.plan_quantize(count, vectors)
    assert plan["threads"] <= 1024
    assert plan["threads"] % plan["threads_per_row"] == 0
    assert plan["threads_per_row"] * plan["held"] >= min(vectors, 4096)


@pytest.mark.large
def test_more_than_2_31_elements(device):
    block = rows((1025, 2**13))
    q, scale = quantize_fp8_per_row(block.to(device).repeat(256, 1))
    assert_same_bits([q[-1025:], scale[-1025:]], reference(block))
