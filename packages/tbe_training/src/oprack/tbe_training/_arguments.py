"""The groups that the table ops' arguments come in.

An op takes its groups one after another, as in `op(*tables, *batch, *options)`. csrc/ops/groups.h
has a struct for each, with the same fields in the same order.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from ._cache import RowCache


class Settings(NamedTuple):
    """What is fixed when a module is built. Pickles of 0.1.0 hold the first five."""

    layout: tuple[int, ...]
    pooling_mode: int
    bounds_mode: int
    optimizer: int
    output_dtype: torch.dtype
    backward: Literal["fused", "dense", "sparse"] = "fused"


class Tables(NamedTuple):
    weights: Tensor
    managed_weights: Tensor | None
    features: Tensor
    layout: Sequence[int]
    labels: Tensor | None


class Batch(NamedTuple):
    indices: Tensor
    offsets: Tensor
    sample_weights: Tensor | None
    pooling_mode: int
    bounds_mode: int
    # Of a variable batch: the bags of each feature from each rank, and each feature's width.
    batch_sizes: Sequence[int] | None = None
    widths: Sequence[int] | None = None


class ForwardOptions(NamedTuple):
    hyperparameters: Tensor
    bad_count: Tensor
    output_dtype: torch.dtype | None
    dense: bool


class Gradient(NamedTuple):
    grad_output: Tensor
    hyperparameters: Tensor  # As the forward saw them.


class OptimizerArguments(NamedTuple):
    """By default, SGD without stochastic rounding."""

    optimizer: int = 0
    momentum1: Tensor | None = None
    managed_momentum1: Tensor | None = None
    momentum2: Tensor | None = None
    managed_momentum2: Tensor | None = None
    step: Tensor | None = None
    rounding_state: Tensor | None = None


class CacheArguments(NamedTuple):
    cached_tables: Tensor
    directory: Tensor
    line_rows: Tensor
    last_used: Tensor
    dirty: Tensor
    counters: Tensor
    stored_weights: Tensor
    cached_weights: Tensor
    stored_momentum1: Tensor | None = None
    cached_momentum1: Tensor | None = None
    stored_momentum2: Tensor | None = None
    cached_momentum2: Tensor | None = None


class Update(NamedTuple):
    """The groups of `_tbe_update`, and the cache that the tables may have."""

    tables: Tables
    batch: Batch
    gradient: Gradient
    optimizer: OptimizerArguments
    cache: "RowCache | None"
