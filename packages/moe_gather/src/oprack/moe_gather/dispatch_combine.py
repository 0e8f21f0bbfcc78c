"""From a router's choices to rows sorted by expert, and back."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._runtime import by_position, call, define_op, fake, gradient, no_gradient, ops


class RoutePlan(NamedTuple):
    """Where `dispatch` put each (token, expert) pair. All three tensors are int32.

    Attributes:
        rows: the row of each pair, in the shape of `top_k_ids`; `~row` for a skipped pair.
        offsets: [E], the end of each expert's rows, as `torch.nn.functional.grouped_mm` takes them.
        experts: the expert of each row, or E for the rows of skipped pairs.
    """

    rows: Tensor
    offsets: Tensor
    experts: Tensor


def dispatch(
    x: Tensor, top_k_ids: Tensor, num_experts: int, weights: Tensor | None = None
) -> tuple[Tensor, RoutePlan]:
    """Copy each token to its experts. Return the rows, sorted by expert, and their plan.

    Args:
        x: [..., D] tokens: fp32, fp16 or bf16, or any dtype without `weights`.
        top_k_ids: [..., k] experts of each token, int32 or int64. Ids at or past `num_experts` are
            skipped; negative ones are an error.
        num_experts: E.
        weights: [..., k], to weight the tokens before the experts. The product is taken in fp32
            and rounded once. To weight the experts' results instead, give them to `combine`.

    The result is [T * k, D]. Each expert's rows are in the order of their tokens, and zeros for the
    skipped pairs come last. Gradients flow to `x` and `weights`.
    """
    routed, *plan = call(ops._dispatch.default, x, top_k_ids, num_experts, weights)
    return routed, RoutePlan(*plan)


def combine(routed: Tensor, plan: Sequence[Tensor], weights: Tensor | None = None) -> Tensor:
    """Return each token's sum over its rows, [..., D], taken in fp32 and rounded once.

    Args:
        routed: [T * k, D] results of the experts, of any width, in the order that `dispatch` gave.
            The rows of skipped pairs are never read, and get a zero gradient.
        plan: from `dispatch`. Only its `rows` are used.
        weights: [..., k] factors of the rows, in any of the three float dtypes.

    Gradients flow to `routed` and `weights`.
    """
    if isinstance(plan, Tensor) or len(plan) == 0:
        raise TypeError("combine: plan must be the RoutePlan that dispatch returned")
    return call(ops._combine.default, routed, plan[0], weights)


def _dispatch_op(*arguments: Any) -> tuple[Tensor, list[Tensor]]:
    routed, plan = dispatch(*arguments)
    return routed, list(plan)


define_op(
    "dispatch(Tensor x, Tensor top_k_ids, SymInt num_experts, Tensor? weights=None) -> "
    "(Tensor, Tensor[])",
    _dispatch_op,
)
define_op("combine(Tensor routed, Tensor[] plan, Tensor? weights=None) -> Tensor", combine)


def _spread(tokens: Tensor, rows: Tensor) -> Tensor:
    return tokens.new_empty((rows.numel(), tokens.shape[-1]))


@fake("_combine")
def _collected(routed: Tensor, rows: Tensor, *_: Any) -> Tensor:
    return routed.new_empty((*rows.shape[:-1], routed.shape[1]))


@fake("_dispatch")
def _dispatched(x: Tensor, top_k_ids: Tensor, num_experts: int, *_: Any) -> tuple[Tensor, ...]:
    shapes = top_k_ids.shape, (num_experts,), (top_k_ids.numel(),)
    return _spread(x, top_k_ids), *(x.new_empty(shape, dtype=torch.int32) for shape in shapes)


def _gradients(
    move: Callable[[Tensor, Tensor], Tensor],
    grad: Tensor,
    rows: Tensor,
    weights: Tensor,
    moved: Tensor | None,
) -> tuple[Tensor, Tensor]:
    if moved is None:
        return move(grad, rows), grad.new_empty((0,), dtype=torch.float32)
    return move(grad, rows), weights.new_empty(weights.shape)


fake("_dispatch_backward")(partial(_gradients, _collected))
fake("_combine_backward")(partial(_gradients, _spread))


def _save(ctx: Any, moved: Tensor, rows: Tensor, weights: Tensor | None) -> None:
    # Only the gradient of the weights needs the tensor that was moved.
    needed = weights is not None and weights.requires_grad
    ctx.save_for_backward(rows, weights, moved if needed else None)
    ctx.set_materialize_grads(False)


def _backward(op: Any, position: int, ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Any, ...]:
    if grad is None:
        return by_position(ctx, {})
    rows, weights, moved = ctx.saved_tensors
    grad_moved, grad_weights = call(op, grad, rows, weights, moved)
    return by_position(ctx, {0: grad_moved, position: None if moved is None else grad_weights})


gradient(
    "_dispatch",
    partial(_backward, ops._dispatch_backward.default, 3),
    lambda ctx, inputs, output: _save(ctx, inputs[0], output[1], inputs[3]),
)
gradient(
    "_combine",
    partial(_backward, ops._combine_backward.default, 2),
    lambda ctx, inputs, output: _save(ctx, *inputs),
)
no_gradient("_dispatch_backward", "dispatch has no second derivative")
no_gradient("_combine_backward", "combine has no second derivative")
