"""Which of FBGEMM's options the module implements, ignores or refuses."""

import enum
from collections.abc import Collection
from typing import Any, NoReturn, TypeVar

Member = TypeVar("Member", bound=enum.Enum)

MODULE = "SplitTableBatchedEmbeddingBagsCodegen"

# These tune a cache for tables outside GPU memory, or describe the tables to other tools.
_HINTS = frozenset(
    {
        "cache_algorithm",
        "cache_load_factor",
        "cache_precision",
        "cache_reserved_memory",
        "cache_sets",
        "embedding_shard_info",
        "enforce_hbm",
        "multipass_prefetch_config",
        "prefetch_pipeline",
        "res_params",
        "use_experimental_tbe",
        "uvm_host_mapped",
        "uvm_non_rowwise_momentum",
    }
)
# Features that are missing, and so accepted only while they are off.
_ONLY_WHEN_OFF = frozenset(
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


def refuse(option: str, instead: str = "") -> NoReturn:
    raise NotImplementedError(
        f"{MODULE}: {option} is not supported{instead and '; use ' + instead}"
    )


def refuse_if_set(**options: Any) -> None:
    for name, value in options.items():
        if value:
            refuse(f"{name}={value!r}")


def choose(name: str, value: Any, kind: type[Member], supported: Collection[Member]) -> Member:
    """Return `value` as one of `supported`. It may be FBGEMM's own enum member, or a raw value."""
    try:
        member = kind(getattr(value, "value", value))
    except ValueError:
        raise ValueError(f"{MODULE}: {name} must be a {kind.__name__}, but is {value!r}") from None
    if member not in supported:
        refuse(f"{name}={member.name}", " or ".join(choice.name for choice in supported))
    return member


def check_other_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name in _ONLY_WHEN_OFF:
            refuse_if_set(**{name: value})
        elif name not in _HINTS:
            raise TypeError(f"{MODULE}: unexpected keyword argument {name!r}")
