"""How many bytes a table's row takes."""

from ._options import Options
from .enums import SparseType

ROW_TYPES = (SparseType.FP32, SparseType.FP16, SparseType.INT8, SparseType.INT4, SparseType.INT2)
HEADER_BYTES = 4


def unpadded_row_size_in_bytes(
    dim: int, weight_ty: SparseType, scale_bias_size_in_bytes: int = HEADER_BYTES
) -> int:
    """The bytes of `dim` values, and for an integer type of their scale and bias."""
    kind = Options(unpadded_row_size_in_bytes).choose("weight_ty", weight_ty, SparseType)
    return dim * kind.bit_rate() // 8 + (0 if kind.is_float() else scale_bias_size_in_bytes)


def rounded_row_size_in_bytes(
    dim: int,
    weight_ty: SparseType,
    row_alignment: int,
    scale_bias_size_in_bytes: int = HEADER_BYTES,
) -> int:
    """`unpadded_row_size_in_bytes`, rounded up to a multiple of `row_alignment`."""
    size = unpadded_row_size_in_bytes(dim, weight_ty, scale_bias_size_in_bytes)
    return size + -size % row_alignment
