"""Prefix sums that never wait for the GPU.

All take int32, int64, fp32, fp16 or bf16 and keep the dtype. Floats are summed in fp64, in a
fixed order. An integer sum that overflows is an error, never a wrapped value.
"""

from typing import Any

from torch import Tensor

from ._runtime import call, fake, gradient, ops


def asynchronous_complete_cumsum(t_in: Tensor) -> Tensor:
    """Turn lengths into offsets: [1, 2, 3] gives [0, 1, 3, 6], and [] gives [0].

    A 2-D [R, N] input is scanned row by row and gives [R, N + 1].
    """
    return call(ops.asynchronous_complete_cumsum.default, t_in)


def asynchronous_batched_complete_cumsum(values: Tensor) -> Tensor:
    """`asynchronous_complete_cumsum` for 2-D input alone: [R, N] gives [R, N + 1]."""
    return call(ops.asynchronous_batched_complete_cumsum.default, values)


def asynchronous_inclusive_cumsum(t_in: Tensor) -> Tensor:
    """[1, 2, 3] gives [1, 3, 6]. Any shape is scanned as one flat sequence, and kept."""
    return call(ops.asynchronous_inclusive_cumsum.default, t_in)


def asynchronous_exclusive_cumsum(t_in: Tensor) -> Tensor:
    """[1, 2, 3] gives [0, 1, 3]. Any shape is scanned as one flat sequence, and kept."""
    return call(ops.asynchronous_exclusive_cumsum.default, t_in)


@fake("asynchronous_complete_cumsum")
def _one_longer(t_in: Tensor) -> Tensor:
    if t_in.dim() not in (1, 2):
        raise RuntimeError(
            f"asynchronous_complete_cumsum: t_in must be 1-D or 2-D, but is {t_in.dim()}-D"
        )
    return t_in.new_empty((*t_in.shape[:-1], t_in.shape[-1] + 1))


@fake("asynchronous_batched_complete_cumsum")
def _longer_rows(values: Tensor) -> Tensor:
    rows, width = values.shape
    return values.new_empty((rows, width + 1))


@fake("asynchronous_inclusive_cumsum")
@fake("asynchronous_exclusive_cumsum")
def _same_shape(t_in: Tensor) -> Tensor:
    return t_in.new_empty(t_in.shape)


# The gradient of a prefix sum is the same sum taken from the other end.
def _complete_backward(_: Any, grad: Tensor) -> Tensor:
    return asynchronous_complete_cumsum(grad.flip(-1))[..., 1:-1].flip(-1)


def _inclusive_backward(_: Any, grad: Tensor) -> Tensor:
    return asynchronous_inclusive_cumsum(grad.flatten().flip(0)).flip(0).view_as(grad)


def _exclusive_backward(_: Any, grad: Tensor) -> Tensor:
    return asynchronous_exclusive_cumsum(grad.flatten().flip(0)).flip(0).view_as(grad)


gradient("asynchronous_complete_cumsum", _complete_backward)
gradient("asynchronous_batched_complete_cumsum", _complete_backward)
gradient("asynchronous_inclusive_cumsum", _inclusive_backward)
gradient("asynchronous_exclusive_cumsum", _exclusive_backward)
