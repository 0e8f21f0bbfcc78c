import math

import gemm_cases as cases
import pytest
import torch
from gemm_cases import E4M3, Gemm
from hypothesis import given
from hypothesis import strategies as st

from oprack import cutlass_quantize
from oprack.cutlass_quantize import (
    bf16i4bf16_rowwise,
    dequantize_int4,
    f8i4bf16_rowwise,
    int4_row_quantize,
    int4_row_quantize_zp,
    pack_int4,
)
from oprack.testing import FLOATS, BadInput, Conformance, assert_same_bits, to_device

GROUP_SIZES = st.sampled_from([32, 64, 128, 256, 1024]) | st.integers(1, 100)


class TestBf16Gemm(Gemm):
    name = "bf16i4bf16_rowwise"
    operands = staticmethod(cases.bf16_int4_operands)
    exact = staticmethod(cases.bf16_int4)

    def shapes(self):
        return {
            **super().shapes(),
            "groups-of-32": ((7,), 200, 544, 32),
            "float": ((70,), 136, 576, 64, torch.float32),
            "half": ((300,), 77, 1024, 256, torch.float16),
            "one-group": ((20,), 72, 600, 600),
            "odd-groups": ((20,), 72, 90, 45),
        }

    def draw(self, draw):
        m, n, k = cases.draw_sizes(draw)
        dtype, bias = draw(st.sampled_from(FLOATS)), draw(st.sampled_from([None, *FLOATS]))
        return self.operands((m,), n, k, draw(GROUP_SIZES), dtype, bias)

    def bad_arguments(self):
        x, w, scale, zero, *_ = self.operands((4,), 8, 320)
        return [
            BadInput("X must be float32, float16 or bfloat16", (x.int(), w, scale, zero)),
            BadInput("W must be int8 or uint8, but is int32", (x, w.int(), scale, zero)),
            BadInput("W must have 160 bytes a row for K = 320", (x, w[:, 1:], scale, zero)),
            BadInput("into equal groups; pass group_size", (x, w, scale, zero)),
            BadInput("w_scale_group must have shape [5, 8]", (x, w, scale, zero, None, 64)),
            BadInput("w_zero_group must have shape [3, 8]", (x, w, scale, zero.T, None, 128)),
            BadInput("group_size must be positive, but is 0", (x, w, scale, zero, None, 0)),
            BadInput("bias must have 8 elements", (x, w, scale, zero, x[0], 128)),
        ]


class TestFp8Gemm(TestBf16Gemm):
    name = "f8i4bf16_rowwise"
    operands = staticmethod(cases.fp8_int4_operands)
    exact = staticmethod(cases.fp8_int4)

    def draw(self, draw):
        m, n, k = cases.draw_sizes(draw)
        return self.operands((m,), n, k, draw(GROUP_SIZES), draw(st.sampled_from(FLOATS)))

    def bad_arguments(self):
        x, w, x_scale, scale, zero, _ = self.operands((4,), 8, 256)
        return [
            BadInput(
                "XQ must be float8_e4m3fn, but is float32", (x.float(), w, x_scale, scale, zero)
            ),
            BadInput("x_scale must have 4 elements", (x, w, scale, scale, zero)),
            BadInput("w_zp must have shape [2, 8]", (x, w, x_scale, scale, zero[:1])),
        ]


def real_weights(n, k, group_size, dtype):
    packed, scale, zero = cases.int4_weights(n, k, group_size)
    return packed, *(
        torch.randn(t.shape).mul(size).to(dtype) for t, size in ((scale, 30), (zero, 9))
    )


class TestDequantize(Conformance):
    package = cutlass_quantize
    name = "dequantize_int4"
    differentiable = False
    compare = staticmethod(assert_same_bits)

    def reference(self, packed, scale, zero, k=None, group_size=None, dtype=None):
        k = 2 * packed.shape[1] if k is None else k
        return cases.dequantized(packed, scale, zero, k, group_size).to(dtype or torch.bfloat16)

    def samples(self):
        return {
            "plain": lambda: real_weights(24, 256, 128, torch.bfloat16),
            "odd": lambda: (*real_weights(7, 77, 5, torch.float32), 77, 5, torch.float16),
            "partial": lambda: (
                *real_weights(300, 576, 128, torch.float16),
                576,
                128,
                torch.float32,
            ),
            "no-rows": lambda: real_weights(0, 64, 32, torch.float32),
            "no-columns": lambda: real_weights(3, 0, 32, torch.float32),
        }

    def draw(self, draw):
        (n, k), size = cases.draw_sizes(draw)[1:], draw(GROUP_SIZES)
        weights = real_weights(n, k, size, draw(st.sampled_from(FLOATS)))
        return *weights, k, size, draw(st.sampled_from(FLOATS))

    def bad_arguments(self):
        weights = real_weights(8, 64, 32, torch.float32)
        return [
            BadInput("K is -2, but must be from 0 to", (*weights, -2)),
            BadInput("or bfloat16, but is int8", (*weights, None, None, torch.int8)),
        ]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("group_size", [32, 128])
def test_gemms_round_weights_once_to_the_dtype_of_x(device, dtype, group_size):
    packed, scale, zero = real_weights(200, 256, group_size, dtype)
    weights = cases.dequantized(packed, scale, zero, 256).T
    picks, *on_device = to_device((torch.eye(256), packed, scale, zero), device)
    assert torch.equal(bf16i4bf16_rowwise(picks, *on_device).cpu(), weights.bfloat16())
    few = torch.cat([bf16i4bf16_rowwise(rows, *on_device) for rows in picks.split(13)])
    assert torch.equal(few.cpu(), weights.bfloat16())
    in_fp8 = f8i4bf16_rowwise(picks.to(E4M3), on_device[0], picks.sum(1), *on_device[1:])
    assert weights.abs().max() > 448
    assert torch.equal(in_fp8.cpu(), weights.clamp(-448, 448).to(E4M3).bfloat16())


def test_helpers_on_known_values(device):
    x = torch.tensor([[0, 15, 6.5, 7.5, 4, -8, 8, -1.5]], device=device)
    q, scale, zero = int4_row_quantize_zp(x, 4)
    assert q.tolist() == [[-8, 7, -2, 0, 3, -8, 7, -2]]
    torch.testing.assert_close(scale.cpu(), torch.tensor([[1], [16 / 15]]))
    torch.testing.assert_close(zero.cpu(), torch.tensor([[8], [8 / 15]]))
    q, scale = int4_row_quantize(x, 4)
    assert (q.tolist(), scale.tolist()) == ([[0, 7, 3, 4, 4, -8, 7, -2]], [[15 / 8], [1]])
    assert pack_int4(q[:, 3:]).view(torch.uint8).tolist() == [[0x44, 0x78, 0x0E]]


@given(st.integers(0, 9), st.integers(0, 300), GROUP_SIZES, st.sampled_from(FLOATS))
def test_helpers_come_back_within_half_a_step(device, n, k, size, dtype):
    x = (torch.randn(k, n) + 3).to(dtype).T
    results = int4_row_quantize_zp(x.to(device), size, partial_group=True)
    assert_same_bits(results, int4_row_quantize_zp(x, size, partial_group=True))
    q, scale, zero = results
    back = dequantize_int4(pack_int4(q), scale, zero, k, size, torch.float32).cpu()
    assert ((back - x).abs() <= cases.spread(scale.T.cpu(), 1, size, x.shape) / 2 + 1e-5).all()

    q, scale = to_device(int4_row_quantize(x.to(device), size, partial_group=True), "cpu")
    step = cases.spread(scale.T, 1, size, x.shape)
    assert ((q * step - x).abs() <= step * torch.where(q == 7, 1, 0.5) + 1e-5).all()


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_helpers_on_special_values(device, bad):
    x = torch.tensor([[0] * 32, [5] * 32, [1e6] + [1] * 31, [bad] + [1] * 31], device=device)
    q, scale, zero = int4_row_quantize_zp(x, 32)
    back = dequantize_int4(pack_int4(q), scale, zero, dtype=torch.float32)
    torch.testing.assert_close(back[:3], x[:3], rtol=0.1, atol=1e-6)
    product = bf16i4bf16_rowwise(x[1:2], pack_int4(q), scale, zero)
    assert product.isfinite().tolist() == [[True, True, True, False]]
    q, scale = int4_row_quantize(x, 32)
    assert q[:3, :2].tolist() == [[0, 0], [7, 7], [7, 0]]
    assert scale.isfinite().tolist() == [[True, True, True, False]]


def test_helpers_trace_and_give_no_gradient(device):
    def packed(x):
        q, scale, zero = int4_row_quantize_zp(x, 32)
        return pack_int4(q), scale, zero, *int4_row_quantize(x, 32)

    x = torch.randn(6, 64, device=device, requires_grad=True)
    compiled = torch.compile(packed, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_bits(compiled(x), packed(x))
    assert not any(result.requires_grad for result in packed(x))
    assert [t.shape for t in packed(x.to("meta"))] == [t.shape for t in packed(x)]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (
            int4_row_quantize_zp,
            (torch.ones(2, 192),),
            "does not divide K = 192; pass partial_group",
        ),
        (int4_row_quantize, (torch.ones(128),), "x must be 2-D floats"),
        (int4_row_quantize, (torch.ones(2, 8), 0), "group_size must be positive, but is 0"),
        (pack_int4, (torch.ones(2, 8),), "x must be rows of int8, but is torch.float32"),
    ],
)
def test_helpers_refuse(function, arguments, message):
    with pytest.raises(ValueError, match=f"{function.__name__}: .*{message}"):
        function(*arguments)


@pytest.mark.large
def test_more_than_2_31_elements(device):
    x, *weights = cases.bf16_int4_operands((3,), 1024, 2**13)[:4]
    packed, scale, zero = to_device(weights, device)
    many = packed.repeat(513, 1), scale.repeat(1, 513), zero.repeat(1, 513)
    assert_same_bits(dequantize_int4(*many)[-1024:], dequantize_int4(*weights))
    product = bf16i4bf16_rowwise(x.to(device), *many)
    cases.assert_within_an_ulp(product[:, -1024:].cpu(), cases.bf16_int4(x, *weights))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layers_ranges_beat_the_extremes_and_spare_columns_of_small_weights(device, dtype):
    plain = torch.nn.Linear(300, 2000, device=device, dtype=dtype)
    weight = plain.weight.detach().normal_()
    weight[:, 5] /= 10
    given, (q, scale, zero) = weight.clone(), int4_row_quantize_zp(weight, partial_group=True)
    extremes = dequantize_int4(pack_int4(q), scale, zero, group_size=128, dtype=torch.float32)
    found = cutlass_quantize.quantize_model(plain, "int4").dequantized_weight()
    ours, theirs = ((each - given).square() for each in (found, extremes))
    assert torch.equal(weight, given)
    assert ours[:, 128:].sum() < 0.9 * theirs[:, 128:].sum()
    assert ours[:, 5].sum() < 0.3 * theirs[:, 5].sum()
