"""Batches on their way from the host into the fixed buffers that a CUDA graph reads."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def _fill(buffer: Tensor, values: Tensor, non_blocking: bool) -> Tensor:
    """Any rest of `buffer` is padding: the id -1 for integers, and zero for floats."""
    if buffer.shape == values.shape:
        return buffer.copy_(values, non_blocking)
    buffer[: len(values)].copy_(values, non_blocking)
    buffer[len(values) :].fill_(0 if buffer.is_floating_point() else -1)
    return buffer


def placed(
    batch: Mapping[str, Any], device: torch.device, capacity: Mapping[str, int]
) -> dict[str, Any]:
    """A copy of the batch on `device`, padded to its capacities."""

    def place(name: str, tensor: Tensor) -> Tensor:
        shape = (capacity[name], *tensor.shape[1:]) if name in capacity else tensor.shape
        return _fill(torch.empty(shape, dtype=tensor.dtype, device=device), tensor, False)

    return {k: place(k, v) if isinstance(v, Tensor) else v for k, v in batch.items()}


class FixedBatch:
    """`inputs` stay where they are. A host batch waits in a second set of buffers until the step
    before it has ended.
    """

    def __init__(self, inputs: dict[str, Any], device: torch.device) -> None:
        self.inputs, self._device = inputs, device
        self._staged = {k: torch.empty_like(v) for k, v in inputs.items() if isinstance(v, Tensor)}
        self._stream = torch.cuda.Stream(device)
        self._arrived = torch.cuda.Event()
        self._emptied = torch.cuda.current_stream(device).record_event()

    def load(self, batch: Mapping[str, Any]) -> None:
        sources = {name: batch[name] for name in self._staged}
        self._stream.wait_event(self._emptied)
        with torch.cuda.stream(self._stream):
            for name, tensor in sources.items():
                if tensor.is_cpu:
                    sources[name] = _fill(self._staged[name], tensor, True)
            self._arrived.record(self._stream)
        current = torch.cuda.current_stream(self._device)
        current.wait_event(self._arrived)
        for name, tensor in sources.items():
            _fill(self.inputs[name], tensor, True)
        self._emptied.record(current)

    def wait_until_read(self) -> None:
        """The caller may then write to its pinned tensors again."""
        self._arrived.synchronize()
