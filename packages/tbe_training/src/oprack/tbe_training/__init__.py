"""Table-batched embeddings with fused optimizers."""

from ._cache import CacheStatistics
from ._doctor import self_test
from ._runtime import build_info, check_errors
from .allocation import SplitState, apply_split_helper
from .dense_tables import DenseTableBatchedEmbeddingBagsCodegen
from .enums import (
    BoundsCheckMode,
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
)
from .graphed_step import GraphedStep
from .managed import is_uvm_tensor, new_unified_tensor
from .split_tables import SplitTableBatchedEmbeddingBagsCodegen

__all__ = [
    "BoundsCheckMode",
    "CacheStatistics",
    "ComputeDevice",
    "DenseTableBatchedEmbeddingBagsCodegen",
    "EmbOptimType",
    "EmbeddingLocation",
    "GraphedStep",
    "PoolingMode",
    "SparseType",
    "SplitState",
    "SplitTableBatchedEmbeddingBagsCodegen",
    "WeightDecayMode",
    "apply_split_helper",
    "build_info",
    "check_errors",
    "is_uvm_tensor",
    "new_unified_tensor",
    "self_test",
]
