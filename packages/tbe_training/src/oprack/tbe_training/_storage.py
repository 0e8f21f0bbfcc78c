"""The buffers of the fused module, under FBGEMM's names, and moving, copying and loading them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ._base import TableModule
from ._checkpoint import FBGEMM_SCRATCH, read_family
from ._family import PLACES, Arrangement, Family
from ._layout import Layout
from ._optimizers import Optimizer
from .allocation import new_family
from .enums import EmbeddingLocation, PoolingMode, SparseType


class TableStorage(TableModule):
    """Holds the families "weights" and, if the optimizer has them, "momentum1" and "momentum2".

    On the CPU a family is in `<family>_host`. On a GPU it is in `<family>_dev`, but for what
    MANAGED tables have per weight, which is in `<family>_uvm`. The other buffers are empty.
    """

    weights_host: Tensor
    weights_dev: Tensor
    weights_uvm: Tensor
    bounds_check_warning: Tensor
    rounding_state: Tensor
    iter: Tensor

    def __init__(
        self,
        layout: Layout,
        pooling_mode: PoolingMode,
        locations: list[EmbeddingLocation],
        device: torch.device,
        dtype: torch.dtype,
        optimizer: Optimizer,
        stochastic_rounding: bool,
    ) -> None:
        super().__init__(layout, pooling_mode)
        self.stochastic_rounding = stochastic_rounding
        self._place = "host" if locations[0] == EmbeddingLocation.HOST else "dev"
        self._managed = [location == EmbeddingLocation.MANAGED for location in locations]
        self._per_row = {"weights": False}
        self._per_row |= {f"momentum{i}": s.per_row for i, s in enumerate(optimizer.states, 1)}
        self._seed = torch.initial_seed() % 2**63

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        # Makes the output require grad, which is what brings the fused update into backward.
        self.placeholder_autograd_tensor = nn.Parameter(zeros(0, dtype=torch.float32))
        for family in self._per_row:
            self._install(family, device, dtype)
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

    def _arrangement(self, family: str) -> Arrangement:
        per_row = self._per_row[family]
        pins = self._place == "dev" and not per_row
        places = ["uvm" if managed and pins else self._place for managed in self._managed]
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

    def _install(
        self, family: str, device: torch.device, dtype: torch.dtype, source: Family | None = None
    ) -> None:
        """Give a family its buffers, new or with the values of `source`. State stays fp32."""
        wanted, dtype = self._arrangement(family), dtype if family == "weights" else torch.float32
        fresh = source or new_family(family, wanted, self.feature_table_map, dtype, device)
        for place in PLACES:
            name = f"{family}_{place}"
            if source is None:
                buffer = fresh.buffers[place]
            else:
                buffer = source.as_buffer(wanted.tables_in(place), place, dtype, device)
            # Tools such as `AveragedModel` pair buffers by position, so each keeps its place.
            if isinstance(buffer, nn.Parameter):
                self._buffers.pop(name, None)
                self.register_parameter(name, buffer)
            else:
                self._parameters.pop(name, None)
                self.register_buffer(name, buffer)

    def _derive(self) -> None:
        """Rebuild, on the weights' device, all that follows from the constructor's arguments."""
        device, dtype, layout = self.current_device, self._flat("weights").dtype, self._layout
        described = layout.descriptions()
        for family in self._per_row:
            arrangement = self._arrangement(family)
            described[f"{family}_offsets"] = layout.per_feature(arrangement.offsets())
            locations = [int(PLACES[place]) for place in arrangement.places]
            described[f"{family}_placements"] = layout.per_feature(locations)
        self._describe(described, device)

        weights = self._arrangement("weights")
        self.weights_physical_offsets = weights.offsets()
        near = weights.count(self._place)
        first_weights = [
            offset + near * (place == "uvm")
            for offset, place in zip(weights.offsets(), weights.places, strict=True)
        ]
        self._features = layout.features(first_weights, device)
        if dtype != torch.float64:  # Which the next forward refuses.
            self.weights_precision = SparseType.from_dtype(dtype)
        # Only a checkpoint that needs this key gets it, since FBGEMM has no such key.
        rounds = self.stochastic_rounding and dtype.itemsize == 2
        self.register_buffer("rounding_state", self.rounding_state, persistent=rounds)

    def _sources(self) -> dict[str, Family]:
        return {name: self._family(name) for name in self._per_row}

    def _move(
        self, device: torch.device, dtype: torch.dtype, sources: Mapping[str, Family]
    ) -> None:
        if device.type != "meta":
            self._place = "host" if device.type == "cpu" else "dev"
        for family in self._per_row:
            self._install(family, device, dtype, sources.get(family))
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
        sources = self._sources()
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
        trainable = isinstance(self._flat("weights"), nn.Parameter)
        if moves and before.is_meta and not after.is_meta:  # `to_empty`
            self.bounds_check_warning.zero_()
            self.rounding_state.fill_(self._seed)
            if "iter" in self._buffers:
                self.iter.zero_()
            sources = {}
        if trainable:  # torch has moved it.
            sources = self._sources()
        if moves:
            self._move(after.device, after.dtype, sources)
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
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # `torch.load(map_location=...)` may have brought the tensors to another device.
        self._move(self.current_device, self._flat("weights").dtype, self._sources())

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
