"""The fused backward under torch.compile, as one op that runs the optimizer's Python."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._arguments import Batch, Gradient, Update
from ._engine import Request, request_for
from ._fused import FusedOptimizer, by_handle
from ._runtime import library, ops
from ._runtime.torch_internals import current_node


def _backward(
    handle: Tensor,
    indices: Tensor,
    offsets: Tensor,
    sample_weights: Tensor | None,
    pooling_mode: int,
    bounds_mode: int,
    batch_sizes: Sequence[int] | None,
    widths: Sequence[int] | None,
    grad_output: Tensor,
    hyperparameters: Tensor,
    wanted: Tensor | None,
    trains: bool,
    weighs: bool,
) -> tuple[Tensor, Tensor]:
    """A compiled backward is one node that always runs whole, so this op decides as it runs."""
    optimizer = by_handle.get(int(handle))
    module = optimizer.module() if optimizer else None
    if optimizer is None or module is None:
        raise RuntimeError("the tables of a compiled lookup were deleted before its backward")
    FusedOptimizer.any_compiled = True
    trains = trains and _requested(module.placeholder_autograd_tensor)

    def kept(tensor: Any) -> Any:
        """Compiled code reuses its buffers before the update comes."""
        return tensor.clone() if trains and tensor is not None else tensor

    modes = pooling_mode, bounds_mode, batch_sizes, widths
    batch = Batch(kept(indices), kept(offsets), kept(sample_weights), *modes)
    gradient = Gradient(kept(grad_output), kept(hyperparameters))
    tables = module._tables()
    state = module._optimizer_arguments(tables.weights.dtype)
    update = Update(tables, batch, gradient, state, module._cache)
    of_samples = optimizer.step(update, wanted, trains, weighs)
    empty = hyperparameters.new_empty(0)
    return empty, torch.empty_like(empty) if of_samples is None else of_samples


def _requested(placeholder: Tensor) -> bool:
    """Whether the running node is to train. Its empty gradient is kept from `placeholder.grad`."""
    node = current_node()
    inputs = [edge[0] for edge in node.next_functions] if node is not None else []
    ours = [getattr(each, "variable", None) is placeholder for each in inputs]
    if not any(ours):
        return True
    request = request_for(inputs[ours.index(True)])

    def drop(gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
        hook.remove()
        return tuple(None if own else each for own, each in zip(ours, gradients, strict=True))

    if request is Request.ACCUMULATE:
        hook = node.register_hook(drop)
    return request is not Request.NOTHING


def _shapes(handle: Tensor, indices: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    FusedOptimizer.any_compiled = True
    *_, hyperparameters, _wanted, _trains, weighs = others
    return hyperparameters.new_empty(0), hyperparameters.new_empty(indices.shape if weighs else 0)


# The op claims to change `handle`, so that no compiler drops it for having an empty result.
library.define(
    "_tbe_compiled_backward(Tensor(a!) handle, Tensor indices, Tensor offsets, "
    "Tensor? sample_weights, int pooling_mode, int bounds_mode, SymInt[]? batch_sizes, "
    "SymInt[]? widths, Tensor grad_output, Tensor hyperparameters, Tensor? feature_requires_grad, "
    "bool trains, bool weighs) -> (Tensor, Tensor)",
    tags=[torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe],
)
library.impl("_tbe_compiled_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("oprack::_tbe_compiled_backward", _shapes, lib=library)
compiled_backward = ops._tbe_compiled_backward.default
