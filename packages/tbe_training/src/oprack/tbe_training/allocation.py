"""FBGEMM's hook for allocating the tables and their optimizer state."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._family import PLACES, Arrangement, Family, allocate
from .enums import EmbeddingLocation


class SplitState(NamedTuple):
    """How many values each of three flat buffers has, and each table's location and start."""

    dev_size: int
    host_size: int
    uvm_size: int
    placements: list[EmbeddingLocation]
    offsets: list[int]


def apply_split_helper(
    persistent_state_fn: Callable[[str, Tensor], None],
    set_attr_fn: Callable[[str, Any], None],
    current_device: torch.device,
    use_cpu: bool,
    feature_table_map: list[int],
    split: SplitState,
    prefix: str,
    dtype: torch.dtype,
    enforce_hbm: bool = False,
    make_dev_param: bool = False,
    dev_reshape: tuple[int, ...] | None = None,
    uvm_tensors_log: list[str] | None = None,
    uvm_host_mapped: bool = False,
    make_persistent: bool = False,
    preallocated_host_buffer: Tensor | None = None,
) -> None:
    """Make the zeroed buffers `<prefix>_dev`, `_host` and `_uvm`, and those that describe them.

    Buffers go to `persistent_state_fn`, and lists and parameters to `set_attr_fn`. The fused module
    calls `oprack.tbe_training.apply_split_helper` as it is built, for "weights" and for each of
    "momentum1" and "momentum2" that it has, and keeps the three buffers. So a replacement can give
    them other initial values. The options after `dev_reshape` are ignored, but for the last, which
    must be None.
    """
    if preallocated_host_buffer is not None:
        raise NotImplementedError("apply_split_helper: preallocated_host_buffer is not supported")
    for name, dtype_of_list in (("placements", torch.int32), ("offsets", torch.int64)):
        per_table = getattr(split, name)
        set_attr_fn(f"{prefix}_physical_{name}", per_table)
        numbers = [int(per_table[table]) for table in feature_table_map]
        per_feature = torch.tensor(numbers, dtype=dtype_of_list, device=current_device)
        persistent_state_fn(f"{prefix}_{name}", per_feature)
    for place in PLACES:
        buffer = allocate(place, getattr(split, f"{place}_size"), dtype, current_device).zero_()
        if place == "dev" and dev_reshape is not None and buffer.numel():
            buffer = buffer.view(dev_reshape)
        if place == "dev" and make_dev_param:
            set_attr_fn(f"{prefix}_dev", torch.nn.Parameter(buffer))
        else:
            persistent_state_fn(f"{prefix}_{place}", buffer)


def new_family(
    prefix: str,
    wanted: Arrangement,
    feature_tables: list[int],
    dtype: torch.dtype,
    device: torch.device,
) -> Family:
    """Allocate through `apply_split_helper`, or through what a client has put in its place."""
    sizes = (wanted.count(place) for place in ("dev", "host", "uvm"))
    split = SplitState._make([*sizes, [PLACES[place] for place in wanted.places], wanted.offsets()])
    made: dict[str, Any] = {}
    sys.modules[__name__.rpartition(".")[0]].apply_split_helper(
        *(made.__setitem__, made.__setitem__, device, "host" in wanted.places, feature_tables),
        *(split, prefix, dtype, False, False, None, []),
        uvm_host_mapped=True,
        make_persistent=False,
        preallocated_host_buffer=None,
    )
    buffers = {}
    for place in PLACES:
        empty, count = torch.empty(0, dtype=dtype, device=device), wanted.count(place)
        buffer = made.get(f"{prefix}_{place}", empty) if count else empty
        if (buffer.numel(), buffer.dtype, buffer.device) != (count, dtype, empty.device):
            raise ValueError(
                f"apply_split_helper must make {prefix}_{place} {count} values of {dtype} on "
                f"{empty.device}, but made {buffer.numel()} of {buffer.dtype} on {buffer.device}"
            )
        buffers[place] = buffer.detach().flatten()
    return Family(wanted, buffers)
