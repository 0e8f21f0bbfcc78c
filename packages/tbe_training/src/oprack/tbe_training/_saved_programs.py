"""Loads programs that 0.1.0 and 0.2.0 exported.

`torch.export.load` offers no hook, and finds their lookups by the op's name. Nothing else calls it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._arguments import Batch, ForwardOptions, Tables
from ._layout import Summary
from ._runtime import define_op, ops


def _lookup(
    weights: Tensor,
    features: Tensor,
    layout: Sequence[int],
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
    step: Tensor | None = None,
    rounding_state: Tensor | None = None,
    dense: bool = False,
) -> tuple[Tensor, Tensor]:
    if len(layout) < len(Summary._fields):
        layout = [*layout, -1]  # 0.1.0 did not save `max_rows`.
    return ops._tbe_forward.default(
        *Tables(weights, managed, features, layout, None),
        *Batch(indices, offsets, sample_weights, pooling_mode, bounds_mode, batch_sizes, widths),
        *ForwardOptions(hyperparameters, bad_count, output_dtype, dense),
    )


define_op(
    "_tbe_lookup(Tensor weights, Tensor features, SymInt[] layout, Tensor indices, "
    "Tensor offsets, int pooling_mode, int bounds_mode, Tensor hyperparameters, "
    "Tensor(a!) bad_count, ScalarType? output_dtype, Tensor? managed=None, "
    "Tensor? sample_weights=None, SymInt[]? batch_sizes=None, SymInt[]? widths=None, "
    "Tensor(b!)? step=None, Tensor(c!)? rounding_state=None, bool dense=False) -> (Tensor, Tensor)",
    _lookup,
)
