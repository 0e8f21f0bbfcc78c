"""The lookup, and its three backwards: a fused step, a dense gradient, or a sparse one.

A small step is bound by the host, so the usual path here does as little as it can.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ._runtime import ops

_lookup = ops._tbe_lookup.default
_update = ops._tbe_update.default
_retains_graph = torch._C._autograd._get_current_graph_task_keep_graph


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
    weights, features, hyperparameters, bad_count, managed, step, rounding_state = tables[:7]
    indices, offsets, _, batch_sizes, widths, _ = batch
    layout, pooling_mode, bounds_mode, _, output_dtype, backward = settings
    rounding_state = rounding_state if trains else None
    rare: tuple[Any, ...] = ()
    if (
        backward == "dense"
        or batch_sizes
        or not (managed is sample_weights is step is rounding_state is None)
    ):
        rare = (
            managed,
            sample_weights,
            batch_sizes,
            widths,
            step,
            rounding_state,
            backward == "dense",
        )
    # AOTInductor of torch 2.11 garbles a dtype argument, so exported programs cast afterwards.
    exports = torch.compiler._is_exporting_flag  # 2.11 traces `is_exporting()` as always true.
    output, snapshot = _lookup(
        weights,
        features,
        layout,
        indices,
        offsets,
        pooling_mode,
        bounds_mode,
        hyperparameters,
        bad_count,
        None if exports else output_dtype,
        *rare,
    )
    return output.to(output_dtype) if exports else output, snapshot


def _table_gradient(
    weights: Tensor, shared: tuple[Any, ...], sample_weights: Tensor | None, others: Any
) -> Tensor:
    _, settings, batch_sizes, widths, unique_rows = others
    if settings.backward == "dense":
        gradient = torch.zeros_like(weights)
        _update(gradient, *shared, 0, None, None, sample_weights, batch_sizes, widths)
        return gradient
    most = min(len(shared[2]), len(weights))
    capacity = most if unique_rows is None else min(most, unique_rows)
    rows, values = ops._tbe_sparse_gradient.default(
        weights, *shared, capacity, sample_weights, batch_sizes, widths
    )
    return torch.sparse_coo_tensor(rows[None], values, weights.shape, check_invariants=False)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        parameter: Tensor,
        sample_weights: Tensor | None,
        inputs: tuple[Tables, Batch, Settings],
    ) -> Tensor:
        tables, batch, settings = inputs
        output, snapshot = _forward(sample_weights, tables, batch, settings, True)
        saved: tuple[Tensor | None, ...] = (batch.indices, batch.offsets, snapshot)
        if sample_weights is not None:
            # Saving the parameter makes it an error to change it before a backward that reads it.
            read = parameter if sample_weights.requires_grad else None
            saved += (sample_weights, batch.feature_requires_grad, read)
        ctx.save_for_backward(*saved)
        # The tables are not saved like the rest: another step may rightly change them first.
        ctx.others = (tables, settings, batch.batch_sizes, batch.widths, batch.unique_rows)
        ctx.placeholder = None if torch.compiler.is_compiling() else parameter
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        indices, offsets, snapshot, *weighted = ctx.saved_tensors
        tables, settings, batch_sizes, widths, _ = others = ctx.others
        placeholder = ctx.placeholder
        if placeholder is not None and not _retains_graph():
            ctx.others = ctx.placeholder = None  # Or a loss that is kept would keep the tables.
        weights, managed, fused = tables.weights, tables.managed, settings.backward == "fused"
        sample_weights = weighted[0] if weighted else None
        weighs = sample_weights is not None and ctx.needs_input_grad[1]
        if torch.is_grad_enabled():
            if weighs or (not fused and grad_output.requires_grad):
                raise RuntimeError("table-batched embeddings have no second derivative")
            grad_output, weights = grad_output.detach(), weights.detach()
        layout, pooling_mode, bounds_mode, optimizer = settings[:4]
        shared = (
            tables.features,
            layout,
            indices,
            offsets,
            pooling_mode,
            bounds_mode,
            snapshot,
            grad_output,
        )
        sample_gradient = None
        if weighs:  # From the rows as they are before the update.
            sample_gradient = ops._tbe_sample_gradient.default(
                weights, *shared, weighted[1], managed, batch_sizes, widths
            )
        if not ctx.needs_input_grad[0]:  # The tables are frozen.
            return None, sample_gradient, None
        if not fused:
            return _table_gradient(weights, shared, sample_weights, others), sample_gradient, None

        rare: tuple[Any, ...] = ()
        if batch_sizes or not (managed is sample_weights is tables.state2 is None):
            rare = (managed, sample_weights, batch_sizes, widths, *tables[-3:])
        _update(weights, *shared, optimizer, tables.state, *rare)
        # The placeholder gets an empty gradient, except where that would only be added to another.
        adds = placeholder is not None and placeholder.grad is not None
        if adds and torch.autograd._is_checkpoint_valid():  # Not under `torch.autograd.grad`.
            return None, sample_gradient, None
        return snapshot.new_empty(0), sample_gradient, None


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
    return apply(parameter, sample_weights, (tables, batch, settings))
