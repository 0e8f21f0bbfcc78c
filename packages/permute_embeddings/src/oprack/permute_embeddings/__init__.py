"""Permuting and sharding sparse features and pooled embeddings."""

from ._doctor import self_test
from ._runtime import build_info, check_errors
from .ads import reorder_batched_ad_indices, reorder_batched_ad_lengths
from .bucketize import (
    block_bucketize_sparse_features,
    block_bucketize_sparse_features_inference,
    bucketize_sparse_features,
)
from .index_select import batch_index_select_dim0, group_index_select_dim0
from .permute import permute_multi_embedding, permute_multi_embedding_function
from .pooled import (
    permute_pooled_embs,
    permute_pooled_embs_auto_grad,
    permute_pooled_embs_auto_grad_split,
    permute_pooled_embs_split,
)
from .regroup import Regroup, kt_regroup_arguments, regroup_keyed_tensor
from .sparse_data import (
    expand_into_jagged_permute,
    invert_permute,
    permute_1D_sparse_data,
    permute_2D_sparse_data,
    permute_2D_sparse_data_input1D,
)

__all__ = [
    "Regroup",
    "batch_index_select_dim0",
    "block_bucketize_sparse_features",
    "block_bucketize_sparse_features_inference",
    "bucketize_sparse_features",
    "build_info",
    "check_errors",
    "expand_into_jagged_permute",
    "group_index_select_dim0",
    "invert_permute",
    "kt_regroup_arguments",
    "permute_1D_sparse_data",
    "permute_2D_sparse_data",
    "permute_2D_sparse_data_input1D",
    "permute_multi_embedding",
    "permute_multi_embedding_function",
    "permute_pooled_embs",
    "permute_pooled_embs_auto_grad",
    "permute_pooled_embs_auto_grad_split",
    "permute_pooled_embs_split",
    "regroup_keyed_tensor",
    "reorder_batched_ad_indices",
    "reorder_batched_ad_lengths",
    "self_test",
]
