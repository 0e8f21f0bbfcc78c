"""FP8, INT8 and INT4 quantizers, GEMMs and linear layers."""

from ._doctor import gemm_path as _gemm_path  # noqa: F401
from ._doctor import self_test
from ._runtime import build_info, check_errors
from .convert import dequantize_model, quantize_model
from .experts import fused_experts
from .gemm import (
    f8f8bf16,
    f8f8bf16_blockwise,
    f8f8bf16_cublas,
    f8f8bf16_groupwise,
    f8f8bf16_rowwise,
    f8f8bf16_rowwise_batched,
    f8f8bf16_rowwise_grouped_stacked,
    f8f8bf16_rowwise_out,
    f8f8bf16_tensorwise,
)
from .int4 import (
    bf16i4bf16_rowwise,
    dequantize_int4,
    f8i4bf16_rowwise,
    int4_row_quantize,
    int4_row_quantize_zp,
    pack_int4,
)
from .int8 import (
    i8i8bf16,
    i8i8bf16_dynamic,
    per_tensor_dynamic_quantize_i8,
    per_tensor_quantize_i8,
    silu_mul_quantize_i8,
)
from .linear import BlockFp8Linear, Fp8Linear, Int4Linear, Int8Linear
from .quantize import (
    get_fp8_per_tensor_scale,
    quantize_fp8_block,
    quantize_fp8_group,
    quantize_fp8_per_col,
    quantize_fp8_per_row,
    quantize_fp8_per_tensor,
    quantize_fp8_per_tensor_fixed_scale,
)
from .quantized_experts import QuantizedExperts

__all__ = [
    "BlockFp8Linear",
    "Fp8Linear",
    "Int4Linear",
    "Int8Linear",
    "QuantizedExperts",
    "bf16i4bf16_rowwise",
    "build_info",
    "check_errors",
    "dequantize_int4",
    "dequantize_model",
    "f8f8bf16",
    "f8f8bf16_blockwise",
    "f8f8bf16_cublas",
    "f8f8bf16_groupwise",
    "f8f8bf16_rowwise",
    "f8f8bf16_rowwise_batched",
    "f8f8bf16_rowwise_grouped_stacked",
    "f8f8bf16_rowwise_out",
    "f8f8bf16_tensorwise",
    "f8i4bf16_rowwise",
    "fused_experts",
    "get_fp8_per_tensor_scale",
    "i8i8bf16",
    "i8i8bf16_dynamic",
    "int4_row_quantize",
    "int4_row_quantize_zp",
    "pack_int4",
    "per_tensor_dynamic_quantize_i8",
    "per_tensor_quantize_i8",
    "quantize_fp8_block",
    "quantize_fp8_group",
    "quantize_fp8_per_col",
    "quantize_fp8_per_row",
    "quantize_fp8_per_tensor",
    "quantize_fp8_per_tensor_fixed_scale",
    "quantize_model",
    "self_test",
    "silu_mul_quantize_i8",
]
