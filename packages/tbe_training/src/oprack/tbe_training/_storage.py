"""The buffers of a table-batched module, under FBGEMM's names, and moving and loading them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ._layout import Layout
from .enums import EmbeddingLocation


class TableStorage(nn.Module):
    """Holds the families "weights" and, if the optimizer has state, "momentum1".

    A family's values are in `<family>_host` on the CPU and in `<family>_dev` on a GPU; its other
    buffers are empty. Kernels never read the layout from a checkpoint, only from `Layout`.
    """

    weights_host: Tensor
    weights_dev: Tensor
    bounds_check_warning: Tensor

    def __init__(self, layout: Layout, has_state: bool, device: torch.device, host: bool) -> None:
        super().__init__()
        self._layout = layout
        self._has_state = has_state
        self._place = "host" if host else "dev"
        self._sizes = {"weights": layout.weight_starts[-1]}
        if has_state:
            self._sizes["momentum1"] = layout.row_starts[-1]

        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        # Makes the output require grad, which is what brings the fused update into backward.
        self.placeholder_autograd_tensor = nn.Parameter(zeros(0))
        for family, size in self._sizes.items():
            for place in ("host", "dev", "uvm"):
                self.register_buffer(f"{family}_{place}", zeros(size * (place == self._place)))
        self.register_buffer("bounds_check_warning", zeros(1, dtype=torch.int64))
        self.register_buffer("table_wise_cache_miss", zeros(0, dtype=torch.int64))
        self.register_buffer("lxu_cache_weights", zeros(0, 0))

    def _flat(self, family: str) -> Tensor:
        return getattr(self, f"{family}_{self._place}")

    @property
    def current_device(self) -> torch.device:
        return self._flat("weights").device

    def _derive(self) -> None:
        """Rebuild, on the weights' device, all that follows from the constructor's arguments."""
        device = self.current_device
        if device.type != "meta":
            place = "host" if device.type == "cpu" else "dev"
            if place != self._place:
                for family in self._sizes:
                    _swap(self._buffers, f"{family}_host", f"{family}_dev")
                self._place = place
        location = EmbeddingLocation.HOST if self._place == "host" else EmbeddingLocation.DEVICE
        derived = self._layout.descriptions(self._has_state)
        for family in self._sizes:
            derived[f"{family}_placements"] = torch.full(
                (len(self._layout.feature_tables),), int(location), dtype=torch.int32, device="cpu"
            )
        for name, tensor in derived.items():
            self.register_buffer(name, tensor.to(device))
        self._features = self._layout.features(device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = self._flat("weights")
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if self._flat("weights") is not before:
            if before.is_meta:  # `to_empty`: only the tables are the caller's to fill.
                self.bounds_check_warning.zero_()
                if self._has_state:
                    self._flat("momentum1").zero_()
            self._derive()
        return self

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        expected = self._layout.descriptions(self._has_state)
        for name in ("rows_per_table", "feature_dims", "hash_size_cumsum"):
            saved = state_dict.get(prefix + name)
            if (
                saved is not None
                and not saved.is_meta
                and saved.tolist() != expected[name].tolist()
            ):
                error_msgs.append(
                    f"{prefix}{name} is {saved.tolist()} in the checkpoint but "
                    f"{expected[name].tolist()} here: it was saved from other tables"
                )
                return
        # `state_dict` is torch's own copy. A checkpoint of the other device has the two swapped.
        other = "dev" if self._place == "host" else "host"
        for family in self._sizes:
            here, there = f"{prefix}{family}_{self._place}", f"{prefix}{family}_{other}"
            if here in state_dict and there in state_dict and state_dict[there].numel() > 0:
                _swap(state_dict, here, there)
            placements = f"{family}_placements"
            if prefix + placements in state_dict:
                state_dict[prefix + placements] = getattr(self, placements)
        before = self._flat("weights")
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if self._flat("weights") is not before:  # `assign=True`
            self._derive()


def _swap(mapping: dict[str, Any], first: str, second: str) -> None:
    mapping[first], mapping[second] = mapping[second], mapping[first]
