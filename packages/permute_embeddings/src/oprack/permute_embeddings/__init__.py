"""Regrouping of pooled embeddings."""

from ._doctor import self_test
from ._runtime import build_info, check_errors
from .permute import permute_multi_embedding, permute_multi_embedding_function
from .regroup import kt_regroup_arguments, regroup_keyed_tensor

__all__ = [
    "build_info",
    "check_errors",
    "kt_regroup_arguments",
    "permute_multi_embedding",
    "permute_multi_embedding_function",
    "regroup_keyed_tensor",
    "self_test",
]
