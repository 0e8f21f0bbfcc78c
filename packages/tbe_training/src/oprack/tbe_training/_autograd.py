"""The lookup, and its three backwards: a fused step, a dense gradient, or a sparse one."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ._arguments import (
    Batch,
    ForwardOptions,
    Gradient,
    OptimizerArguments,
    Settings,
    Tables,
    Update,
)
from ._cache import RowCache
from ._compiled_backward import compiled_backward
from ._compiled_forward import compiled_cached_forward
from ._fused import FusedOptimizer
from ._runtime import ops, refuse_forward_mode
from ._runtime.torch_internals import (
    in_forward_mode,
    in_transform,
    is_exporting,
    kernel_of,
    retains_graph,
    shorten_function,
)

__all__ = ["Settings", "Training", "lookup"]  # Pickled modules name `Settings` as a member of this.

_forward_op = ops._tbe_forward.default
_forward_kernel = kernel_of(_forward_op)


class Training(NamedTuple):
    """What a lookup's backward needs besides the tables and the batch."""

    kind: str  # `Settings.backward`.
    feature_requires_grad: Tensor | None
    unique_rows: int | None = None  # For a sparse gradient.
    # For a fused step. Compiled code cannot hold the optimizer or the cache, and uses a handle.
    state: OptimizerArguments | None = None
    optimizer: FusedOptimizer | None = None
    cache: RowCache | None = None
    handle: Tensor | None = None
    has_cache: bool = False


def _forward(
    tables: Tables, batch: Batch, options: ForwardOptions, training: Training
) -> tuple[Tensor, Tensor]:
    """Return the output, and a copy of the hyperparameters."""
    if not is_compiling():
        if training.cache is not None:
            return training.cache.lookup(tables, batch, options)
        return _forward_kernel(*tables, *batch, *options)
    if training.has_cache:
        return compiled_cached_forward(training.handle, *tables, *batch, *options)
    if not is_exporting():
        return _forward_op(*tables, *batch, *options)
    # AOTInductor of torch 2.11 garbles a dtype argument, so exported programs cast afterwards.
    uncast = ForwardOptions(options.hyperparameters, options.bad_count, None, options.dense)
    output, hyperparameters = _forward_op(*tables, *batch, *uncast)
    return output.to(options.output_dtype), hyperparameters


def _dense_gradient(tables: Tables, batch: Batch, gradient: Gradient) -> Tensor:
    """What SGD adds to zeros, at the learning rate of -1 that the module passes."""
    sums = torch.zeros_like(tables.weights)
    target = Tables(sums, None, tables.features, tables.layout, None)
    ops._tbe_update.default(*target, *batch, *gradient, *OptimizerArguments())
    return sums


def _sparse_gradient(
    tables: Tables, batch: Batch, gradient: Gradient, unique_rows: int | None
) -> Tensor:
    most = min(len(batch.indices), len(tables.weights))
    capacity = most if unique_rows is None else min(most, unique_rows)
    rows, values = ops._tbe_sparse_gradient.default(*tables, *batch, *gradient, capacity)
    return torch.sparse_coo_tensor(rows[None], values, tables.weights.shape, check_invariants=False)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        parameter: Tensor,
        sample_weights: Tensor | None,
        groups: tuple[Tables, Batch, ForwardOptions, Training],
    ) -> Tensor:
        tables, batch, options, training = groups
        output, hyperparameters = _forward(tables, batch, options, training)
        # Saving the parameter makes it an error to change it before a backward that reads it.
        weighs = sample_weights is not None and sample_weights.requires_grad
        ctx.save_for_backward(
            batch.indices,
            batch.offsets,
            sample_weights,
            hyperparameters,
            training.feature_requires_grad if weighs else None,
            parameter if weighs else None,
        )
        # The tables are not saved like the rest: another step may rightly change them first.
        ctx.groups = tables, training
        ctx.modes = batch.pooling_mode, batch.bounds_mode, batch.batch_sizes, batch.widths
        if training.optimizer is not None:
            training.optimizer.expect(ctx)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        indices, offsets, sample_weights, hyperparameters, wanted, _ = ctx.saved_tensors
        tables, training = ctx.groups
        compiling, fused, optimizer = is_compiling(), training.kind == "fused", training.optimizer
        if not compiling and not retains_graph():
            ctx.groups = None  # Or a loss that is kept would keep the tables.
            if optimizer is not None:
                optimizer.lookups.discard(weakref.ref(ctx))
        trains = ctx.needs_input_grad[0]
        weighs = sample_weights is not None and ctx.needs_input_grad[1]
        if torch.is_grad_enabled():
            if weighs or (not fused and grad_output.requires_grad):
                raise RuntimeError("table-batched embeddings have no second derivative")
            grad_output = grad_output.detach()
        batch = Batch(indices, offsets, sample_weights, *ctx.modes)
        gradient = Gradient(grad_output, hyperparameters)

        if fused and compiling:
            empty, of_samples = compiled_backward(
                training.handle, *batch, *gradient, wanted, trains, weighs
            )
            return empty if trains else None, of_samples if weighs else None, None
        if fused:
            update = Update(tables, batch, gradient, training.state, training.cache)
            return *optimizer.backward(ctx, update, wanted, trains, weighs), None

        tables = Tables(tables.weights.detach(), None, tables.features, tables.layout, None)
        of_tables = of_samples = None
        if trains and training.kind == "dense":
            of_tables = _dense_gradient(tables, batch, gradient)
        elif trains:
            of_tables = _sparse_gradient(tables, batch, gradient, training.unique_rows)
        if weighs:
            of_samples = ops._tbe_sample_gradient.default(*tables, *batch, *gradient, wanted)
        return of_tables, of_samples, None


_quick_apply = shorten_function(_Lookup)


def lookup(
    parameter: Tensor, tables: Tables, batch: Batch, options: ForwardOptions, training: Training
) -> Tensor:
    """`parameter` takes the tables' gradient; for a fused step, it is an empty placeholder."""
    if in_forward_mode():
        name = ("Dense" if options.dense else "Split") + "TableBatchedEmbeddingBagsCodegen"
        refuse_forward_mode(
            name, parameter, batch.sample_weights, tables.weights, tables.managed_weights
        )
    if not torch.is_grad_enabled():
        if training.optimizer is not None:
            training.optimizer.note_untracked_lookup()
        return _forward(tables, batch, options, training)[0]
    apply: Callable[..., Tensor] = _Lookup.apply
    if is_compiling():
        if training.kind == "sparse" and torch.compiler.is_dynamo_compiling():
            apply = torch.compiler.disable(apply, reason="graphs cannot hold sparse gradients")
    elif not in_transform():
        apply = _quick_apply
    return apply(parameter, batch.sample_weights, (tables, batch, options, training))
