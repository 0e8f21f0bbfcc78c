"""The op's function, its fake kernel and its gradient."""

from typing import Any

from torch import Tensor

from ._runtime import call, fake, gradient, ops


def scale_values(values: Tensor, factor: float) -> Tensor:
    """Return `values * factor`, for fp32, fp16 or bf16 values."""
    return call(ops.scale_values.default, values, factor)


@fake("scale_values")
def _shape(values: Tensor, factor: float) -> Tensor:
    return values.new_empty(values.shape)


def _save_factor(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.factor = inputs[1]


gradient("scale_values", lambda ctx, grad: (scale_values(grad, ctx.factor), None), _save_factor)
