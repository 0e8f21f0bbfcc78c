"""FP8 quantizers."""

import math

import torch
from torch import Tensor

from ._runtime import call, fake, no_gradient, ops


def quantize_fp8_per_row(
    input: Tensor,
    bs: Tensor | None = None,
    scale_ub: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
    stochastic_rounding: bool = False,
) -> list[Tensor]:
    """Return `[q, scale]` with `input ≈ q * scale` along each row of the last dimension.

    `scale = max(min(amax, scale_ub) / MAX, 1 / (512 * MAX))`, where amax is the row's largest
    magnitude and MAX the largest FP8 value, and `q = input / scale`, rounded to nearest even and
    saturated. `q` has the shape of `input`; `scale` is fp32 and flat. NaN does not count towards
    amax, and stays NaN.

    Args:
        input: fp32, fp16 or bf16, of any shape and strides.
        bs: a hint of how many rows matter. It is ignored: all rows are quantized.
        scale_ub: one float on the same device. It caps amax, not the scale.
        output_dtype: `torch.float8_e4m3fn` (the default) or `torch.float8_e5m2`.
        stochastic_rounding: must be False.
    """
    return call(
        ops.quantize_fp8_per_row.default, input, bs, scale_ub, output_dtype, stochastic_rounding
    )


@fake("quantize_fp8_per_row")
def _quantized(
    input: Tensor,
    bs: Tensor | None = None,
    scale_ub: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
    stochastic_rounding: bool = False,
) -> list[Tensor]:
    return [
        input.new_empty(input.shape, dtype=output_dtype or torch.float8_e4m3fn),
        input.new_empty((math.prod(input.shape[:-1]),), dtype=torch.float32),
    ]


no_gradient("quantize_fp8_per_row", "detach its input, or call it under torch.no_grad()")
