"""HFP8: a byte with a sign, an exponent and a mantissa, in which every code is finite."""

import torch
from torch import Tensor

from ._runtime import fake, ops
from ._shapes import dequantized_like, quantized_like


def FloatToHFP8Quantized(input: Tensor, ebits: int, exponent_bias: int, max_pos: float) -> Tensor:
    """Round each value of any float tensor to a byte with `ebits` of exponent, without a scale.

    Magnitudes above `max_pos` or the largest code become that, and so does NaN.
    """
    return ops.FloatToHFP8Quantized.default(input, ebits, exponent_bias, max_pos)


def HFP8QuantizedToFloat(input: Tensor, ebits: int, exponent_bias: int) -> Tensor:
    """The inverse of `FloatToHFP8Quantized`, in fp32."""
    return ops.HFP8QuantizedToFloat.default(input, ebits, exponent_bias)


def FloatToFP8RowwiseQuantized(t: Tensor, forward: bool) -> Tensor:
    """Scale each row of [..., D] to the range of HFP8, and return it as uint8.

    A row is its codes, padded with zeros to a multiple of 4, then the fp32 factor that it was
    multiplied by, and four bytes of zeros. The exponent has 4 bits if `forward`, and otherwise 5.
    """
    return ops.FloatToFP8RowwiseQuantized.default(t, forward)


def FP8RowwiseQuantizedToFloat(input: Tensor, forward: bool, output_dtype: int = 0) -> Tensor:
    """The inverse of `FloatToFP8RowwiseQuantized`. It keeps the padding."""
    return ops.FP8RowwiseQuantizedToFloat.default(input, forward, output_dtype)


@fake("FloatToHFP8Quantized")
@fake("_encode_fp8_message")
def _bytes(input: Tensor, *_: float) -> Tensor:
    return input.new_empty(input.shape, dtype=torch.uint8)


@fake("HFP8QuantizedToFloat")
def _floats(input: Tensor, *_: int) -> Tensor:
    return input.new_empty(input.shape, dtype=torch.float32)


@fake("FloatToFP8RowwiseQuantized")
def _to_rows(t: Tensor, forward: bool) -> Tensor:
    return quantized_like(t, 8, 8, padding=4)


@fake("FP8RowwiseQuantizedToFloat")
def _from_rows(input: Tensor, forward: bool, output_dtype: int = 0) -> Tensor:
    return dequantized_like(input, 8, 8, output_dtype)
