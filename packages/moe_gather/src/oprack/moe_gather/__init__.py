"""Routing, gathering and combining tokens for mixture-of-experts layers."""

from ._doctor import self_test
from ._runtime import build_info, check_errors
from .dispatch_combine import RoutePlan, combine, dispatch
from .gather import (
    gather_along_first_dim,
    gather_scale_dense_tokens,
    gather_scale_quant_dense_tokens,
)
from .scatter import (
    scatter_add_along_first_dim,
    scatter_add_dense_tokens,
    scatter_add_padded_tokens,
)
from .shuffling import combine_shuffling, index_shuffling, split_shuffling
from .silu import silu_mul, silu_mul_quant

__all__ = [
    "RoutePlan",
    "build_info",
    "check_errors",
    "combine",
    "combine_shuffling",
    "dispatch",
    "gather_along_first_dim",
    "gather_scale_dense_tokens",
    "gather_scale_quant_dense_tokens",
    "index_shuffling",
    "scatter_add_along_first_dim",
    "scatter_add_dense_tokens",
    "scatter_add_padded_tokens",
    "self_test",
    "silu_mul",
    "silu_mul_quant",
    "split_shuffling",
]
