"""The buffers of the fused module, under FBGEMM's names, and moving, copying and loading them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ._base import TableModule
from ._cache import RowCache
from ._cache_layout import CachedTable, CacheOptions, plan_cache
from ._cached_view import CachedView
from ._checkpoint import FBGEMM_SCRATCH, read_family
from ._family import PLACES, Arrangement, Family
from ._layout import Layout
from ._memory import check_can_pin, free_bytes
from ._optimizers import Optimizer
from .allocation import new_family
from .enums import EmbeddingLocation, PoolingMode, SparseType


class _Allocation(NamedTuple):
    """All that the tables need on a device. Making it changes nothing, so it may fail."""

    place: str
    buffers: dict[str, dict[str, Tensor]]  # By family and place.
    cache: RowCache | None


class TableStorage(TableModule):
    """Holds the families "weights" and, if the optimizer has them, "momentum1" and "momentum2".

    On the CPU a family is in `<family>_host`. On a GPU it is in `<family>_dev`, but for what
    tables in host memory have per weight, which is in `<family>_uvm`. The other buffers are empty.
    """

    weights_host: Tensor
    weights_dev: Tensor
    weights_uvm: Tensor
    bounds_check_warning: Tensor
    rounding_state: Tensor
    iter: Tensor
    _cache_options: CacheOptions | None = None
    _cache: RowCache | None = None

    def __init__(
        self,
        layout: Layout,
        pooling_mode: PoolingMode,
        locations: list[EmbeddingLocation],
        device: torch.device,
        dtype: torch.dtype,
        optimizer: Optimizer,
        stochastic_rounding: bool,
        cache_options: CacheOptions | None,
    ) -> None:
        super().__init__(layout, pooling_mode)
        self.stochastic_rounding = stochastic_rounding
        pinned = EmbeddingLocation.MANAGED, EmbeddingLocation.MANAGED_CACHING
        self._managed = [location in pinned for location in locations]
        self._cache_options = cache_options
        self._per_row = {"weights": False}
        self._per_row |= {f"momentum{i}": s.per_row for i, s in enumerate(optimizer.states, 1)}
        self._seed = torch.initial_seed() % 2**63

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        # Makes the output require grad, which is what brings the fused update into backward.
        self.placeholder_autograd_tensor = nn.Parameter(zeros(0, dtype=torch.float32))
        place = "host" if locations[0] == EmbeddingLocation.HOST else "dev"
        self._install(self._allocate(place, device, dtype, {}))
        self.register_buffer("bounds_check_warning", zeros(1))
        self.register_buffer("table_wise_cache_miss", zeros(0))
        self.register_buffer("lxu_cache_weights", zeros(0, 0, dtype=dtype))
        self.register_buffer("rounding_state", zeros(1) + self._seed)
        if optimizer.counts_steps:
            self.register_buffer("iter", zeros(1))

    def _flat(self, family: str) -> Tensor:
        return getattr(self, f"{family}_{self._place}")

    @property
    def current_device(self) -> torch.device:
        return self._flat("weights").device

    def _arrangement(self, family: str, place: str = "") -> Arrangement:
        per_row, place = self._per_row[family], place or self._place
        pins = place == "dev" and not per_row
        places = ["uvm" if managed and pins else place for managed in self._managed]
        return Arrangement(self._layout.rows if per_row else self._layout.sizes, places)

    def _family(self, family: str) -> Family:
        buffers = {place: getattr(self, f"{family}_{place}") for place in PLACES}
        return Family(self._arrangement(family), buffers)

    def _split(self, family: str) -> list[Tensor]:
        """Each table's part of a family, as a view of [rows] or [rows, width]."""
        views = self._family(family).tables()
        if self._per_row[family]:
            return views
        return [view.view(shape) for view, shape in zip(views, self._layout.shapes, strict=True)]

    def split_embedding_weights(self) -> list[Tensor]:
        return self._split("weights")

    def _allocate(
        self, place: str, device: torch.device, dtype: torch.dtype, sources: Mapping[str, Family]
    ) -> _Allocation:
        """Buffers that are new, or have the values of `sources`. State stays fp32."""
        wanted = {family: self._arrangement(family, place) for family in self._per_row}
        dtypes = dict.fromkeys(wanted, torch.float32) | {"weights": dtype}
        pinned = {name: count for name, each in wanted.items() if (count := each.count("uvm"))}
        pins = bool(pinned) and device.type != "meta"
        if pins and not sources:  # All at once, since pinning takes long.
            check_can_pin(sum(count * dtypes[name].itemsize for name, count in pinned.items()))
        trains = dtype in (torch.float32, torch.float16, torch.bfloat16)
        cache_options, buffers = self._cache_options if pins and trains else None, {}
        for name, arrangement in wanted.items():
            if source := sources.get(name):
                buffers[name] = {
                    each: source.as_buffer(
                        arrangement.tables_in(each), each, dtypes[name], device, bool(cache_options)
                    )
                    for each in PLACES
                }
            else:
                fresh = new_family(name, arrangement, self.feature_table_map, dtypes[name], device)
                buffers[name] = fresh.buffers
        if cache_options is None:
            return _Allocation(place, buffers, None)

        stored, weights = {name: buffers[name]["uvm"] for name in pinned}, wanted["weights"]
        tables = list(map(CachedTable, weights.firsts(), weights.offsets(), self.dims))
        value_bytes = sum(values.itemsize for values in stored.values())
        layout = plan_cache(
            tables,
            self._layout.rows,
            cache_options,
            value_bytes,
            free_bytes(stored["weights"].device),
        )
        cache = RowCache(layout, stored)
        for name, values in stored.items():
            buffers[name]["uvm"] = CachedView.over(values, cache, values)
        return _Allocation(place, buffers, cache)

    def _install(self, allocation: _Allocation) -> None:
        self._place, self._cache = allocation.place, allocation.cache
        for family, buffers in allocation.buffers.items():
            for place, buffer in buffers.items():
                name = f"{family}_{place}"
                # Tools such as `AveragedModel` pair buffers by position, so each keeps its place.
                if isinstance(buffer, nn.Parameter):
                    self._buffers.pop(name, None)
                    self.register_parameter(name, buffer)
                else:
                    self._parameters.pop(name, None)
                    self.register_buffer(name, buffer)

    def _checked_cache(self) -> RowCache | None:
        for family, stored in self._cache.stored.items() if self._cache else ():
            buffer = self._buffers[f"{family}_uvm"]
            if buffer is None or buffer.data_ptr() != stored.data_ptr():
                raise RuntimeError(
                    f"{type(self).__name__}: {family}_uvm was replaced, which MANAGED_CACHING "
                    "tables cannot follow; copy into it instead"
                )
        return self._cache

    def _derive(self) -> None:
        """Rebuild, on the weights' device, all that follows from the constructor's arguments."""
        device, dtype, layout = self.current_device, self._flat("weights").dtype, self._layout
        described = layout.descriptions()
        for family in self._per_row:
            arrangement = self._arrangement(family)
            described[f"{family}_offsets"] = layout.per_feature(arrangement.offsets())
            locations = [int(PLACES[place]) for place in arrangement.places]
            if family == "weights" and self._place == "dev" and self._cache_options:
                for table in self._cache_options.tables:
                    locations[table] = int(EmbeddingLocation.MANAGED_CACHING)
            described[f"{family}_placements"] = layout.per_feature(locations)
        self._describe(described, device)

        weights = self._arrangement("weights")
        self.weights_physical_offsets = weights.offsets()
        # A cache knows where each table starts, and needs its number instead.
        firsts = range(len(layout.rows)) if self._cache else weights.firsts()
        self._features = layout.features(firsts, device)
        if dtype != torch.float64:  # Which the next forward refuses.
            self.weights_precision = SparseType.from_dtype(dtype)
        # Only a checkpoint that needs this key gets it, since FBGEMM has no such key.
        rounds = self.stochastic_rounding and dtype.itemsize == 2
        self.register_buffer("rounding_state", self.rounding_state, persistent=rounds)

    def _sources(self) -> dict[str, Family]:
        return {name: self._family(name) for name in self._per_row}

    def _allocate_on(
        self, device: torch.device, dtype: torch.dtype, sources: Mapping[str, Family]
    ) -> _Allocation:
        place = {"meta": self._place, "cpu": "host"}.get(device.type, "dev")
        return self._allocate(place, device, dtype, sources)

    def _move(
        self, device: torch.device, dtype: torch.dtype, sources: Mapping[str, Family]
    ) -> None:
        self._install(self._allocate_on(device, dtype, sources))
        self._derive()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # `fn` would bring MANAGED tables onto the GPU, and cast the state, or with `.type()` even
        # the counters. So only ask it what it does, and keep those buffers from it.
        before = self._flat("weights").new_empty(0)
        after = fn(before)
        if not after.is_floating_point():
            raise TypeError(f"{type(self).__name__}: tables cannot be {after.dtype}")
        moves = (after.device, after.dtype) != (before.device, before.dtype)
        casts = fn(before.float()).dtype != torch.float32
        trainable = isinstance(self._flat("weights"), nn.Parameter)
        empties = before.is_meta and not after.is_meta  # `to_empty`
        moved = None
        if moves and not trainable:
            moved = self._allocate_on(after.device, after.dtype, {} if empties else self._sources())
        hidden = {
            name: self._buffers[name]
            for family in self._per_row
            for place in PLACES
            if (name := f"{family}_{place}") in self._buffers and (moves or casts or place == "uvm")
        }
        if fn(before.long()).dtype != torch.int64:
            for name, buffer in self.named_buffers(recurse=False):
                if not buffer.is_floating_point():
                    hidden[name] = buffer.to(after.device)
        described = self.get_buffer("D_offsets")
        self._buffers.update(dict.fromkeys(hidden))
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._buffers.update(hidden)
        if empties:
            self.bounds_check_warning.zero_()
            self.rounding_state.fill_(self._seed)
            if "iter" in self._buffers:
                self.iter.zero_()
        if moved is not None:
            self._install(moved)
            self._derive()
        elif moves:  # torch has moved the parameter.
            self._move(after.device, after.dtype, self._sources())
        elif self.get_buffer("D_offsets") is not described:
            self._derive()
        return self

    def __getstate__(self) -> dict[str, Any]:
        # A copy of a MANAGED table would be made on the GPU, where it may not fit.
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state["_buffers"] = {
            name: buffer.cpu() if name.endswith("_uvm") and buffer.is_cuda else buffer
            for name, buffer in state["_buffers"].items()
        }
        return state | {"_cache": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # `torch.load(map_location=...)` may have brought the tensors to another device.
        self._move(self.current_device, self._flat("weights").dtype, self._sources())

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._cache is not None:  # For writers that take a tensor's address, and use no op.
            self._cache.flush(evicts=False)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load(
        self, state_dict: dict[str, Any], prefix: str, assign: bool, load: Callable[[], None]
    ) -> None:
        found = {
            name: read_family(state_dict, prefix + name, self._arrangement(name), self._layout)
            for name in self._per_row
        }
        saved = {name: family for name, family in found.items() if family is not None}
        # `state_dict` is torch's own copy. Whole families are loaded below, so torch finds ours
        # in their place; of the others, it loads and reports what it can.
        for family in self._per_row:
            for suffix in ("offsets", "placements", *(PLACES if family in saved else ())):
                if f"{prefix}{family}_{suffix}" in state_dict:
                    state_dict[f"{prefix}{family}_{suffix}"] = getattr(self, f"{family}_{suffix}")
        for name in FBGEMM_SCRATCH:
            state_dict.pop(prefix + name, None)
        if "rounding_state" in self._non_persistent_buffers_set:
            state_dict.pop(prefix + "rounding_state", None)
        else:
            state_dict.setdefault(prefix + "rounding_state", self.rounding_state)
        load()

        if assign:
            self._adopt(self._sources() | saved)
            return
        for name, values in saved.items():
            for target, table in zip(self._family(name).tables(), values.tables(), strict=True):
                target.copy_(table)

    def _adopt(self, sources: dict[str, Family]) -> None:
        """`assign=True`: take the checkpoint's own tensors, with their device and dtype."""
        ours, (arrangement, buffers) = self._flat("weights"), sources["weights"]
        theirs = buffers[arrangement.places[0]]
        if isinstance(ours, nn.Parameter):
            shaped = theirs.detach().view(ours.shape)
            buffers[arrangement.places[0]] = nn.Parameter(shaped, ours.requires_grad)
        if self.rounding_state.is_meta:
            self.rounding_state = torch.tensor([self._seed], device=theirs.device)
        self.rounding_state = self.rounding_state.to(theirs.device)
        self._move(theirs.device, theirs.dtype, sources)
