"""What FBGEMM has and oprack lacks, by feature."""

from typing import Any, NoReturn

_SSD = "SSD or key-value tables"

OPS = {
    "padded FP8 rows": ["FloatToPaddedFP8RowwiseQuantized", "PaddedFP8RowwiseQuantizedToFloat"],
    _SSD: ["block_bucketize_sparse_features_2d_weights"],
    "UVM cache ops, only the cache inside the table module": [
        "lfu_cache_populate",
        "linearize_cache_indices",
        "lru_cache_populate",
        "lxu_cache_flush",
        "lxu_cache_lookup",
    ],
    "managed memory, only the pinned memory of new_unified_tensor": ["new_managed_tensor"],
    "zero-collision hashing": ["create_zch_buffer", "zero_collision_hash"],
    "in-training embedding pruning (ITEP)": [
        "init_address_lookup",
        "prune_embedding_tables",
        "remap_indices_update_utils",
    ],
    "batched or preshuffled INT4 GEMMs": [
        "bf16i4bf16_rowwise_batched",
        "bf16i4bf16_shuffled",
        "bf16i4bf16_shuffled_batched",
        "f8i4bf16_shuffled",
        "preshuffle_i4",
    ],
}

# Classes and functions, which clients import whether they use them or not.
NAMES = {
    _SSD: [
        "EvictionPolicy",
        "KVEmbeddingInference",
        "KVZCHParams",
        "PartiallyMaterializedTensor",
        "SSDTableBatchedEmbeddingBags",
    ],
    "TBE statistics reporting": ["TBEStatsReporterConfig"],
    "counter-based or global weight decay": [
        "CounterBasedRegularizationDefinition",
        "CowClipDefinition",
        "GlobalWeightDecayDefinition",
    ],
    "batched or preshuffled INT4 GEMMs": ["quantize_int4_preshuffle"],
    "Triton row quantizer, only the op quantize_fp8_per_row": ["quantize_fp8_row"],
}


def lacks(feature: str) -> str:
    return (
        f"oprack stands in for FBGEMM here, and has no {feature}. To use FBGEMM, install it and "
        "leave OPRACK_REPLACE_FBGEMM unset."
    )


def placeholder(name: str, reason: str) -> type:
    """A class of its own, for clients to subclass and test for, that cannot be called."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(f"{name}: {reason}")

    return type(name, (), {"__new__": refuse, "__module__": __name__, "__doc__": reason})


globals().update(
    {name: placeholder(name, lacks(feature)) for feature in NAMES for name in NAMES[feature]}
)
