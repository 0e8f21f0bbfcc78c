"""Rows whose codes stand for `code * scale + bias`, between the row's least and greatest value.

The quantizers take fp32, fp16 or bf16 of shape [..., D] under any of their names. An `output_dtype`
is 0 for fp32, 1 for fp16 or 5 for bf16, as `SparseType.as_int()` gives it.
"""

from torch import Tensor

from ._runtime import fake, ops
from ._shapes import dequantized_like, quantized_like


def FloatToFused8BitRowwiseQuantized(t: Tensor) -> Tensor:
    """Return uint8 [..., D + 8]: a byte for each value, then an fp32 scale and an fp32 bias.

    On a GPU the codes are padded with zeros to a multiple of 4, which the inverse decodes too.
    """
    return ops.FloatToFused8BitRowwiseQuantized.default(t)


def HalfToFused8BitRowwiseQuantized(t: Tensor) -> Tensor:
    """The same as `FloatToFused8BitRowwiseQuantized`."""
    return ops.HalfToFused8BitRowwiseQuantized.default(t)


def FloatOrHalfToFused8BitRowwiseQuantized(t: Tensor) -> Tensor:
    """The same as `FloatToFused8BitRowwiseQuantized`."""
    return ops.FloatOrHalfToFused8BitRowwiseQuantized.default(t)


def Fused8BitRowwiseQuantizedToFloat(input: Tensor) -> Tensor:
    """The inverse of `FloatToFused8BitRowwiseQuantized`, in fp32."""
    return ops.Fused8BitRowwiseQuantizedToFloat.default(input)


def Fused8BitRowwiseQuantizedToHalf(input: Tensor) -> Tensor:
    """The inverse of `FloatToFused8BitRowwiseQuantized`, in fp16."""
    return ops.Fused8BitRowwiseQuantizedToHalf.default(input)


def Fused8BitRowwiseQuantizedToFloatOrHalf(
    input: Tensor,
    output_dtype: int = 0,
    scale_bias_last: bool = True,
    quant_padding_float_type: bool = True,
) -> Tensor:
    """The inverse of `FloatToFused8BitRowwiseQuantized`, in any of the three dtypes.

    Args:
        scale_bias_last: False if the scale and bias come before the codes.
        quant_padding_float_type: False if they are fp16.
    """
    op = ops.Fused8BitRowwiseQuantizedToFloatOrHalf.default
    return op(input, output_dtype, scale_bias_last, quant_padding_float_type)


def FloatToFusedNBitRowwiseQuantizedSBHalf(input: Tensor, bit_rate: int) -> Tensor:
    """Return uint8 [..., D * bit_rate / 8 + 4]: the codes, then an fp16 scale and an fp16 bias.

    `bit_rate` is 8, 4 or 2, and a row must fill whole bytes. A byte's first value is in its lowest
    bits. A row whose scale or bias would exceed fp16's range is an error.
    """
    return ops.FloatToFusedNBitRowwiseQuantizedSBHalf.default(input, bit_rate)


def HalfToFusedNBitRowwiseQuantizedSBHalf(input: Tensor, bit_rate: int) -> Tensor:
    """The same as `FloatToFusedNBitRowwiseQuantizedSBHalf`."""
    return ops.HalfToFusedNBitRowwiseQuantizedSBHalf.default(input, bit_rate)


def FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(input: Tensor, bit_rate: int) -> Tensor:
    """The same as `FloatToFusedNBitRowwiseQuantizedSBHalf`."""
    return ops.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf.default(input, bit_rate)


def FusedNBitRowwiseQuantizedSBHalfToFloat(input: Tensor, bit_rate: int) -> Tensor:
    """The inverse of `FloatToFusedNBitRowwiseQuantizedSBHalf`, in fp32."""
    return ops.FusedNBitRowwiseQuantizedSBHalfToFloat.default(input, bit_rate)


def FusedNBitRowwiseQuantizedSBHalfToHalf(input: Tensor, bit_rate: int) -> Tensor:
    """The inverse of `FloatToFusedNBitRowwiseQuantizedSBHalf`, in fp16."""
    return ops.FusedNBitRowwiseQuantizedSBHalfToHalf.default(input, bit_rate)


def FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(
    input: Tensor, bit_rate: int, output_dtype: int = 0, scale_bias_last: bool = True
) -> Tensor:
    """The inverse of `FloatToFusedNBitRowwiseQuantizedSBHalf`, in any of the three dtypes.

    Without `scale_bias_last`, the scale and bias come before the codes, as in quantized tables.
    """
    op = ops.FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf.default
    return op(input, bit_rate, output_dtype, scale_bias_last)


@fake("FloatToFused8BitRowwiseQuantized")
@fake("HalfToFused8BitRowwiseQuantized")
@fake("FloatOrHalfToFused8BitRowwiseQuantized")
def _to_8bit(t: Tensor) -> Tensor:
    return quantized_like(t, 8, 8, padding=4 if t.is_cuda else 1)


@fake("Fused8BitRowwiseQuantizedToFloat")
@fake("Fused8BitRowwiseQuantizedToFloatOrHalf")
def _from_8bit(input: Tensor, output_dtype: int = 0, _: bool = True, fp32: bool = True) -> Tensor:
    return dequantized_like(input, 8, 8 if fp32 else 4, output_dtype)


@fake("FloatToFusedNBitRowwiseQuantizedSBHalf")
@fake("HalfToFusedNBitRowwiseQuantizedSBHalf")
@fake("FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf")
def _to_nbit(input: Tensor, bit_rate: int) -> Tensor:
    return quantized_like(input, bit_rate, 4)


@fake("FusedNBitRowwiseQuantizedSBHalfToFloat")
@fake("FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf")
def _from_nbit(input: Tensor, bit_rate: int, output_dtype: int = 0, _: bool = True) -> Tensor:
    return dequantized_like(input, bit_rate, 4, output_dtype)


fake("Fused8BitRowwiseQuantizedToHalf")(lambda input: _from_8bit(input, 1))
fake("FusedNBitRowwiseQuantizedSBHalfToHalf")(lambda input, bits: _from_nbit(input, bits, 1))
