"""HFP8 and MX4."""

import importlib

import pytest
import torch
from hypothesis import strategies as st
from row_formats import (
    DTYPES,
    ROWS,
    RowOp,
    draw_rows,
    fp8_row_values,
    fp8_rows,
    hfp8,
    hfp8_values,
    mx4_groups,
    mx4_values,
)

from oprack.rowwise_quantize import RoundingMode, SparseType, fp32_to_mx4, mx4_to_float, mx4_to_fp32
from oprack.testing import BadInput, assert_same_bits

TYPES = st.sampled_from([(4, 15, 0.9375), (5, 31, 0.875), (4, 7, 480.0), (2, 1, 3.0), (6, 20, 1e9)])
MODES = [mode for mode in RoundingMode if mode != RoundingMode.stochastic]
BYTES = torch.arange(256).byte()


def around_ties(ebits, bias):
    values = hfp8_values(ebits, bias).float()
    ties = (values[1:] + values[:-1]) / 2
    return torch.stack([values[1:], ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)])


class TestToHfp8(RowOp):
    name = "FloatToHFP8Quantized"

    def samples(self):
        return {
            **{name: lambda make=make: (make(), 4, 7, 2.5) for name, make in ROWS.items()},
            "ties": lambda: (around_ties(4, 15), 4, 15, 0.9375),
            "ties-without-mantissa": lambda: (around_ties(7, 60), 7, 60, 1e38),
            "odd": lambda: (torch.randn(1001), 5, 31, 1e3),
            "scalar": lambda: (torch.tensor(0.3), 1, 0, 1.0),
        }

    def draw(self, draw):
        kind = draw(TYPES)
        return around_ties(*kind[:2]) if draw(st.booleans()) else draw_rows(draw), *kind

    def for_fbgemm(self, input, *kind):
        return input.float(), *kind

    def reference(self, *arguments):
        return hfp8(*arguments)

    def bad_arguments(self):
        x = torch.ones(3)
        return [
            BadInput("ebits must be from 1 to 7, but is 8", (x, 8, 7, 1.0)),
            BadInput("exponent_bias must be from 0 to 120", (x, 4, -1, 1.0)),
            BadInput("max_pos must be positive", (x, 4, 7, 0.0)),
        ]


class TestFromHfp8(RowOp):
    name = "HFP8QuantizedToFloat"

    def samples(self):
        return {
            "all-codes": lambda: (BYTES.view(8, 32).clone(), 4, 15),
            "odd": lambda: (BYTES.repeat(300)[:-1], 7, 120),
            "empty": lambda: (BYTES[:0], 1, 0),
        }

    def draw(self, draw):
        return torch.randint(256, (3, draw(st.integers(0, 99)))).byte(), *draw(TYPES)[:2]

    def reference(self, input, ebits, exponent_bias):
        return hfp8_values(ebits, exponent_bias).float()[input.long()]

    def bad_arguments(self):
        return [BadInput("input must be uint8", (BYTES.int(), 4, 7))]


class TestToFp8Rows(RowOp):
    name = "FloatToFP8RowwiseQuantized"
    fbgemm_devices = ("cuda",)

    def samples(self):
        return {
            **{name: lambda make=make: (make(), True) for name, make in ROWS.items()},
            "backward": lambda: (ROWS["awkward"](), False),
            "padded": lambda: (torch.randn(50, 7), False),
        }

    def draw(self, draw):
        return draw_rows(draw), draw(st.booleans())

    def for_fbgemm(self, t, forward):
        """It leaves its padding uninitialized."""
        return t.repeat(1, 4), forward

    def reference(self, t, forward):
        return fp8_rows(t, forward)

    def bad_arguments(self):
        return [BadInput("t must be float32, float16 or bfloat16", (BYTES, True))]


class TestFromFp8Rows(RowOp):
    name = "FP8RowwiseQuantizedToFloat"
    fbgemm_devices = ("cuda",)

    def samples(self):
        return {
            name: lambda make=make: (fp8_rows(*make()), make()[1])
            for name, make in TestToFp8Rows().samples().items()
        }

    def draw(self, draw):
        forward = draw(st.booleans())
        return fp8_rows(draw_rows(draw), forward), forward, draw(st.sampled_from(list(DTYPES)))

    def reference(self, *arguments):
        return fp8_row_values(*arguments)

    def bad_arguments(self):
        return [BadInput("a row has at least 8 bytes", (BYTES[:4], True))]


class TestToMx4(RowOp):
    name = "_quantize_mx4"
    test_matches_fbgemm = None  # FBGEMM has only the functions.

    def samples(self):
        return {
            **{name: lambda make=make: (make(), 2) for name, make in ROWS.items()},
            **{mode.name: lambda m=mode: (torch.randn(99, 6), int(m)) for mode in MODES},
            "ties": lambda: (torch.arange(-24, 24.0)[None] / 4, 1),
            "largest": lambda: (torch.tensor([[3.4e38, 1e38]]), 4),
        }

    def draw(self, draw):
        return draw_rows(draw, 2), int(draw(st.sampled_from(MODES)))

    def reference(self, input, rounding_mode):
        return mx4_groups(input, rounding_mode)

    def bad_arguments(self):
        return [BadInput("rounding_mode must be nearest, floor, even or ceil", (BYTES.float(), 3))]


class TestFromMx4(RowOp):
    name = "_dequantize_mx4"
    test_matches_fbgemm = None

    def samples(self):
        return {
            name: lambda make=make: (mx4_groups(*make()), 0)
            for name, make in TestToMx4().samples().items()
        }

    def draw(self, draw):
        return mx4_groups(draw_rows(draw, 2), 2), draw(st.sampled_from(list(DTYPES)))

    def reference(self, input, output_dtype):
        return mx4_values(input, output_dtype)

    def bad_arguments(self):
        return [BadInput("a row has at least 1 bytes", (BYTES[:0], 0))]


def test_mx4_pads_the_last_dimension_to_whole_groups(device):
    x = torch.tensor([[1.0, -6, 0.5, 3, 8], [0, 0, 0, 0, -0.75]], device=device)
    packed = fp32_to_mx4(x, 4)
    assert packed.tolist() == [[0xF2, 0x51, 127, 0x06, 0, 128], [0, 0, 0, 0x0F, 0, 124]]
    assert torch.equal(mx4_to_fp32(packed, 4), torch.nn.functional.pad(x, (0, 3)))
    assert mx4_to_float(packed, 4, output_dtype=SparseType.BF16).dtype == torch.bfloat16
    assert mx4_to_fp32(fp32_to_mx4(x[:0])).shape == (0, 32)


def test_mx4_compiles(device):
    x, both = torch.randn(5, 40, device=device), lambda x: mx4_to_fp32(fp32_to_mx4(x))
    assert_same_bits(torch.compile(both, fullgraph=True, backend="aot_eager")(x), both(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stochastic_casting": True}, "stochastic rounding is not supported"),
        ({"rounding_mode": RoundingMode.stochastic}, "stochastic rounding is not supported"),
        ({"ebits": 3, "mbits": 0}, "ebits=3 with mbits=0 is not supported"),
        ({"group_size": 7}, "group_size must be positive and even, but is 7"),
    ],
)
def test_mx4_refuses_by_name(options, message):
    with pytest.raises((NotImplementedError, ValueError), match=f"fp32_to_mx4: {message}"):
        fp32_to_mx4(torch.ones(32), **options)


def test_truncated_mx4_is_refused():
    with pytest.raises(ValueError, match=r"a group has 17 bytes, but tensor has shape \[33\]"):
        mx4_to_float(fp32_to_mx4(torch.ones(64))[:-1])


@pytest.mark.fbgemm
@pytest.mark.parametrize("mode", MODES, ids=lambda mode: mode.name)
@pytest.mark.parametrize(("shape", "group"), [((999, 64), 32), ((3, 5, 40), 32), ((4000,), 16)])
def test_mx4_matches_fbgemm(mode, shape, group):
    theirs = importlib.import_module("fbgemm_gpu.quantize_utils")
    # The second has ties. FBGEMM rounds a largest magnitude of 1.75 times a power of 2 either way.
    ties = (8 * torch.randn(shape)).round() / 4
    for x in (torch.randn(shape) * 1e-3, ties.where(ties.abs().frexp()[0] != 0.875, 0)):
        packed = theirs.fp32_to_mx4(x, group, rounding_mode=int(mode))
        assert_same_bits(fp32_to_mx4(x, group, rounding_mode=mode), packed)
        assert torch.equal(mx4_to_fp32(packed, group), theirs.mx4_to_fp32(packed, group))
