"""The gradients of `fused_experts`.

The forward keeps only the first projection's results, of which the activation is computed again.
The gradient of a routing weight is the dot product of that activation and its unweighted gradient,
so the second projection's results are not needed.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._dequantize import StackedWeights
from ._runtime import by_position, call, fake, no_gradient, ops
from ._runtime.torch_internals import any_autocast

_TENSORS = 13  # The op's first arguments.
_MOST_DEQUANTIZED = 2**28  # Weights at a time.
_MOVE, _ACTIVATION = ops._move_expert_rows.default, ops._expert_activation_backward.default


def _product(a: Tensor, b: Tensor, extents: Tensor) -> Tensor:
    """Each expert's `a @ b` if `b` is stacked, and else its `a.T @ b`.

    `extents` has the end of each expert's rows, and then their numbers. The kernels take only
    rows that start on 16-byte boundaries, and no empty tensors. They do not read the rows of
    skipped pairs.
    """
    stacked, inner, outer, experts = b.dim() == 3, a.shape[1], b.shape[-1], extents.shape[0] // 2
    shape = (a.shape[0], outer) if stacked else (experts, inner, outer)
    if a.numel() == 0 or b.numel() == 0 or experts == 0:
        return a.new_zeros(shape)
    a, b = _aligned(a, -inner % 8), _aligned(b, -outer % 8, -inner % 8 if stacked else 0)
    if stacked:
        return call(ops._expert_input_gradient.default, a, b, extents)[:, :outer]
    return call(ops._expert_weight_gradient.default, a, b, extents)[:, :inner, :outer]


def _aligned(values: Tensor, columns: int, rows: int = 0) -> Tensor:
    if columns or rows or values.storage_offset() % 8:
        values = pad(values, (0, columns, 0, rows))
    return values.contiguous()


def _input_gradient(grad: Tensor, weights: Tensor | StackedWeights, extents: Tensor) -> Tensor:
    if isinstance(weights, Tensor):
        return _product(grad, weights.bfloat16(), extents)
    experts, outputs = weights.codes.shape[:2]
    step = 128 * max(_MOST_DEQUANTIZED // max(128 * experts * weights.inputs, 1), 1)

    def part(rows: slice) -> Tensor:
        return _product(grad[:, rows], weights.dequantized(torch.bfloat16, rows), extents)

    total = part(slice(step))
    for start in range(step, outputs, step):
        total = total.float().add_(part(slice(start, start + step)))
    return total.bfloat16()


def _sum_by_expert(rows: Tensor, extents: Tensor) -> Tensor:
    return _product(rows.new_ones(rows.shape[0], 8), rows, extents)[:, 0]


def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:_TENSORS], *output[1:])
    ctx.settings = inputs[_TENSORS:-1]
    ctx.kept = inputs[-1]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Any, ...]:
    if grad is None:
        return by_position(ctx, {})
    if torch.is_grad_enabled():
        raise RuntimeError("fused_experts has no second derivative")
    if any(ctx.needs_input_grad[7:]):
        raise RuntimeError("fused_experts has no gradient for scales and zeros; detach them")
    if any_autocast() and torch.is_autocast_enabled(grad.device.type):
        with torch.autocast(grad.device.type, enabled=False):
            return backward(ctx, grad)
    *given, gate_up, plan = ctx.saved_tensors
    ctx.maybe_clear_saved_tensors()
    if not ctx.kept:  # A program that was traced without gradients.
        gate_up = call(ops._fused_experts.default, *given, *ctx.settings, True)[1]
    x, ids, weights, *of_projections = given
    block_n, block_k, group_size, *activation = ctx.settings
    of_x, _of_ids, of_weights, of_gate_up, of_down, of_gate_up_bias, of_down_bias = (
        ctx.needs_input_grad[:7]
    )

    def projection(which: int, inputs: int) -> Tensor | StackedWeights:
        weight, _bias, scale, zero, order = of_projections[which::2]
        if scale is None:
            return weight
        blocks = (block_n, block_k) if block_n else None
        return StackedWeights(weight, scale, zero, order, inputs, blocks, group_size or None)

    tokens, width, top_k = x.shape[:-1].numel(), x.shape[-1], ids.shape[-1]
    pairs, experts = ids.numel(), of_projections[0].shape[0]
    rows, extents = plan[:pairs].view(tokens, top_k), plan[3 * pairs :]
    grad, by_pair = grad.reshape(tokens, width), weights.reshape(tokens, top_k)
    gradients: dict[int, Tensor] = {}

    grad_rows = call(_MOVE, grad, rows, False)
    inner = gate_up.shape[1] // (2 if activation[0] else 1)
    grad_hidden = _input_gradient(grad_rows, projection(1, inner), extents)
    grad_gate_up, grad_weights, hidden = call(
        _ACTIVATION, grad_hidden, gate_up, rows, by_pair, *activation, of_down
    )
    del grad_hidden, gate_up

    if (down_bias := of_projections[3]) is not None:
        # One more column takes the skipped pairs.
        columns = (
            ids.reshape(tokens, top_k).long().clamp(max=experts).masked_fill(rows < 0, experts)
        )
        grad_weights += pad(grad.float() @ down_bias.float().T, (0, 1)).gather(1, columns)
        if of_down_bias:
            # Each slot has a row of its own, so that no two are added in an order that may vary.
            dense = grad_weights.new_zeros(tokens, top_k, experts + 1)
            dense = dense.scatter(2, columns[..., None], by_pair.float()[..., None]).sum(1)
            gradients[6] = dense[:, :experts].T @ grad.float()
    if of_weights:
        gradients[2] = grad_weights.view(weights.shape)
    if of_gate_up_bias:
        gradients[5] = _sum_by_expert(grad_gate_up, extents)
    if of_gate_up:
        inputs = call(_MOVE, x.reshape(tokens, width).bfloat16(), rows, False)
        gradients[3] = _product(grad_gate_up, inputs, extents)
        del inputs
    if of_x:
        by_row = _input_gradient(grad_gate_up, projection(0, width), extents)
        gradients[0] = call(_MOVE, by_row, rows, True).view(x.shape)
        del by_row
    del grad_gate_up
    if of_down:  # Last, since it needs the least beside the gradients.
        gradients[4] = _product(grad_rows, hidden, extents)
    return by_position(ctx, gradients)


@fake("_expert_input_gradient")
def _multiplied(grad: Tensor, weight: Tensor, _: Tensor) -> Tensor:
    return grad.new_empty((grad.shape[0], weight.shape[2]))


@fake("_expert_weight_gradient")
def _outer_products(grad: Tensor, inputs: Tensor, extents: Tensor) -> Tensor:
    return grad.new_empty((extents.shape[0] // 2, grad.shape[1], inputs.shape[1]))


@fake("_move_expert_rows")
def _moved(values: Tensor, rows: Tensor, sums: bool) -> Tensor:
    return values.new_empty((rows.shape[0] if sums else rows.numel(), values.shape[1]))


@fake("_expert_activation_backward")
def _gradients(grad: Tensor, gate_up: Tensor, rows: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return (
        gate_up.new_empty(gate_up.shape),
        grad.new_empty(rows.shape, dtype=torch.float32),
        grad.new_empty((grad.shape[0] if rest[-1] else 0, grad.shape[1])),
    )


no_gradient("_expert_input_gradient", "fused_experts has no second derivative")
no_gradient("_expert_weight_gradient", "fused_experts has no second derivative")
no_gradient("_move_expert_rows", "fused_experts has no second derivative")
no_gradient("_expert_activation_backward", "fused_experts has no second derivative")
