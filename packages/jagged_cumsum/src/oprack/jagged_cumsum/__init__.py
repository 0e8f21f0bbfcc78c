"""Prefix sums, padding and selection for jagged tensors."""

from ._doctor import self_test
from ._runtime import build_info, check_errors
from .arithmetic import (
    jagged_dense_elementwise_add,
    jagged_dense_elementwise_add_jagged_output,
    jagged_dense_elementwise_mul,
)
from .cumsum import (
    asynchronous_batched_complete_cumsum,
    asynchronous_complete_cumsum,
    asynchronous_exclusive_cumsum,
    asynchronous_inclusive_cumsum,
)
from .index_select import (
    jagged_index_select,
    jagged_index_select_2d_forward_v2,
    keyed_jagged_index_select_dim1,
)
from .padding import dense_to_jagged, jagged_1d_to_dense, jagged_2d_to_dense, jagged_to_padded_dense
from .segments import offsets_range, segment_sum_csr
from .unique import jagged_unique_indices

__all__ = [
    "asynchronous_batched_complete_cumsum",
    "asynchronous_complete_cumsum",
    "asynchronous_exclusive_cumsum",
    "asynchronous_inclusive_cumsum",
    "build_info",
    "check_errors",
    "dense_to_jagged",
    "jagged_1d_to_dense",
    "jagged_2d_to_dense",
    "jagged_dense_elementwise_add",
    "jagged_dense_elementwise_add_jagged_output",
    "jagged_dense_elementwise_mul",
    "jagged_index_select",
    "jagged_index_select_2d_forward_v2",
    "jagged_to_padded_dense",
    "jagged_unique_indices",
    "keyed_jagged_index_select_dim1",
    "offsets_range",
    "segment_sum_csr",
    "self_test",
]
