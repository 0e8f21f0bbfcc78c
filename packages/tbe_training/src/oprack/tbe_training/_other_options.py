"""FBGEMM's options that the fused module ignores, or accepts only while they are off."""

# These tune FBGEMM's use of memory, or describe the tables to other tools.
HINTS = frozenset(
    {
        "embedding_shard_info",
        "enforce_hbm",
        "multipass_prefetch_config",
        "res_params",
        "use_experimental_tbe",
        "uvm_host_mapped",
        "uvm_non_rowwise_momentum",
    }
)
# Features that are missing, and so accepted only while they are off.
ONLY_WHEN_OFF = frozenset(
    {
        "counter_based_regularization",
        "cowclip_regularization",
        "emainplace_mode",
        "enable_raw_embedding_streaming",
        "ensemble_mode",
        "extra_optimizer_config",
        "gather_uvm_cache_stats",
        "global_weight_decay",
        "is_qr_tbe",
        "preallocated_host_buffers",
        "record_cache_metrics",
        "stats_reporter_config",
        "tbe_input_multiplexer_config",
    }
)
