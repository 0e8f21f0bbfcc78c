"""Writing float rows into a quantized table."""

from typing import Any

import torch
from torch import Tensor

from ._runtime import check_errors, fake, ops
from .enums import SparseType
from .sizes import HEADER_BYTES

_CHUNK_VALUES = 2**22  # What is quantized at a time, which bounds the extra memory.


def store_rows(source: Tensor, row_type: SparseType, values: Tensor, header: Tensor | None) -> None:
    """Fill a table's two views. Raises OverflowError for finite values beyond fp16's range."""
    step = max(1, _CHUNK_VALUES // source.shape[1])
    for first in range(0, len(source), step):
        rows = slice(first, first + step)
        chunk = source[rows].detach()
        if header is None:
            floats = chunk.to(row_type.as_dtype()).contiguous()
            if floats.isinf().sum() > chunk.isinf().sum():
                raise OverflowError
            values[rows] = floats.view(torch.uint8)
            continue
        try:
            quantized = ops._int_nbit_quantize.default(chunk, row_type.bit_rate())
            check_errors()
        except RuntimeError as error:
            if "too large for its scale" in str(error):
                raise OverflowError from None
            raise
        values[rows], header[rows] = quantized[:, :-HEADER_BYTES], quantized[:, -HEADER_BYTES:]


@fake("_int_nbit_quantize")
def _quantized(values: Tensor, bit_rate: int) -> Any:
    width = values.shape[-1] * bit_rate // 8 + HEADER_BYTES
    return values.new_empty((*values.shape[:-1], width), dtype=torch.uint8)
