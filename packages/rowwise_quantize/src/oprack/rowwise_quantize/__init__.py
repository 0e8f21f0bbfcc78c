"""Row quantizers with FBGEMM's bytes, and quantized comms for TorchRec."""

from ._doctor import self_test
from ._runtime import build_info, check_errors
from .affine import (
    FloatOrHalfToFused8BitRowwiseQuantized,
    FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf,
    FloatToFused8BitRowwiseQuantized,
    FloatToFusedNBitRowwiseQuantizedSBHalf,
    Fused8BitRowwiseQuantizedToFloat,
    Fused8BitRowwiseQuantizedToFloatOrHalf,
    Fused8BitRowwiseQuantizedToHalf,
    FusedNBitRowwiseQuantizedSBHalfToFloat,
    FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf,
    FusedNBitRowwiseQuantizedSBHalfToHalf,
    HalfToFused8BitRowwiseQuantized,
    HalfToFusedNBitRowwiseQuantizedSBHalf,
)
from .comms import QuantizationContext, QuantizedCommCodec
from .enums import RoundingMode, SparseType
from .hfp8 import (
    FloatToFP8RowwiseQuantized,
    FloatToHFP8Quantized,
    FP8RowwiseQuantizedToFloat,
    HFP8QuantizedToFloat,
)
from .mx4 import fp32_to_mx4, mx4_to_float, mx4_to_fp32

__all__ = [
    "FP8RowwiseQuantizedToFloat",
    "FloatOrHalfToFused8BitRowwiseQuantized",
    "FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf",
    "FloatToFP8RowwiseQuantized",
    "FloatToFused8BitRowwiseQuantized",
    "FloatToFusedNBitRowwiseQuantizedSBHalf",
    "FloatToHFP8Quantized",
    "Fused8BitRowwiseQuantizedToFloat",
    "Fused8BitRowwiseQuantizedToFloatOrHalf",
    "Fused8BitRowwiseQuantizedToHalf",
    "FusedNBitRowwiseQuantizedSBHalfToFloat",
    "FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf",
    "FusedNBitRowwiseQuantizedSBHalfToHalf",
    "HFP8QuantizedToFloat",
    "HalfToFused8BitRowwiseQuantized",
    "HalfToFusedNBitRowwiseQuantizedSBHalf",
    "QuantizationContext",
    "QuantizedCommCodec",
    "RoundingMode",
    "SparseType",
    "build_info",
    "check_errors",
    "fp32_to_mx4",
    "mx4_to_float",
    "mx4_to_fp32",
    "self_test",
]
