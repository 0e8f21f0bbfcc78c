"""Which of FBGEMM's options the modules implement, ignore or refuse."""

import enum
import os
from collections.abc import Collection
from typing import Any, NoReturn, TypeVar

from .enums import BoundsCheckMode, SparseType

Member = TypeVar("Member", bound=enum.Enum)

_BOUNDS_VARIABLE = "FBGEMM_TBE_BOUNDS_CHECK_MODE"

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

FLOATS = (SparseType.FP32, SparseType.FP16, SparseType.BF16)


class Options:
    """Reads one module's options, and names the module in its errors."""

    def __init__(self, module: type) -> None:
        self.module = module.__name__

    def invalid(self, problem: str) -> NoReturn:
        raise ValueError(f"{self.module}: {problem}")

    def refuse(self, option: str, instead: str = "") -> NoReturn:
        raise NotImplementedError(
            f"{self.module}: {option} is not supported{instead and '; use ' + instead}"
        )

    def refuse_if_set(self, **options: Any) -> None:
        for name, value in options.items():
            if value:
                self.refuse(f"{name}={value!r}")

    def choose(
        self, name: str, value: Any, kind: type[Member], supported: Collection[Member] = ()
    ) -> Member:
        """Return `value` as a supported member. It may be FBGEMM's own member, or a raw value."""
        raw = getattr(value, "value", value)
        member = next((member for member in kind if member.value == raw), None)
        if member is None:
            self.invalid(f"{name} must be a {kind.__name__}, but is {value!r}")
        if supported and member not in supported:
            self.refuse(f"{name}={member.name}", " or ".join(choice.name for choice in supported))
        return member

    def bounds_mode(self, value: Any) -> BoundsCheckMode:
        name, forced = "bounds_check_mode", os.environ.get(_BOUNDS_VARIABLE)
        if forced:
            name, value = _BOUNDS_VARIABLE, int(forced) if forced.isdecimal() else forced
        return BoundsCheckMode[self.choose(name, value, BoundsCheckMode).name.removeprefix("V2_")]

    def check_others(self, options: dict[str, Any]) -> None:
        for name, value in options.items():
            if name in _ONLY_WHEN_OFF:
                self.refuse_if_set(**{name: value})
            elif name not in _HINTS:
                raise TypeError(f"{self.module}: unexpected keyword argument {name!r}")
