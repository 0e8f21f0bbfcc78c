"""What the modules hand to a lookup and its backward."""

from collections.abc import Sequence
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
    labels: Tensor
    handle: Tensor | None = None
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


class Backward(NamedTuple):
    """One lookup and the gradient of its output. `hyperparameters` are as its forward saw them."""

    tables: Tables
    settings: Settings
    indices: Tensor
    offsets: Tensor
    hyperparameters: Tensor
    grad_output: Tensor
    sample_weights: Tensor | None
    batch_sizes: Sequence[int]
    widths: Sequence[int]

    def shared(self) -> tuple[Any, ...]:
        """The arguments that follow the weights in every op of the backward."""
        tables, settings, indices, offsets, values, grad = self[:6]
        return tables.features, settings[0], indices, offsets, *settings[1:3], values, grad

    def sample_gradient(self, feature_requires_grad: Tensor | None) -> Tensor:
        return ops._tbe_sample_gradient.default(
            self.tables.weights.detach(),
            *self.shared(),
            feature_requires_grad,
            self.tables.managed,
            self.batch_sizes,
            self.widths,
        )
