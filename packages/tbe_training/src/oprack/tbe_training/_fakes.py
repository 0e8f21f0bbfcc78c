"""The shapes of the ops' results, for tracing and the meta device."""

from typing import Any

import torch
from torch import Tensor

from ._arguments import Batch, ForwardOptions, Gradient, Tables
from ._layout import Summary
from ._runtime import fake
from .enums import PoolingMode


def split_groups(arguments: tuple[Any, ...], *kinds: Any) -> list[Any]:
    """The groups that `arguments` start with, and then those that are left."""
    rest = iter(arguments)
    return [*(kind(*(next(rest) for _ in kind._fields)) for kind in kinds), *rest]


@fake("_tbe_forward")
def forward_results(*arguments: Any) -> tuple[Tensor, Tensor]:
    tables, batch, options = split_groups(arguments, Tables, Batch, ForwardOptions)
    layout, sizes, widths = Summary.of(tables.layout), batch.batch_sizes, batch.widths
    if sizes and widths:
        ranks = len(sizes) // len(widths)
        shape = [sum(size * widths[i // ranks] for i, size in enumerate(sizes))]
    elif batch.pooling_mode == PoolingMode.NONE:
        shape = [batch.indices.shape[0], layout.max_width]
    else:
        shape = [(batch.offsets.shape[0] - 1) // tables.features.shape[0], layout.total_width]
    output = tables.weights.new_empty(shape, dtype=options.output_dtype or torch.float32)
    return output, torch.empty_like(options.hyperparameters)


@fake("_tbe_sample_gradient")
def _sample_gradient(*arguments: Any) -> Tensor:
    tables, batch, *_ = split_groups(arguments, Tables, Batch)
    return tables.weights.new_empty(batch.indices.shape, dtype=torch.float32)


@fake("_tbe_sparse_gradient")
def _sparse_gradient(*arguments: Any) -> tuple[Tensor, Tensor]:
    tables, _, _, capacity = split_groups(arguments, Tables, Batch, Gradient)
    width = Summary.of(tables.layout).max_width
    return tables.features.new_empty(capacity), tables.weights.new_empty(capacity, width)


@fake("_tbe_update")
@fake("_tbe_copy_blocks")
def _nothing(*_: Any) -> None:
    return None
