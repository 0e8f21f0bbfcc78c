"""The lookup, and its three backwards: a fused step, a dense gradient, or a sparse one.

A small step is bound by the host, so the usual path here does as little as it can.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._arguments import Backward, Batch, Settings, Tables
from ._fused import FusedOptimizer, compiled_backward
from ._runtime import ops, refuse_forward_mode

__all__ = ["Settings", "lookup"]  # Pickled modules name `Settings` as a member of this one.

_lookup = ops._tbe_lookup.default
_retains_graph = torch._C._autograd._get_current_graph_task_keep_graph
_is_compiling = torch.compiler.is_compiling


def _forward(
    sample_weights: Tensor | None, tables: Tables, batch: Batch, settings: Settings
) -> tuple[Tensor, Tensor]:
    weights, features, hyperparameters, bad_count, labels, _, managed = tables[:7]
    indices, offsets, _, batch_sizes, widths, _ = batch
    layout, pooling_mode, bounds_mode, _, output_dtype, backward = settings
    rare: tuple[Any, ...] = ()
    if backward == "dense" or batch_sizes or not (managed is sample_weights is None):
        rare = (managed, sample_weights, batch_sizes, widths, None, None, backward == "dense")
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
        labels=labels,
    )
    return output.to(output_dtype) if exports else output, snapshot


def _table_gradient(backward: Backward, unique_rows: int | None) -> Tensor:
    weights, shared = backward.tables.weights.detach(), backward.shared()
    variable = backward.sample_weights, backward.batch_sizes, backward.widths
    if backward.settings.backward == "dense":
        gradient = torch.zeros_like(weights)
        ops._tbe_update.default(gradient, *shared, 0, None, None, *variable)
        return gradient
    most = min(len(backward.indices), len(weights))
    capacity = most if unique_rows is None else min(most, unique_rows)
    rows, values = ops._tbe_sparse_gradient.default(weights, *shared, capacity, *variable)
    return torch.sparse_coo_tensor(rows[None], values, weights.shape, check_invariants=False)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        parameter: Tensor,
        sample_weights: Tensor | None,
        inputs: tuple[Tables, Batch, Settings, FusedOptimizer | None],
    ) -> Tensor:
        tables, batch, settings, optimizer = inputs
        output, snapshot = _forward(sample_weights, tables, batch, settings)
        saved: tuple[Tensor | None, ...] = (batch.indices, batch.offsets, snapshot)
        if sample_weights is not None:
            # Saving the parameter makes it an error to change it before a backward that reads it.
            read = parameter if sample_weights.requires_grad else None
            saved += (sample_weights, batch.feature_requires_grad, read)
        ctx.save_for_backward(*saved)
        # The tables are not saved like the rest: another step may rightly change them first.
        ctx.others = tables, settings, optimizer, batch.batch_sizes, batch.widths, batch.unique_rows
        if optimizer is not None:
            optimizer.expect(ctx)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        indices, offsets, snapshot, *weighted = ctx.saved_tensors
        tables, settings, optimizer, batch_sizes, widths, unique_rows = ctx.others
        compiling, fused = _is_compiling(), settings.backward == "fused"
        if not compiling and not _retains_graph():
            ctx.others = None  # Or a loss that is kept would keep the tables.
            if optimizer is not None:
                optimizer.lookups.discard(weakref.ref(ctx))
        sample_weights, wanted = weighted[:2] if weighted else (None, None)
        trains = ctx.needs_input_grad[0]
        weighs = sample_weights is not None and ctx.needs_input_grad[1]
        if torch.is_grad_enabled():
            if weighs or (not fused and grad_output.requires_grad):
                raise RuntimeError("table-batched embeddings have no second derivative")
            grad_output = grad_output.detach()
        tensors = indices, offsets, snapshot, grad_output, sample_weights
        if fused and compiling:
            empty, of_samples = compiled_backward(
                tables.handle, *tensors, batch_sizes, widths, wanted, trains, weighs
            )
            return empty if trains else None, of_samples if weighs else None, None

        backward = Backward(tables, settings, *tensors, batch_sizes, widths)
        if optimizer is not None:
            return *optimizer.backward(ctx, backward, wanted, trains, weighs), None
        return (
            _table_gradient(backward, unique_rows) if trains else None,
            backward.sample_gradient(wanted) if weighs else None,
            None,
        )


# What `_Lookup.apply` comes to outside `torch.func`, after several microseconds of Python.
_quick_apply = super(torch.autograd.Function, _Lookup).apply


def lookup(
    parameter: Tensor,
    sample_weights: Tensor | None,
    tables: Tables,
    batch: Batch,
    settings: Settings,
    optimizer: FusedOptimizer | None = None,
) -> Tensor:
    """`parameter` takes the tables' gradient; with an `optimizer`, it is an empty placeholder."""
    if forward_ad._current_level >= 0:
        kind = "Dense" if settings.backward == "dense" else "Split"
        name = f"{kind}TableBatchedEmbeddingBagsCodegen"
        refuse_forward_mode(name, parameter, sample_weights, tables.weights, tables.managed)
    compiling = _is_compiling()
    if not torch.is_grad_enabled():
        if not compiling and optimizer is not None:
            optimizer.note_untracked_lookup()
        return _forward(sample_weights, tables, batch, settings)[0]
    apply: Callable[..., Tensor] = _Lookup.apply
    if compiling:
        optimizer = None
        if settings.backward == "sparse" and torch.compiler.is_dynamo_compiling():
            apply = torch.compiler.disable(apply, reason="graphs cannot hold sparse gradients")
    elif not torch._C._are_functorch_transforms_active():
        apply = _quick_apply
    return apply(parameter, sample_weights, (tables, batch, settings, optimizer))
