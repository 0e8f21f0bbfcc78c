"""Reading a `state_dict`, whose tables may lie in other buffers than the module's own."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ._family import PLACES, Arrangement, Family
from ._layout import Layout
from ._optimizers import OPTIMIZERS
from .enums import EmbeddingLocation, EmbOptimType

_PLACE_OF = {int(location): place for place, location in PLACES.items()}
_PLACE_OF[int(EmbeddingLocation.MANAGED_CACHING)] = "uvm"
# Some releases of FBGEMM save these staging buffers, which hold nothing that training needs.
FBGEMM_SCRATCH = [
    f"res_{name}"
    for name in ("indices", "weights", "identities", "runtime_meta", "count", "copy_done")
]


class MismatchError(Exception):
    """The checkpoint is of other tables, or of another optimizer."""


def check_layout(state_dict: Mapping[str, Any], prefix: str, layout: Layout) -> None:
    for name, ours in layout.descriptions().items():
        saved = state_dict.get(prefix + name)
        if isinstance(saved, Tensor) and not saved.is_meta and saved.tolist() != ours:
            raise MismatchError(
                f"{prefix}{name} is {saved.tolist()} in the checkpoint but {ours} here: it was "
                "saved from other tables"
            )


def check_optimizer(
    state_dict: Mapping[str, Any], prefix: str, saved: str | None, ours: EmbOptimType
) -> None:
    """`saved` is the optimizer's name in the metadata. FBGEMM and safetensors files have none."""
    families: dict[int, list[Tensor]] = {
        number: [
            buffer
            for place in PLACES
            if isinstance(buffer := state_dict.get(f"{prefix}momentum{number}_{place}"), Tensor)
            and buffer.numel()
        ]
        for number in (1, 2)
    }
    states, count = OPTIMIZERS[ours].states, sum(map(bool, families.values()))
    if not states or not count:
        return
    if saved not in (None, ours.name):
        owner = saved
    elif count != len(states):
        owner = f"an optimizer with {count} tensors of state"
    elif states[-1].holds_squares and any(
        not buffer.is_meta and buffer.min() < 0 for buffer in families[len(states)]
    ):
        owner = "an optimizer such as LARS_SGD, whose state can be negative"
    else:
        return
    raise MismatchError(
        f"{prefix}momentum* is the state of {owner}, but these tables use {ours.name}. To load "
        "only the weights, drop those keys and pass strict=False."
    )


def read_family(
    state_dict: Mapping[str, Any], name: str, ours: Arrangement, layout: Layout
) -> Family | None:
    """Return the family whose keys start with `name`, or None if one of its buffers is missing."""
    buffers: dict[str, Any] = {place: state_dict.get(f"{name}_{place}") for place in PLACES}
    if not all(isinstance(buffer, Tensor) for buffer in buffers.values()):
        return None
    counts = {place: buffer.numel() for place, buffer in buffers.items()}
    filled = [place for place, count in counts.items() if count > 0]
    placements, places = state_dict.get(f"{name}_placements"), ours.places
    if len(filled) == 1:
        places = filled * len(places)
    elif isinstance(placements, Tensor) and not placements.is_meta:
        given = dict(zip(layout.feature_tables, placements.flatten().tolist(), strict=False))
        places = [_PLACE_OF.get(given.get(table, -1), "") for table in range(len(places))]
    saved = Arrangement(ours.sizes, places)
    if "" in places or any(saved.count(place) != count for place, count in counts.items()):
        raise MismatchError(
            f"size mismatch for {name}_*: the checkpoint has {counts}, which do not make up the "
            f"{sum(ours.sizes)} values of these tables"
        )
    return Family(saved, {place: buffer.detach() for place, buffer in buffers.items()})
