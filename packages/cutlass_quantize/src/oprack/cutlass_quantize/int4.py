"""INT4 weights: making them, and multiplying by them.

Packed weights are int8 [N, ⌈K / 2⌉]: values from -8 to 7 in two's complement, with the even column
in the low nibble. Each group of columns of a row has a scale and a zero, stored as [groups, N], and
`weight = q * scale + zero`. The ops take the group size to be `K / groups` unless it is given,
which it must be if the last group is partial.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._gradients import not_differentiable
from ._runtime import call, fake, ops

_LEAST_RANGE = 1e-6


def _groups(name: str, x: Tensor, group_size: int, partial_group: bool) -> Tensor:
    """[N, groups, group_size] in fp32. A partial group is filled up with its last value."""
    if x.dim() != 2 or not x.is_floating_point():
        raise ValueError(f"{name}: x must be 2-D floats, but is {x.dtype} {list(x.shape)}")
    if group_size < 1:
        raise ValueError(f"{name}: group_size must be positive, but is {group_size}")
    x = x.detach().float()
    if missing := -x.shape[1] % group_size:
        if not partial_group:
            raise ValueError(
                f"{name}: group_size {group_size} does not divide K = {x.shape[1]}; pass "
                "partial_group=True, and the same group_size to the op that reads the result"
            )
        x = torch.cat([x, x[:, -1:].expand(-1, missing)], dim=1)
    return x.unflatten(1, (x.shape[1] // group_size, group_size))


def _as_int4(values: Tensor, like: Tensor) -> Tensor:
    q = values.nan_to_num(0).clamp(-8, 7).to(torch.int8)
    return q.flatten(1)[:, : like.shape[1]].contiguous()


def _by_group(values: Tensor) -> Tensor:
    return values.squeeze(2).T.contiguous()


def int4_row_quantize_zp(
    x: Tensor, group_size: int = 128, *, partial_group: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `(q, scale, zero)` that spread each group of x [N, K] over all 16 values.

    With `low` and `high` its extremes, `scale = max(high - low, 1e-6) / 15`, `zero = low + 8 *
    scale` and `q = round((x - low) / scale) - 8`. `q` is unpacked int8; the others are fp32. A
    group with NaN or an infinity gets a scale that is not finite, so its row of a product is too.
    `partial_group` allows a `group_size` that does not divide K.
    """
    groups = _groups("int4_row_quantize_zp", x, group_size, partial_group)
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    # By a number, a GPU would multiply with the reciprocal, and differ from the CPU.
    scale = (high - low).clamp(min=_LEAST_RANGE) / groups.new_full((), 15)
    q = _as_int4(((groups - low) / scale).round() - 8, x)
    return q, _by_group(scale), _by_group(low + 8 * scale)


def int4_row_quantize(
    x: Tensor, group_size: int = 128, *, partial_group: bool = False
) -> tuple[Tensor, Tensor]:
    """Return `(q, scale)` as `int4_row_quantize_zp` does, for a zero of 0.

    `scale = max(amax, 1e-6) / 8` and `q = clamp(round(x / scale), -8, 7)`.
    """
    groups = _groups("int4_row_quantize", x, group_size, partial_group)
    scale = groups.abs().amax(2, keepdim=True).clamp(min=_LEAST_RANGE) / 8
    return _as_int4((groups / scale).round(), x), _by_group(scale)


def pack_int4(x: Tensor) -> Tensor:
    """Return the low 4 bits of int8 `x` [..., K], two to a byte. An odd K gets a zero added."""
    if x.dim() == 0 or x.dtype != torch.int8:
        raise ValueError(f"pack_int4: x must be rows of int8, but is {x.dtype} {list(x.shape)}")
    x = pad(x, (0, x.shape[-1] % 2))
    return (x[..., ::2] & 15 | x[..., 1::2] << 4).contiguous()


def dequantize_int4(
    W: Tensor,
    scale: Tensor,
    zero: Tensor,
    K: int | None = None,
    group_size: int | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Return packed weights as [N, K] in `dtype`, by default bf16. An odd K must be given."""
    return call(ops.dequantize_int4.default, W, scale, zero, K, group_size, dtype)


def bf16i4bf16_rowwise(
    X: Tensor,
    W: Tensor,
    w_scale_group: Tensor,
    w_zero_group: Tensor,
    bias: Tensor | None = None,
    group_size: int | None = None,
) -> Tensor:
    """Return `X @ weight.T + bias` as bf16 [M, N], with the weight rounded to bf16 first.

    Args:
        X: [..., K], with M rows in all. fp32 and fp16 are rounded to bf16.
        W: packed weights.
        w_scale_group: [groups, N] floats. bf16 is the quickest.
        w_zero_group: the same.
        bias: N floats.
        group_size: by default, `K / groups`.
    """
    return call(ops.bf16i4bf16_rowwise.default, X, W, w_scale_group, w_zero_group, bias, group_size)


def f8i4bf16_rowwise(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    w_zp: Tensor,
    group_size: int | None = None,
) -> Tensor:
    """Return `(XQ @ weight.T) * x_scale[:, None]` as bf16 [M, N], with the weight in e4m3.

    XQ is e4m3 [..., K], with M rows in all; the rest is as for `bf16i4bf16_rowwise`. Weights are
    rounded to e4m3, which has few values below 2^-6: scale small weights up, and `x_scale` down.
    Sums stay in the tensor cores' accumulator.
    """
    return call(ops.f8i4bf16_rowwise.default, XQ, WQ, x_scale, w_scale, w_zp, group_size)


@fake("dequantize_int4")
def _dequantized(
    W: Tensor,
    scale: Tensor,
    zero: Tensor,
    K: int | None = None,
    group_size: int | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    width = 2 * W.shape[1] if K is None else K
    return W.new_empty((W.shape[0], width), dtype=dtype or torch.bfloat16)


@fake("bf16i4bf16_rowwise")
@fake("f8i4bf16_rowwise")
def _product(X: Tensor, W: Tensor, *_: Any) -> Tensor:
    return X.new_empty((math.prod(X.shape[:-1]), W.shape[0]), dtype=torch.bfloat16)


not_differentiable("dequantize_int4", "bf16i4bf16_rowwise", "f8i4bf16_rowwise")
