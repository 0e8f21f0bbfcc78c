"""FP8 quantization and CUTLASS GEMMs."""

from ._doctor import self_test
from ._runtime import build_info, check_errors
from .gemm import f8f8bf16_rowwise
from .quantize import quantize_fp8_per_row

__all__ = ["build_info", "check_errors", "f8f8bf16_rowwise", "quantize_fp8_per_row", "self_test"]
