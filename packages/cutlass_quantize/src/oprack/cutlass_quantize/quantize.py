"""FP8 quantizers.

Each takes fp32, fp16 or bf16 of any shape and strides, and gives `q` in that shape, rounded to
nearest even and saturated, with fp32 scales such that `input ≈ q * scale`. amax is the largest
magnitude under a scale; NaN does not count towards it, and stays NaN. `scale_ub` is one positive
float on the same device, which caps amax, not the scale.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from ._gradients import not_differentiable
from ._runtime import call, fake, ops


def quantize_fp8_per_row(
    input: Tensor,
    bs: Tensor | None = None,
    scale_ub: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
    stochastic_rounding: bool = False,
) -> list[Tensor]:
    """Return `[q, scale]` with `input ≈ q * scale` along each row of the last dimension.

    `scale = max(min(amax, scale_ub) / MAX, 1 / (512 * MAX))`, where amax is the row's largest
    magnitude and MAX the largest FP8 value, and `q = input / scale`. `scale` is flat.

    Args:
        input: fp32, fp16 or bf16, of any shape and strides.
        bs: a hint of how many rows matter. It is ignored: all rows are quantized.
        scale_ub: caps amax.
        output_dtype: `torch.float8_e4m3fn` (the default) or `torch.float8_e5m2`.
        stochastic_rounding: must be False.
    """
    return call(
        ops.quantize_fp8_per_row.default, input, bs, scale_ub, output_dtype, stochastic_rounding
    )


def quantize_fp8_per_tensor(
    input: Tensor,
    bs: Tensor | None = None,
    scale_ub: Tensor | None = None,
    stochastic_rounding: bool = False,
) -> list[Tensor]:
    """Return `[q, scale]` as `quantize_fp8_per_row` does, but in e4m3 with one 0-dim scale.

    Args:
        input: fp32, fp16 or bf16.
        bs: one integer on the same device. amax is over the first `bs` rows of the last dimension;
            all rows are cast.
        scale_ub: caps amax.
        stochastic_rounding: must be False.
    """
    return call(ops.quantize_fp8_per_tensor.default, input, bs, scale_ub, stochastic_rounding)


def quantize_fp8_per_col(
    input: Tensor, bs: Tensor | None = None, scale_ub: Tensor | None = None
) -> list[Tensor]:
    """Return `[q, scale]` as `quantize_fp8_per_tensor` does, with a scale [K] for [..., K]."""
    return call(ops.quantize_fp8_per_col.default, input, bs, scale_ub)


def get_fp8_per_tensor_scale(
    input: Tensor, bs: Tensor | None = None, scale_ub: Tensor | None = None
) -> Tensor:
    """Return the scale of `quantize_fp8_per_tensor` in shape [1], or [0] for an empty input.

    Here `bs` counts slices of the first dimension.
    """
    return call(ops.get_fp8_per_tensor_scale.default, input, bs, scale_ub)


def quantize_fp8_per_tensor_fixed_scale(
    input: Tensor, scale: Tensor, bs: Tensor | None = None, stochatic_rounding: bool = False
) -> Tensor:
    """Return `input / scale` in e4m3.

    Args:
        input: fp32, fp16 or bf16.
        scale: one float on the same device, neither zero nor NaN.
        bs: a hint of how many rows matter. It is ignored: all rows are cast.
        stochatic_rounding: must be False. The spelling is FBGEMM's.
    """
    return call(
        ops.quantize_fp8_per_tensor_fixed_scale.default, input, scale, bs, stochatic_rounding
    )


def _moved(results: tuple[Tensor, Tensor], device: Device) -> tuple[Tensor, Tensor]:
    return results if device is None else (results[0].to(device), results[1].to(device))


def quantize_fp8_block(
    x: Tensor,
    block_m: int = 256,
    block_k: int = 256,
    scale_ub: Tensor | None = None,
    use_triton: bool = True,
    output_device: Device = None,
    k_major: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return `(q, scale)` in e4m3, with a scale for each block, for `f8f8bf16_blockwise`.

    `r = 448 / clamp(amax, 1e-12, scale_ub)`, `q = x * r` and `scale = 1 / r`.

    Args:
        x: [..., K], with M rows in all.
        block_m: rows in a block.
        block_k: columns in a block. The last blocks may be smaller.
        scale_ub: caps amax.
        use_triton: a hint, which is ignored. The op lacks this argument and the next.
        output_device: where to move the results.
        k_major: the scale is [⌈M / block_m⌉, ⌈K / block_k⌉], or if False the transpose of that.
    """
    results = call(ops.quantize_fp8_block.default, x, block_m, block_k, scale_ub, k_major)
    return _moved(results, output_device)


def quantize_fp8_group(
    x: Tensor,
    group_size: int = 128,
    scale_ub: Tensor | None = None,
    m_sizes: Tensor | None = None,
    k_major: bool = True,
    use_triton: bool = True,
    output_device: Device = None,
) -> tuple[Tensor, Tensor]:
    """Return `quantize_fp8_block` with blocks of one row by `group_size`.

    `f8f8bf16_groupwise` takes the scale that `k_major=False` gives. `m_sizes` must be None.
    """
    results = call(ops.quantize_fp8_group.default, x, group_size, scale_ub, m_sizes, k_major)
    return _moved(results, output_device)


def _with_scale(x: Tensor, *shape: int, dtype: torch.dtype | None = None) -> list[Tensor]:
    return [
        x.new_empty(x.shape, dtype=dtype or torch.float8_e4m3fn),
        x.new_empty(shape, dtype=torch.float32),
    ]


@fake("quantize_fp8_per_row")
def _by_row(
    input: Tensor,
    bs: Tensor | None = None,
    scale_ub: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
    *_: Any,
) -> list[Tensor]:
    return _with_scale(input, math.prod(input.shape[:-1]), dtype=output_dtype)


@fake("quantize_fp8_block")
def _by_block(
    x: Tensor, block_m: int = 256, block_k: int = 256, _: Any = None, k_major: bool = True
) -> tuple[Tensor, ...]:
    down = (math.prod(x.shape[:-1]) + block_m - 1) // block_m
    across = (x.shape[-1] + block_k - 1) // block_k
    return tuple(_with_scale(x, down, across) if k_major else _with_scale(x, across, down))


@fake("quantize_fp8_group")
def _by_group(
    x: Tensor, group_size: int = 128, _: Any = None, m_sizes: Any = None, k_major: bool = True
) -> tuple[Tensor, ...]:
    return _by_block(x, 1, group_size, None, k_major)


fake("quantize_fp8_per_tensor")(lambda input, *_: _with_scale(input))
fake("quantize_fp8_per_col")(lambda input, *_: _with_scale(input, input.shape[-1]))
fake("quantize_fp8_per_tensor_fixed_scale")(lambda input, *_: _with_scale(input)[0])
fake("get_fp8_per_tensor_scale")(lambda x, *_: _with_scale(x, torch.sym_min(x.numel(), 1))[1])
not_differentiable(
    "quantize_fp8_per_row",
    "quantize_fp8_per_tensor",
    "quantize_fp8_per_col",
    "get_fp8_per_tensor_scale",
    "quantize_fp8_per_tensor_fixed_scale",
    "quantize_fp8_block",
    "quantize_fp8_group",
)
