"""The buffers of the quantized tables, under FBGEMM's names, and viewing and moving them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]

from ._layout import Layout
from ._runtime import fake
from .enums import EmbeddingLocation

_FLAT = ("weights_host", "weights_dev", "weights_uvm")


class TableStorage(nn.Module):
    """On the CPU the tables are in `weights_host`. On a GPU they are in `weights_dev`, or if
    MANAGED in `weights_uvm`. The other buffers are empty.

    What TorchScript compiles uses only tensors and plain numbers.
    """

    __jit_ignored_attributes__ = ("_layout", "_unplaced_remappings", "embedding_specs")

    weights_host: Tensor
    weights_dev: Tensor
    weights_uvm: Tensor
    bounds_check_warning: Tensor
    index_remappings_array: Tensor
    _features: Tensor
    _formats: Tensor
    _labels: Tensor

    def __init__(self, layout: Layout, remappings: Tensor, device: torch.device) -> None:
        super().__init__()
        self.weight_initialized = False
        self._adopt(layout, _empty_buffers(device), remappings, torch.zeros(1, dtype=torch.int64))

    def _adopt(
        self, layout: Layout, flat: dict[str, Tensor], remappings: Tensor, warnings: Tensor
    ) -> None:
        """Take these buffers, and build on their device all that follows from the layout."""
        device = flat["weights_dev"].device
        saved = layout.descriptions(device) | {
            "bounds_check_warning": warnings.to(device),
            "index_remappings_array": remappings.to(device),
        }
        for name, buffer in (saved | flat | layout.for_kernels(device)).items():
            self.register_buffer(name, buffer, persistent=name in saved)
        self._unplaced_remappings = remappings if device.type == "meta" else None
        self._layout, self._summary = layout, layout.summary()
        extents, self._sizes = layout.place()
        self._extents = [[int(number) for number in extent] for extent in extents]
        self.current_device, self.use_cpu = device, layout.on_cpu
        near = EmbeddingLocation.HOST if layout.on_cpu else EmbeddingLocation.DEVICE
        self.embedding_specs = [
            (*table[:4], EmbeddingLocation.MANAGED if extent.pinned else near)
            for table, extent in zip(layout.tables, extents, strict=True)
        ]

    @torch.jit.export
    def initialize_weights(self) -> None:
        """Allocate the tables, as zeros. Later calls do nothing."""
        if self.weight_initialized:
            return
        near, pinned = _allocate(self.weights_dev, self._sizes)
        if self.use_cpu:
            self.weights_host = near
        else:
            self.weights_dev = near
        self.weights_uvm = pinned
        self.weight_initialized = True

    def _near_weights(self) -> Tensor:
        if not self.weight_initialized:
            raise RuntimeError(
                "IntNBitTableBatchedEmbeddingBagsCodegen: there are no tables yet; call "
                "initialize_weights, assign_embedding_weights or load_state_dict"
            )
        return self.weights_host if self.use_cpu else self.weights_dev

    def _other_tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        """What else a lookup takes. `getattr` on a module would be a fifth of a small call."""
        if not is_scripting():
            held: Any = self._buffers
            return (
                held["weights_uvm"],
                held["index_remappings_array"],
                held["_features"],
                held["_formats"],
                held["_labels"],
                held["bounds_check_warning"],
            )
        return (
            self.weights_uvm,
            self.index_remappings_array,
            self._features,
            self._formats,
            self._labels,
            self.bounds_check_warning,
        )

    def _rows(self) -> list[Tensor]:
        return _views(self._near_weights(), self.weights_uvm, self._extents)

    @torch.jit.export
    def split_embedding_weights_with_scale_bias(
        self, split_scale_bias_mode: int = 1
    ) -> list[tuple[Tensor, Tensor | None, Tensor | None]]:
        """Return three views of each table, of which some are None.

        Mode 0 gives the whole, padded rows. Mode 1 gives the values' bytes, and [rows, 4] bytes of
        scale and bias. Mode 2 gives the values' bytes, an fp16 [rows, 1] scale and such a bias. A
        table of floats has no scale or bias. TorchScript lacks mode 2.
        """
        if split_scale_bias_mode not in [0, 1, 2]:
            raise ValueError(f"split_scale_bias_mode is {split_scale_bias_mode}, not 0, 1 or 2")
        parts: list[tuple[Tensor, Tensor | None, Tensor | None]] = []
        for table, rows in enumerate(self._rows()):
            header, value_bytes = self._extents[table][4:]
            values = rows[:, header : header + value_bytes]
            if split_scale_bias_mode == 0:
                parts.append((rows, None, None))
            elif header == 0:
                parts.append((values, None, None))
            elif split_scale_bias_mode == 1:
                parts.append((values, rows[:, :header], None))
            else:
                halves = _as_halves(rows[:, :header])
                parts.append((values, halves[:, :1], halves[:, 1:]))
        return parts

    @torch.jit.export
    def split_embedding_weights(
        self, split_scale_shifts: bool = True
    ) -> list[tuple[Tensor, Tensor | None]]:
        """The first two views of mode 1 above, or without `split_scale_shifts` of mode 0."""
        parts = self.split_embedding_weights_with_scale_bias(int(split_scale_shifts))
        return [(part[0], part[1]) for part in parts]

    def _move(self, device: torch.device, layout: Layout) -> None:
        """Nothing changes until the tables have their new place."""
        if device.type != "meta":
            layout = dataclasses.replace(layout, on_cpu=device.type == "cpu")
        flat, was_meta = _empty_buffers(device), self.current_device.type == "meta"
        if self.weight_initialized:
            extents, sizes = layout.place()
            near, pinned = _allocate(flat["weights_dev"], sizes)
            flat |= {
                "weights_host" if layout.on_cpu else "weights_dev": near,
                "weights_uvm": pinned,
            }
            targets = _views(near, pinned, [list(extent) for extent in extents])
            for target, rows in zip(targets, self._rows(), strict=True):
                if not was_meta:
                    target.copy_(rows)
        if self._unplaced_remappings is None:
            self._adopt(layout, flat, self.index_remappings_array, self.bounds_check_warning)
        else:
            self._adopt(layout, flat, self._unplaced_remappings, torch.zeros(1, dtype=torch.int64))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # `fn` would bring MANAGED tables onto the GPU, and `.type()` would cast the bytes. So only
        # ask it what it does.
        after = fn(torch.empty(1, dtype=torch.uint8, device=self.current_device))
        if after.device != self.current_device:
            self._move(after.device, self._layout)
        elif after.is_cpu and after.is_shared():
            for buffer in self.buffers():
                buffer.share_memory_()
        return self

    def __getstate__(self) -> dict[str, Any]:
        # A copy of a MANAGED table would be made on the GPU, where it may not fit.
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        if self.weights_uvm.is_cuda and self.weights_uvm.numel():
            state["_buffers"] = state["_buffers"] | {"weights_uvm": self.weights_uvm.cpu()}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        device = self._features.device  # `torch.load(map_location=...)` may have changed it.
        if device != self.current_device or (self.weights_uvm.numel() and device.type == "cuda"):
            self._move(device, self._layout)


def _empty_buffers(device: torch.device) -> dict[str, Tensor]:
    return {name: torch.empty(0, dtype=torch.uint8, device=device) for name in _FLAT}


def _allocate(like: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    pinned = torch.ops.oprack._int_nbit_pinned_empty(like, sizes[1]).zero_()
    return like.new_zeros(sizes[0]), pinned


@torch.jit.unused  # TorchScript cannot view bytes as another dtype.
def _as_halves(headers: Tensor) -> Tensor:
    if headers.stride(0) % 2:
        raise ValueError("fp16 views of the scale and bias need a row_alignment of 2 or more")
    return headers.view(torch.float16)


def _views(near: Tensor, pinned: Tensor, extents: list[list[int]]) -> list[Tensor]:
    views: list[Tensor] = []
    for extent in extents:
        is_pinned, start, rows, row_bytes = extent[:4]
        flat = pinned if is_pinned else near
        views.append(flat[start : start + rows * row_bytes].view(rows, row_bytes))
    return views


fake("_int_nbit_pinned_empty")(lambda like, count: like.new_empty(count))
