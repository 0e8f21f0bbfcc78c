"""The shapes of the ops' results, for tracing and the meta device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._runtime import fake
from .enums import PoolingMode


@fake("_tbe_lookup")
def _lookup(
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
    managed: Tensor | None = None,
    sample_weights: Tensor | None = None,
    batch_sizes: Sequence[int] | None = None,
    widths: Sequence[int] | None = None,
    *_: Any,
) -> tuple[Tensor, Tensor]:
    if batch_sizes and widths:
        ranks = len(batch_sizes) // len(widths)
        shape = [sum(size * widths[i // ranks] for i, size in enumerate(batch_sizes))]
    elif pooling_mode == PoolingMode.NONE:
        shape = [indices.shape[0], layout[3]]
    else:
        shape = [(offsets.shape[0] - 1) // features.shape[0], layout[2]]
    output = weights.new_empty(shape, dtype=output_dtype or torch.float32)
    return output, torch.empty_like(hyperparameters)


@fake("_tbe_sample_gradient")
def _sample_gradient(
    weights: Tensor, features: Tensor, layout: list[int], indices: Tensor, *_: Any
) -> Tensor:
    return weights.new_empty(indices.shape, dtype=torch.float32)


@fake("_tbe_sparse_gradient")
def _sparse_gradient(
    weights: Tensor, features: Tensor, layout: list[int], *others: Any
) -> tuple[Tensor, Tensor]:
    capacity = others[6]
    return features.new_empty(capacity), weights.new_empty(capacity, layout[3])


@fake("_tbe_pinned_empty")
def _pinned_empty(like: Tensor, count: int) -> Tensor:
    return like.new_empty(count)


@fake("_tbe_update")
@fake("_tbe_copy_blocks")
def _nothing(*_: Any) -> None:
    return None
