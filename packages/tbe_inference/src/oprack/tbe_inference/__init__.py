"""Quantized embedding tables for serving."""

from ._doctor import self_test
from ._runtime import build_info, check_errors
from .enums import BoundsCheckMode, EmbeddingLocation, PoolingMode, SparseType
from .merging import all_to_one_device, merge_pooled_embeddings, sum_reduce_to_one
from .sizes import rounded_row_size_in_bytes, unpadded_row_size_in_bytes
from .tables import IntNBitTableBatchedEmbeddingBagsCodegen
from .torchscript import convert_torchscript
from .traced import (
    bounds_check_indices,
    int_nbit_split_embedding_codegen_lookup_function,
    pruned_array_lookup,
)

__all__ = [
    "BoundsCheckMode",
    "EmbeddingLocation",
    "IntNBitTableBatchedEmbeddingBagsCodegen",
    "PoolingMode",
    "SparseType",
    "all_to_one_device",
    "bounds_check_indices",
    "build_info",
    "check_errors",
    "convert_torchscript",
    "int_nbit_split_embedding_codegen_lookup_function",
    "merge_pooled_embeddings",
    "pruned_array_lookup",
    "rounded_row_size_in_bytes",
    "self_test",
    "sum_reduce_to_one",
    "unpadded_row_size_in_bytes",
]
