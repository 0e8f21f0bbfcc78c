"""The lookup, and its three backwards: a fused step, a dense gradient, or a sparse one."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ._runtime import ops


class Settings(NamedTuple):
    """What is fixed when a module is built. Pickles of 0.1.0 hold the first five."""

    layout: tuple[int, ...]
    pooling_mode: int
    bounds_mode: int
    optimizer: int
    output_dtype: torch.dtype
    backward: Literal["fused", "dense", "sparse"] = "fused"


class Tables(NamedTuple):
    """A module's tensors, under the names of the ops' arguments."""

    weights: Tensor
    features: Tensor
    hyperparameters: Tensor
    bad_count: Tensor
    managed: Tensor | None = None
    step: Tensor | None = None
    rounding_state: Tensor | None = None
    state: Tensor | None = None
    managed_state: Tensor | None = None
    state2: Tensor | None = None
    managed_state2: Tensor | None = None


class Batch(NamedTuple):
    indices: Tensor
    offsets: Tensor
    feature_requires_grad: Tensor | None = None
    batch_sizes: tuple[int, ...] = ()
    widths: tuple[int, ...] = ()
    unique_rows: int | None = None


def _forward(
    sample_weights: Tensor | None, tables: Tables, batch: Batch, settings: Settings, trains: bool
) -> tuple[Tensor, Tensor]:
    return ops._tbe_lookup.default(
        tables.weights,
        tables.features,
        settings.layout,
        batch.indices,
        batch.offsets,
        settings.pooling_mode,
        settings.bounds_mode,
        tables.hyperparameters,
        tables.bad_count,
        settings.output_dtype,
        tables.managed,
        sample_weights,
        batch.batch_sizes,
        batch.widths,
        tables.step,
        tables.rounding_state if trains else None,
        settings.backward == "dense",
    )


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        parameter: Tensor,
        sample_weights: Tensor | None,
        tables: Tables,
        batch: Batch,
        settings: Settings,
    ) -> Tensor:
        output, snapshot = _forward(sample_weights, tables, batch, settings, True)
        # Saving the parameter makes it an error to change it before a backward that reads it.
        read = parameter if sample_weights is not None and sample_weights.requires_grad else None
        ctx.save_for_backward(
            batch.indices,
            batch.offsets,
            batch.feature_requires_grad,
            sample_weights,
            snapshot,
            read,
        )
        # Not saved like the rest: another step may rightly change them before this backward.
        ctx.tables = tables
        ctx.sizes, ctx.unique_rows = (batch.batch_sizes, batch.widths), batch.unique_rows
        ctx.settings = settings
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        indices, offsets, feature_requires_grad, sample_weights, snapshot, _ = ctx.saved_tensors
        tables, settings, weights = ctx.tables, ctx.settings, ctx.tables.weights
        weighs = sample_weights is not None and ctx.needs_input_grad[1]
        if torch.is_grad_enabled():
            if weighs or (settings.backward != "fused" and grad_output.requires_grad):
                raise RuntimeError("table-batched embeddings have no second derivative")
            grad_output, weights = grad_output.detach(), weights.detach()
        shared = (
            tables.features,
            settings.layout,
            indices,
            offsets,
            settings.pooling_mode,
            settings.bounds_mode,
            snapshot,
            grad_output,
        )
        sample_gradient = None
        if weighs:  # From the rows as they are before the update.
            sample_gradient = ops._tbe_sample_gradient.default(
                weights, *shared, feature_requires_grad, tables.managed, *ctx.sizes
            )
        if not ctx.needs_input_grad[0]:  # The tables are frozen.
            return None, sample_gradient, None, None, None
        if settings.backward == "fused":
            ops._tbe_update.default(
                weights,
                *shared,
                settings.optimizer,
                tables.state,
                tables.managed,
                sample_weights,
                *ctx.sizes,
                tables.managed_state,
                tables.state2,
                tables.managed_state2,
            )
            # An empty gradient rather than None, so that DDP sees the placeholder as used.
            gradient = snapshot.new_empty(0)
        elif settings.backward == "dense":
            gradient = torch.zeros_like(weights)
            ops._tbe_update.default(gradient, *shared, 0, None, None, sample_weights, *ctx.sizes)
        else:
            most = min(len(indices), len(weights))
            capacity = most if ctx.unique_rows is None else min(most, ctx.unique_rows)
            rows, values = ops._tbe_sparse_gradient.default(
                weights, *shared, capacity, sample_weights, *ctx.sizes
            )
            gradient = torch.sparse_coo_tensor(
                rows[None], values, weights.shape, check_invariants=False
            )
        return gradient, sample_gradient, None, None, None


def lookup(
    parameter: Tensor,
    sample_weights: Tensor | None,
    tables: Tables,
    batch: Batch,
    settings: Settings,
) -> Tensor:
    """`parameter` takes the tables' gradient; for a fused step, it is an empty placeholder."""
    if not torch.is_grad_enabled():
        return _forward(sample_weights, tables, batch, settings, False)[0]
    apply: Callable[..., Tensor] = _Lookup.apply
    if settings.backward == "sparse" and torch.compiler.is_dynamo_compiling():
        apply = torch.compiler.disable(apply, reason="compiled graphs cannot hold sparse gradients")
    return apply(parameter, sample_weights, tables, batch, settings)
