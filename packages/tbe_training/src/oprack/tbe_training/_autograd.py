"""The lookup, with the optimizer step as its backward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._runtime import fake, ops


class Settings(NamedTuple):
    """The arguments of the two ops that are fixed when a module is built."""

    layout: tuple[int, ...]
    pooling_mode: int
    bounds_mode: int
    optimizer: int
    output_dtype: torch.dtype


class FusedLookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        placeholder: Tensor,
        weights: Tensor,
        state: Tensor | None,
        features: Tensor,
        hyperparameters: Tensor,
        bad_count: Tensor,
        indices: Tensor,
        offsets: Tensor,
        settings: Settings,
    ) -> Tensor:
        output, snapshot = ops._tbe_lookup.default(
            weights,
            features,
            settings.layout,
            indices,
            offsets,
            settings.pooling_mode,
            settings.bounds_mode,
            hyperparameters,
            bad_count,
            settings.output_dtype,
        )
        ctx.save_for_backward(features, indices, offsets, snapshot)
        # Not saved like the rest: another step may rightly change them before this backward.
        ctx.weights, ctx.state = weights, state
        ctx.settings = settings
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        features, indices, offsets, snapshot = ctx.saved_tensors
        settings = ctx.settings
        ops._tbe_update.default(
            ctx.weights,
            features,
            settings.layout,
            indices,
            offsets,
            settings.pooling_mode,
            settings.bounds_mode,
            snapshot,
            grad_output.detach(),
            settings.optimizer,
            ctx.state,
        )
        # An empty gradient rather than None, so that DDP sees the placeholder as used.
        return (snapshot.new_empty(0), *(None,) * 8)


@fake("_tbe_lookup")
def _pooled(
    weights: Tensor,
    features: Tensor,
    layout: list[int],
    indices: Tensor,
    offsets: Tensor,
    pooling_mode: int,
    bounds_mode: int,
    hyperparameters: Tensor,
    bad_count: Tensor,
    output_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    batch = (offsets.shape[0] - 1) // features.shape[0]
    output = weights.new_empty((batch, layout[2]), dtype=output_dtype or torch.float32)
    return output, torch.empty_like(hyperparameters)


@fake("_tbe_update")
def _nothing(*_: Any) -> None:
    return None
