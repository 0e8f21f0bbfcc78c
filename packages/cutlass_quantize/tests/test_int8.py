import math

import gemm_cases as cases
import pytest
import torch
from gemm_cases import Gemm
from hypothesis import strategies as st

from oprack import cutlass_quantize
from oprack.cutlass_quantize import (
    i8i8bf16,
    per_tensor_dynamic_quantize_i8,
    per_tensor_quantize_i8,
    silu_mul_quantize_i8,
)
from oprack.testing import FLOATS, BadInput, Conformance, assert_same_bits

SHAPES = {
    "plain": ((9, 64), torch.bfloat16),
    "large": ((3, 100, 4096), torch.float16),
    "odd-size": ((4099,), torch.float32),
    "empty": ((0, 8), torch.bfloat16),
}


def quantized(x, scale):
    factor = 1 / (torch.as_tensor(scale).float() + 1e-8)
    return (x.float() * factor).nan_to_num(0).clamp(-128, 127).round().to(torch.int8)


class TestQuantize(Conformance):
    package = cutlass_quantize
    name = "per_tensor_quantize_i8"
    differentiable = False
    traced_samples = 1
    reference = staticmethod(quantized)
    compare = staticmethod(assert_same_bits)

    def arguments(self, shape, dtype):
        return torch.randn(shape).to(dtype), 0.02

    def samples(self):
        return {name: lambda s=shape: self.arguments(*s) for name, shape in SHAPES.items()}

    def draw(self, draw):
        shape = draw(st.integers(1, 100)), draw(st.integers(1, 50) | st.sampled_from([64, 2048]))
        return self.arguments(shape, draw(st.sampled_from(FLOATS)))

    def bad_arguments(self):
        x = torch.randn(8)
        return [
            BadInput("X must be float32, float16 or bfloat16, but is int32", (x.int(), 1.0)),
            BadInput("scale is 0, but must be a number other than zero", (x, 0.0)),
            BadInput("scale is nan, but", (x, math.nan)),
        ]


class TestDynamicQuantize(TestQuantize):
    name = "per_tensor_dynamic_quantize_i8"

    def arguments(self, shape, dtype):
        return (torch.randn(shape).to(dtype),)

    def reference(self, x):
        amax = torch.nn.functional.pad(
            x.float().abs().nan_to_num(0, math.inf).flatten(), (0, 1)
        ).max()
        scale = (amax / torch.tensor(127.0)).bfloat16()
        return quantized(x, scale), scale

    def bad_arguments(self):
        return [BadInput("X must be float32, float16 or bfloat16", (torch.arange(8),))]


class TestSiluMulQuantize(TestQuantize):
    name = "silu_mul_quantize_i8"

    def arguments(self, shape, dtype):
        return torch.randn(shape).to(dtype), *super().arguments(shape, dtype)

    def reference(self, x1, x2, scale):
        return quantized(torch.nn.functional.silu(x1.double()) * x2.double(), scale)

    def compare(self, actual, expected):
        """An fp32 exponential can tip a near tie."""
        differences = (actual.int() - expected.int()).abs()
        assert (differences <= 1).all()
        assert differences.sum() <= 1 + actual.numel() // 10_000

    def bad_arguments(self):
        x = torch.randn(2, 8)
        return [
            BadInput("X2 must be float32, but is float16", (x, x.half(), 1.0)),
            BadInput("X1 of shape [2, 8] and X2 of shape [8] must agree", (x, x[0], 1.0)),
            BadInput("scale is 0, but", (x, x, 0.0)),
        ]


def test_special_values(device):
    def on_device(*values):
        return torch.tensor(values, dtype=torch.bfloat16, device=device)

    x = on_device(math.nan, math.inf, -math.inf, 1e30, 0.5, 1.5, -2.5, 0)
    assert per_tensor_quantize_i8(x, 1.0).tolist() == [0, 127, -128, 127, 0, 2, -2, 0]
    gate = on_device(math.nan, math.inf, -1e30, 64)
    assert silu_mul_quantize_i8(gate, torch.ones_like(gate), 1.0).tolist() == [0, 127, 0, 64]
    for values, q, scale in [
        ((0, 0), [0, 0], 0),
        ((math.nan, -254, 6), [0, -127, 3], 2),
        ((math.inf, 1), [0, 0], math.inf),
    ]:
        assert [t.tolist() for t in per_tensor_dynamic_quantize_i8(on_device(*values))] == [
            q,
            scale,
        ]


class TestGemm(Gemm):
    name = "i8i8bf16"
    operands = staticmethod(cases.int8_operands)
    exact = staticmethod(cases.scaled)

    def bad_arguments(self):
        x, w, scale = self.operands((4,), 8, 16)
        return [
            BadInput("XQ must be int8, but is uint8", (x.byte(), w, scale)),
            BadInput("XQ of shape [4, 16] and WQ of shape [8, 15]", (x, w[:, 1:], scale)),
        ]


class TestDynamicGemm(TestGemm):
    name = "i8i8bf16_dynamic"

    def operands(self, leading, n, k):
        return *cases.int8_operands(leading, n, k)[:2], cases.scales().to(FLOATS[k % 3])


@pytest.mark.parametrize("k", [2**17 - 16, 2**17, 2**18])
def test_sums_do_not_overflow(device, k):
    x = torch.full((3, k), -128, dtype=torch.int8, device=device)
    cases.assert_within_an_ulp(i8i8bf16(x, x, 1.0).cpu(), torch.full((3, 3), 2.0**14 * k))


@pytest.mark.large
def test_more_than_2_31_elements(device):
    x = torch.zeros(2**18 + 8, 2**13, dtype=torch.bfloat16, device=device)
    x[-8:] = last = torch.randn(8, 2**13).bfloat16()
    q, scale = per_tensor_dynamic_quantize_i8(x)
    assert_same_bits([q[-8:], scale], TestDynamicQuantize().reference(last))
    gated = silu_mul_quantize_i8(x, x, 0.1)[-8:]
    assert_same_bits(gated, silu_mul_quantize_i8(x[-8:], x[-8:], 0.1))
    cases.assert_within_an_ulp(i8i8bf16(q[-8:], q, 1.0)[:, -8:], cases.scaled(q[-8:], q[-8:], 1.0))
