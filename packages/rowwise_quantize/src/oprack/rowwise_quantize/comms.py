"""The codec with which TorchRec shrinks the embeddings and gradients that ranks exchange."""

import os
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ._options import FLOATS, Options
from ._runtime import ops
from .affine import FloatToFused8BitRowwiseQuantized, Fused8BitRowwiseQuantizedToFloat
from .enums import RoundingMode, SparseType
from .hfp8 import (
    FloatToFP8RowwiseQuantized,
    FP8RowwiseQuantizedToFloat,
    HFP8QuantizedToFloat,
)
from .mx4 import fp32_to_mx4, mx4_to_float

_HALVES = (SparseType.FP16, SparseType.BF16)
_PRECISIONS = (*FLOATS, SparseType.FP8, SparseType.INT8, SparseType.MX4)
_UNSCALED_TYPE = 4, 15


@dataclass
class QuantizationContext:
    """How one exchange is cut into rows or groups. `create_context` makes it.

    Attributes:
        row_dim, mx_group_size: the values that share a scale, in INT8 or FP8, and in MX4.
        row_dim_quant: the bytes of a row, once `encode` has run.
        rounding_mode: of MX4.
        padded_dim_sum_per_rank: each rank's width, once `padded_size` has padded them.
    """

    row_dim: int = 32
    row_dim_quant: int = -1
    mx_group_size: int = 32
    rounding_mode: RoundingMode | None = RoundingMode.even
    padded_dim_sum_per_rank: list[int] | None = None


class QuantizedCommCodec:
    """Encodes a tensor for sending, and decodes what was received.

    Args:
        comm_precision: FP32, FP16, BF16, FP8, INT8 or MX4.
        loss_scale: for FP16 and BF16, a factor that is applied before encoding and taken out after
            decoding.
        row_dim: how many values share a scale in FP8 and MX4. INT8 always has 32. Without it FP8
            has no scale, and a value beyond ±1 is an error.
        is_fwd: False for gradients, which get a wider exponent.
        rounding_mode: of MX4.
        output_dtype: what FP8 with a `row_dim`, and MX4, decode to. All else decodes to FP32.
    """

    def __init__(
        self,
        comm_precision: SparseType,
        loss_scale: float | None = None,
        row_dim: int | None = None,
        is_fwd: bool = True,
        rounding_mode: RoundingMode | None = None,
        output_dtype: SparseType | None = None,
    ) -> None:
        options = Options(type(self))
        precision = options.choose("comm_precision", comm_precision, SparseType, _PRECISIONS)
        if loss_scale is not None and not 0 < loss_scale < float("inf"):
            options.invalid(f"loss_scale must be positive and finite, but is {loss_scale}")
        if loss_scale is not None and precision not in _HALVES:
            warnings.warn(f"{options.module}: {precision.name} takes no loss_scale", stacklevel=2)
        self._row_dim = row_dim if row_dim is not None and row_dim > 0 else -1
        self._comm_precision = precision  # TorchRec reads this.
        self._loss_scale = loss_scale if precision in _HALVES else None
        self._is_fwd = is_fwd
        self._rounding_mode = RoundingMode.even if rounding_mode is None else rounding_mode
        self._output_dtype = options.choose(
            "output_dtype", output_dtype or SparseType.FP32, SparseType, FLOATS
        )

    @property
    def quantized_dtype(self) -> torch.dtype:
        return self._comm_precision.as_dtype()

    def create_context(self) -> QuantizationContext:
        """Return a new context, to pass to all the calls of one exchange."""
        if self._comm_precision == SparseType.FP8:
            return QuantizationContext(self._row_dim)
        if self._comm_precision == SparseType.MX4:
            size = self._row_dim if self._row_dim > 0 else QuantizationContext.mx_group_size
            return QuantizationContext(size, mx_group_size=size, rounding_mode=self._rounding_mode)
        return QuantizationContext()

    def _precision(self, ctx: QuantizationContext | None) -> SparseType:
        """TorchRec gives no context where a collective adds the messages, which must be floats."""
        if ctx is None and self._comm_precision == SparseType.INT8:
            return SparseType.FP16 if self._is_fwd else SparseType.BF16
        return self._comm_precision

    def _row(self, ctx: QuantizationContext | None) -> tuple[int, int]:
        """The values that share a scale, and the bytes that they become; or zeros."""
        if self._comm_precision == SparseType.MX4:
            size = (ctx or self.create_context()).mx_group_size
            return size, size // 2 + 1
        if self._comm_precision in FLOATS or ctx is None or ctx.row_dim <= 0:
            return 0, 0
        return ctx.row_dim, -(-ctx.row_dim // 4) * 4 + 8

    def _rows_in(self, count: int, size: int) -> int:
        if count % size:
            Options(type(self)).invalid(
                f"{self._comm_precision.name} sends rows of {size} elements, but a message has "
                f"{count}; the embeddings' widths must be multiples of the row's"
            )
        return count // size

    def encode(self, input_tensor: Tensor, ctx: QuantizationContext | None = None) -> Tensor:
        """The formats with scales give flat bytes, and the others keep the shape.

        INT8 without a context gives 16-bit floats, which a reduce-scatter can add.
        """
        precision = self._precision(ctx)
        if precision == SparseType.FP32:
            return input_tensor
        if precision in _HALVES:
            dtype = precision.as_dtype()
            scaled = input_tensor.float()
            if self._loss_scale is not None:
                scaled = scaled * self._loss_scale
            return scaled.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
        size, row_bytes = self._row(ctx)
        if not size:
            return ops._encode_fp8_message.default(input_tensor)
        if precision == SparseType.MX4:
            mode = ctx.rounding_mode if ctx else self._rounding_mode
            return fp32_to_mx4(input_tensor, size, rounding_mode=mode).flatten()
        assert ctx is not None
        ctx.row_dim_quant = row_bytes
        rows = input_tensor.reshape(self._rows_in(input_tensor.numel(), size), size)
        if precision == SparseType.FP8:
            return FloatToFP8RowwiseQuantized(rows, self._is_fwd).flatten()
        if size % 4:  # Only a GPU's quantizer pads. A repeated value changes no scale.
            rows = functional.pad(rows, (0, -size % 4), mode="replicate")
        return FloatToFused8BitRowwiseQuantized(rows).flatten()

    def decode(self, input_tensor: Tensor, ctx: QuantizationContext | None = None) -> Tensor:
        """The inverse of `encode`."""
        precision = self._precision(ctx)
        if precision == SparseType.FP32:
            return input_tensor
        if precision in _HALVES:
            values = input_tensor.float()
            return values if self._loss_scale is None else values / self._loss_scale
        size, row_bytes = self._row(ctx)
        if not size:
            return HFP8QuantizedToFloat(input_tensor, *_UNSCALED_TYPE)
        rows = input_tensor.reshape(self._rows_in(input_tensor.numel(), row_bytes), row_bytes)
        if precision == SparseType.MX4:
            values = mx4_to_float(rows, size, output_dtype=self._output_dtype)
        elif precision == SparseType.FP8:
            values = FP8RowwiseQuantizedToFloat(rows, self._is_fwd, self._output_dtype.as_int())
        else:
            values = Fused8BitRowwiseQuantizedToFloat(rows)
        return values[:, :size].flatten()

    def calc_quantized_size(self, input_len: int, ctx: QuantizationContext | None = None) -> int:
        """How many elements `encode` makes of `input_len`, which must be whole rows or groups."""
        size, row_bytes = self._row(ctx)
        return self._rows_in(input_len, size) * row_bytes if size else input_len

    def padded_size(
        self,
        input_tensor: Tensor,
        dim_per_rank: list[int],
        my_rank: int,
        qcomm_ctx: QuantizationContext,
    ) -> tuple[int, int]:
        """Return the width to which this rank pads its embeddings, and how much of it is padding.

        MX4 pads to whole groups, and FP8 to rows if TORCHREC_ENABLE_FP8_ROWWISE_PADDING is 1.
        """
        if input_tensor.dim() == 1:
            return input_tensor.shape[0], 0
        size, _ = self._row(qcomm_ctx)
        pads = self._comm_precision == SparseType.MX4 or (
            self._comm_precision == SparseType.FP8
            and os.environ.get("TORCHREC_ENABLE_FP8_ROWWISE_PADDING") == "1"
        )
        if not (pads and size):
            return input_tensor.shape[1], 0
        padded = [-(-width // size) * size for width in dim_per_rank]
        qcomm_ctx.padded_dim_sum_per_rank = padded
        return padded[my_rank], padded[my_rank] - dim_per_rank[my_rank]
