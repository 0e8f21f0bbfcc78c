"""The results' shapes, for the fake kernels."""

import torch
from torch import Tensor

from .enums import SparseType


def quantized_like(rows: Tensor, bits: int, scale_bytes: int, padding: int = 1) -> Tensor:
    code_bytes = (rows.shape[-1] // (8 // bits) + padding - 1) // padding * padding
    return rows.new_empty((*rows.shape[:-1], code_bytes + scale_bytes), dtype=torch.uint8)


def dequantized_like(rows: Tensor, bits: int, scale_bytes: int, output_dtype: int) -> Tensor:
    width = (rows.shape[-1] - scale_bytes) * (8 // bits)
    dtype = SparseType.from_int(output_dtype).as_dtype()
    return rows.new_empty((*rows.shape[:-1], width), dtype=dtype)
