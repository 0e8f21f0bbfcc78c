"""A whole experts layer as one op: from tokens and a router's choices to the combined output."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from . import _experts_backward
from ._runtime import call, define_op, fake, gradient, ops

# In the order of `Function` in csrc/gemm/activation.h.
ACTIVATIONS = "silu", "gelu", "gelu_tanh", "relu", "relu2", "clamped_silu", "softcapped_silu"
_NUMBERS = {name: number for number, name in enumerate(ACTIVATIONS)}
_FORWARD = ops._fused_experts.default


def fused_experts(
    x: Tensor,
    top_k_ids: Tensor,
    top_k_weights: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    gate_up_zero: Tensor | None = None,
    down_zero: Tensor | None = None,
    gate_up_order: Tensor | None = None,
    down_order: Tensor | None = None,
    block_size: Sequence[int] | None = None,
    group_size: int | None = None,
    gated: bool = True,
    activation: str = "silu",
    gate_limit: float | None = None,
    up_limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
) -> Tensor:
    """Return the weighted sum of each token's experts, as bf16 in the shape of `x`.

    An expert computes `down(f(gate(x)) * (up(x) + up_offset))`, or `down(f(up(x)))` unless `gated`.
    Gradients flow to `x`, `top_k_weights`, the biases and float weights.

    Args:
        x: [..., H] floats.
        top_k_ids: [..., k], int32 or int64. Ids from E on are skipped; negative ones are an error.
        top_k_weights: [..., k] floats.
        gate_up_proj: [E, 2 * I, H] with the gates first, or [E, I, H] unless `gated`. Floats are
            rounded to bf16. e4m3 and int8 need a scale. With a zero too, int8 is packed INT4.
        down_proj: [E, H, I], likewise.
        gate_up_bias, down_bias: [E, N] floats, for a projection with N outputs.
        gate_up_scale, down_scale: a float for each output; or [E, blocks down, blocks along] with
            a `block_size`; or [E, groups, N] for INT4.
        gate_up_zero, down_zero: [E, groups, N], for INT4.
        gate_up_order, down_order: [E, K], the input that each column of INT4 weights takes.
        block_size: the rows and columns of a block of e4m3.
        group_size: of INT4; by default, `K / groups`.
        activation: `f`, one of "silu", "gelu", "gelu_tanh", "relu", "relu2", "clamped_silu" and
            "softcapped_silu".
        gate_limit, up_limit: gates are at most the first, and ups lie within the second.
            "clamped_silu" limits `f(gate)` instead. "softcapped_silu" limits both by `limit *
            tanh(x / limit)`, but its sigmoid takes the gate as it was.
        alpha: the kinds of SiLU are `gate * sigmoid(alpha * gate)`.
    """
    if activation not in _NUMBERS:
        raise ValueError(
            f"fused_experts: activation must be one of {ACTIVATIONS}, but is {activation!r}"
        )
    if block_size is not None and (len(block_size) != 2 or min(block_size) < 1):
        raise ValueError(
            f"fused_experts: block_size must be two positive numbers, but is {block_size}"
        )
    if group_size is not None and group_size < 1:
        raise ValueError(f"fused_experts: group_size must be positive, but is {group_size}")
    trained = x, top_k_weights, gate_up_proj, down_proj, gate_up_bias, down_bias
    return call(
        _FORWARD,
        x,
        top_k_ids,
        *trained[1:],
        gate_up_scale,
        down_scale,
        gate_up_zero,
        down_zero,
        gate_up_order,
        down_order,
        *(block_size or (0, 0)),
        group_size or 0,
        gated,
        _NUMBERS[activation],
        math.inf if gate_limit is None else gate_limit,
        math.inf if up_limit is None else up_limit,
        alpha,
        up_offset,
        is_grad_enabled() and any(each is not None and each.requires_grad for each in trained),
    )[0]


define_op(
    "fused_experts(Tensor x, Tensor top_k_ids, Tensor top_k_weights, Tensor gate_up_proj, "
    "Tensor down_proj, Tensor? gate_up_bias=None, Tensor? down_bias=None, "
    "Tensor? gate_up_scale=None, Tensor? down_scale=None, Tensor? gate_up_zero=None, "
    "Tensor? down_zero=None, Tensor? gate_up_order=None, Tensor? down_order=None, "
    'int[]? block_size=None, int? group_size=None, bool gated=True, str activation="silu", '
    "float? gate_limit=None, float? up_limit=None, float alpha=1., float up_offset=0.) -> Tensor",
    fused_experts,
)


@fake("_fused_experts")
def _results(x: Tensor, ids: Tensor, _: Tensor, gate_up: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    pairs, (experts, outputs, _inputs) = ids.numel(), gate_up.shape
    return (
        x.new_empty(x.shape, dtype=torch.bfloat16),
        x.new_empty((pairs if rest[-1] else 0, outputs), dtype=torch.bfloat16),
        x.new_empty((3 * pairs + 2 * experts,), dtype=torch.int32),
    )


gradient("_fused_experts", _experts_backward.backward, _experts_backward.save)
