"""Products of two FP8 matrices.

Each is `XQ @ WQ.T` with its scales, rounded once to bf16. XQ is [..., K], with M rows in all, and
keeps its leading dimensions; WQ is [N, K]. Any M, N and K work. `use_fast_accum` keeps sums in
the tensor cores' accumulator, which has fewer bits than fp32.
"""

from typing import Any

import torch
from torch import Tensor

from ._gradients import ADVICE, not_differentiable
from ._runtime import call, define_op, fake, in_place, ops


def f8f8bf16_rowwise(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> Tensor:
    """Return `(XQ @ WQ.T) * x_scale[:, None] * w_scale + bias` in bf16, rounded once.

    Args:
        XQ: [..., K] in FP8. Its leading dimensions, M rows in all, are kept.
        WQ: [N, K] in FP8.
        x_scale: M floats, in any shape.
        w_scale: N floats, in any shape.
        bias: N floats.
        use_fast_accum: keep sums in the tensor cores' accumulator, which has fewer bits than fp32.
    """
    return call(ops.f8f8bf16_rowwise.default, XQ, WQ, x_scale, w_scale, bias, use_fast_accum)


def f8f8bf16_rowwise_out(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    output: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
) -> None:
    """Write `f8f8bf16_rowwise` into `output`, which is bf16 and [..., N] or [M, N]."""
    _rowwise_into(XQ, WQ, x_scale, w_scale, output, bias, use_fast_accum)


def f8f8bf16_rowwise_batched(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    use_fast_accum: bool = True,
    output: Tensor | None = None,
) -> Tensor:
    """Return `f8f8bf16_rowwise` of each pair in XQ [B, M, K] and WQ [B, N, K].

    `x_scale` has B * M floats, and `w_scale` and `bias` B * N, in any shape. If `output` is given,
    it is written and returned.
    """
    arguments = XQ, WQ, x_scale, w_scale, bias, use_fast_accum
    if output is None:
        return call(ops._f8f8bf16_rowwise_batched.default, *arguments)
    _batched_into(*arguments, output)
    return output


def f8f8bf16_rowwise_grouped_stacked(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, M_sizes: Tensor
) -> Tensor:
    """Return `f8f8bf16_rowwise` of runs of rows, each with its own weights, as for experts.

    Args:
        XQ: [M, K] in FP8.
        WQ: [G, N, K] in FP8.
        x_scale: M floats.
        w_scale: G * N floats.
        M_sizes: [G], int32 or int64, on the same device. Group g takes the next `M_sizes[g]` rows,
            which may be none. Rows that are left over give zeros.
    """
    return call(ops.f8f8bf16_rowwise_grouped_stacked.default, XQ, WQ, x_scale, w_scale, M_sizes)


def f8f8bf16(XQ: Tensor, WQ: Tensor, scale: Tensor, use_fast_accum: bool = True) -> Tensor:
    """Return `(XQ @ WQ.T) * scale`, where `scale` is one float: the product of both scales."""
    return call(ops.f8f8bf16.default, XQ, WQ, scale, use_fast_accum)


def f8f8bf16_tensorwise(
    XQ: Tensor, WQ: Tensor, scale: float, use_fast_accum: bool = True
) -> Tensor:
    """Return `f8f8bf16` for a scale that the host knows."""
    return call(ops.f8f8bf16_tensorwise.default, XQ, WQ, scale, use_fast_accum)


def f8f8bf16_cublas(
    A: Tensor,
    B: Tensor,
    Ainvs: Tensor | None = None,
    Binvs: Tensor | None = None,
    use_fast_accum: bool = True,
    output: Tensor | None = None,
) -> Tensor:
    """Return `(A @ B.T) * Ainvs * Binvs`; each scale is one float, or None for 1.

    If `output` is given, it is written and returned. The name is FBGEMM's: cuBLAS is not used.
    """
    arguments = A, B, Ainvs, Binvs, use_fast_accum
    if output is None:
        return call(ops._f8f8bf16_cublas.default, *arguments)
    _cublas_into(*arguments, output)
    return output


def f8f8bf16_blockwise(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    block_m: int = 128,
    block_n: int = 128,
    block_k: int = 128,
) -> Tensor:
    """Return the product of operands from `quantize_fp8_block`, summed in fp32.

    `x_scale` is [⌈M / block_m⌉, ⌈K / block_k⌉], and `w_scale` [⌈N / block_n⌉, ⌈K / block_k⌉].
    """
    return call(ops.f8f8bf16_blockwise.default, XQ, WQ, x_scale, w_scale, block_m, block_n, block_k)


def f8f8bf16_groupwise(XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    """Return the product of XQ in groups of 128 and WQ in blocks of 128 by 128, summed in fp32.

    The scales have K first, as `k_major=False` gives them: `x_scale` is [⌈K / 128⌉, M], and
    `w_scale` [⌈K / 128⌉, ⌈N / 128⌉].
    """
    return call(ops.f8f8bf16_groupwise.default, XQ, WQ, x_scale, w_scale)


def register_products(*names: str) -> None:
    """Give GEMMs that keep their leading dimensions a fake kernel, and no gradient."""

    def product(x: Tensor, w: Tensor, *_: Any) -> Tensor:
        return x.new_empty((*x.shape[:-1], w.shape[-2]), dtype=torch.bfloat16)

    for name in names:
        fake(name)(product)
    not_differentiable(*names)


register_products(
    "f8f8bf16_rowwise",
    "_fp8_linear",
    "_int8_linear",
    "_block_fp8_linear",
    "_int4_linear",
    "_f8f8bf16_rowwise_batched",
    "f8f8bf16_rowwise_grouped_stacked",
    "f8f8bf16",
    "f8f8bf16_tensorwise",
    "_f8f8bf16_cublas",
    "f8f8bf16_blockwise",
    "f8f8bf16_groupwise",
)
_rowwise_into = in_place(ops.f8f8bf16_rowwise_out.default, 4, ADVICE)
_batched_into = in_place(ops._into_f8f8bf16_rowwise_batched.default, 6, ADVICE)
_cublas_into = in_place(ops._into_f8f8bf16_cublas.default, 5, ADVICE)

# An op with a kernel of its own cannot return its argument and still be traced.
define_op(
    "f8f8bf16_rowwise_batched(Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale, "
    "Tensor? bias=None, bool use_fast_accum=True, Tensor(a!)? output=None) -> Tensor",
    f8f8bf16_rowwise_batched,
)
define_op(
    "f8f8bf16_cublas(Tensor A, Tensor B, Tensor? Ainvs=None, Tensor? Binvs=None, "
    "bool use_fast_accum=True, Tensor(a!)? output=None) -> Tensor",
    f8f8bf16_cublas,
)
