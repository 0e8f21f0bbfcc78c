"""Sums and products of a jagged tensor and a padded dense one.

`x_values` is [N, ...] and `y` is [B, *max_lengths, ...], both of the same float dtype. `x_offsets`
is a list with the offsets of each jagged level, as for padding.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ._runtime import call, define_op, fake, gradient, ops
from .padding import jagged_to_padded_dense


def jagged_dense_elementwise_add_jagged_output(
    x_values: Tensor, x_offsets: Sequence[Tensor], y: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Return the values of x + y, and `x_offsets` itself. Where y has no room, it is zero."""
    op = ops._jagged_dense_elementwise_add_jagged_output.default
    return call(op, x_values, x_offsets, y), list(x_offsets)


def jagged_dense_elementwise_mul(
    x_values: Tensor, x_offsets: Sequence[Tensor], y: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Return the values of x * y, and `x_offsets` itself. Where y has no room, it is zero."""
    op = ops._jagged_dense_elementwise_mul.default
    return call(op, x_values, x_offsets, y), list(x_offsets)


def jagged_dense_elementwise_add(
    x_values: Tensor, x_offsets: Sequence[Tensor], y: Tensor
) -> Tensor:
    """Return y plus x, which is padded with zeros or cut to y's shape."""
    return call(ops.jagged_dense_elementwise_add.default, x_values, x_offsets, y)


# A native op may not return its inputs.
define_op(
    "jagged_dense_elementwise_add_jagged_output(Tensor x_values, Tensor[] x_offsets, Tensor y) -> "
    "(Tensor, Tensor[])",
    jagged_dense_elementwise_add_jagged_output,
)
define_op(
    "jagged_dense_elementwise_mul(Tensor x_values, Tensor[] x_offsets, Tensor y) -> "
    "(Tensor, Tensor[])",
    jagged_dense_elementwise_mul,
)


@fake("_jagged_dense_elementwise_add_jagged_output")
@fake("_jagged_dense_elementwise_mul")
def _like_x(x_values: Tensor, x_offsets: list[Tensor], y: Tensor) -> Tensor:
    return x_values.new_empty(x_values.shape)


@fake("jagged_dense_elementwise_add")
def _like_y(x_values: Tensor, x_offsets: list[Tensor], y: Tensor) -> Tensor:
    return y.new_empty(y.shape)


def _save_offsets(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x_values, x_offsets, y = inputs
    ctx.rows, ctx.max_lengths = x_values.shape[0], y.shape[1 : len(x_offsets) + 1]
    ctx.save_for_backward(*x_offsets)


def _save_all(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x_values, x_offsets, y = inputs
    ctx.save_for_backward(x_values, y, *x_offsets)


def _dense_sum_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    if not ctx.needs_input_grad[0]:
        return None, None, grad
    return call(ops._dense_to_jagged.default, grad, ctx.saved_tensors, ctx.rows, False), None, grad


def _jagged_sum_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    if not ctx.needs_input_grad[2]:
        return grad, None, None
    return grad, None, jagged_to_padded_dense(grad, ctx.saved_tensors, ctx.max_lengths)


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x_values, y, *offsets = ctx.saved_tensors
    of_x = of_y = None
    if ctx.needs_input_grad[0]:
        of_x, _ = jagged_dense_elementwise_mul(grad, offsets, y)
    if ctx.needs_input_grad[2]:
        of_y = jagged_to_padded_dense(grad * x_values, offsets, y.shape[1 : len(offsets) + 1])
    return of_x, None, of_y


gradient("jagged_dense_elementwise_add", _dense_sum_backward, _save_offsets)
gradient("_jagged_dense_elementwise_add_jagged_output", _jagged_sum_backward, _save_offsets)
gradient("_jagged_dense_elementwise_mul", _product_backward, _save_all)
