import pytest
import torch
from hypothesis import strategies as st
from row_formats import DTYPES, ROWS, RowOp, affine_values, draw_rows, fused_8bit, nbit

from oprack import rowwise_quantize
from oprack.rowwise_quantize._native import plan_rows
from oprack.testing import BadInput, assert_same_bits

RATES = st.sampled_from([2, 4, 8])
OUTPUTS = st.sampled_from(list(DTYPES))
BYTES = torch.zeros(2, 12, dtype=torch.uint8)


def for_its_cpu(rows):
    return rows.float() if rows.dtype == torch.bfloat16 else rows


class TestTo8Bit(RowOp):
    name = "FloatOrHalfToFused8BitRowwiseQuantized"

    def samples(self):
        rows = ROWS | {"odd": lambda: torch.randn(50, 7), "one-column": lambda: torch.randn(5, 1)}
        return {name: lambda make=make: (make(),) for name, make in rows.items()}

    def draw(self, draw):
        return (draw_rows(draw),)

    def for_fbgemm(self, t):
        return (for_its_cpu(t),)

    def reference(self, t):
        return fused_8bit(t, "cpu" if self.on_meta else self.device)

    on_meta = False

    def check_accepted(self, arguments):
        self.on_meta = arguments[0].is_meta
        super().check_accepted(arguments)

    def bad_arguments(self):
        return [
            BadInput("t must be float32, float16 or bfloat16", (BYTES,)),
            BadInput("t must have a dimension", (torch.tensor(1.0),)),
        ]

    def bad_contents(self):
        rows = torch.tensor([[3e38, -3e38, 0, 0]])
        return [BadInput("row 0 is too large for its scale", (rows,), BYTES[:1])]


class TestFrom8Bit(RowOp):
    name = "Fused8BitRowwiseQuantizedToFloatOrHalf"

    def samples(self):
        odd = lambda: torch.randn(50, 7)  # noqa: E731
        return {
            **{name: lambda make=make: (fused_8bit(make(), "cpu"),) for name, make in ROWS.items()},
            "odd": lambda: (fused_8bit(odd(), "cpu"), 5),
            "scale-first": lambda: (fused_8bit(ROWS["rows"](), "cpu").roll(8, -1), 1, False),
            "fp16-scale": lambda: (nbit(odd(), 8).roll(4, -1), 0, False, False),
        }

    def draw(self, draw):
        return fused_8bit(draw_rows(draw), "cpu"), draw(OUTPUTS)

    def for_fbgemm(self, input, output_dtype):
        """It rounds ties to bf16 away from zero."""
        return input, output_dtype % 5

    def reference(self, input, output_dtype=0, last=True, fp32=True):
        return affine_values(input, 8, torch.float32 if fp32 else torch.float16, output_dtype, last)

    def bad_arguments(self):
        return [
            BadInput("input must be uint8", (BYTES.float(),)),
            BadInput("a row has at least 8 bytes", (BYTES[:, :7],)),
            BadInput("output_dtype must be 0 (FP32), 1 (FP16) or 5 (BF16), but is 2", (BYTES, 2)),
        ]


class TestToNBit(RowOp):
    name = "FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf"

    def samples(self):
        return {
            **{
                f"{name}-{bits}": lambda make=make, bits=bits: (make(), bits)
                for name, make in ROWS.items()
                for bits in ((4, 2, 8) if name in ("rows", "awkward", "wide") else (4,))
            },
            "three-bytes": lambda: (torch.randn(50, 6), 4),
            "odd": lambda: (torch.randn(50, 7), 8),
        }

    def draw(self, draw):
        bits = draw(RATES)
        return draw_rows(draw, 8 // bits), bits

    def for_fbgemm(self, input, bit_rate):
        return for_its_cpu(input).repeat(1, 2), bit_rate

    def reference(self, input, bit_rate):
        return nbit(input, bit_rate)

    def bad_arguments(self):
        return [
            BadInput("bit_rate must be 2, 4 or 8, but is 3", (torch.ones(2, 8), 3)),
            BadInput("a row must fill whole bytes of 4 values", (torch.ones(2, 6), 2)),
        ]

    def bad_contents(self):
        def case(*row):
            rows = torch.tensor([[0.0, 1, 2, 3], row])
            result = torch.cat([nbit(rows[:1], 2), BYTES[:1, :5]])
            return BadInput("row 1 is too large for its scale", (rows, 2), result)

        return [case(-7e4, 0, 0, 0), case(0, 2e5, 0, 0), case(7e4, 7e4, 7e4, 7e4)]


class TestFromNBit(RowOp):
    name = "FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf"

    def samples(self):
        return {
            **{
                name: lambda make=make: (nbit(*make()), make()[1])
                for name, make in TestToNBit().samples().items()
            },
            "scale-first": lambda: (nbit(ROWS["rows"](), 2).roll(4, -1), 2, 5, False),
        }

    def draw(self, draw):
        bits = draw(RATES)
        return nbit(draw_rows(draw, 8 // bits), bits), bits, draw(OUTPUTS)

    def for_fbgemm(self, input, bit_rate, output_dtype):
        return input, bit_rate, output_dtype % 5

    def reference(self, input, bit_rate, output_dtype=0, last=True):
        return affine_values(input, bit_rate, torch.float16, output_dtype, last)

    def bad_arguments(self):
        return [BadInput("a row has at least 4 bytes", (BYTES[:, :3], 4))]


@pytest.mark.parametrize(
    ("twin", "main", "options"),
    [
        ("FloatToFused8BitRowwiseQuantized", TestTo8Bit, ()),
        ("HalfToFused8BitRowwiseQuantized", TestTo8Bit, ()),
        ("Fused8BitRowwiseQuantizedToFloat", TestFrom8Bit, (0,)),
        ("Fused8BitRowwiseQuantizedToHalf", TestFrom8Bit, (1,)),
        ("FloatToFusedNBitRowwiseQuantizedSBHalf", TestToNBit, ()),
        ("HalfToFusedNBitRowwiseQuantizedSBHalf", TestToNBit, ()),
        ("FusedNBitRowwiseQuantizedSBHalfToFloat", TestFromNBit, (0,)),
        ("FusedNBitRowwiseQuantizedSBHalfToHalf", TestFromNBit, (1,)),
    ],
)
def test_a_twin_is_its_main_op(device, twin, main, options):
    rows, *rest = next(iter(main().samples().values()))()
    rows = rows.to(device)
    expected = main().op(rows, *rest, *options)
    assert_same_bits(getattr(rowwise_quantize, twin)(rows, *rest), expected)
    op = getattr(torch.ops.oprack, twin).default
    torch.library.opcheck(op, (rows, *rest), test_utils="test_faketensor")
    with pytest.raises(RuntimeError, match=f"^{twin}: "):
        op(rows.int(), *rest)


@pytest.mark.parametrize("size", [1, 1e-4, 1e-6, 1e-8, 1e-12, 1e-25])
def test_tiny_rows_such_as_gradients_keep_8_bits(device, size):
    rows = size * torch.rand(100, 32, device=device)
    codes = rowwise_quantize.FloatToFused8BitRowwiseQuantized(rows)
    decoded = rowwise_quantize.Fused8BitRowwiseQuantizedToFloat(codes)
    assert (decoded - rows).abs().max() <= size / 255


def test_a_plan_holds_a_row_of_up_to_512_values_with_few_idle_lanes():
    for width in range(1, 513):
        plan = plan_rows(width)
        held = 4 * plan["lanes"] * plan["slots"]
        assert width <= held < max(2 * width + 4, 9)


@pytest.mark.large
def test_more_than_2_31_elements(device):
    rows = torch.arange(256.0, device=device).half().repeat(2**23 + 1, 1)
    rows[-1] *= 2
    codes = rowwise_quantize.HalfToFusedNBitRowwiseQuantizedSBHalf(rows, 8)
    assert torch.equal(rowwise_quantize.FusedNBitRowwiseQuantizedSBHalfToHalf(codes, 8), rows)
