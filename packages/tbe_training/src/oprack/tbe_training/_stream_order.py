"""Puts work from several CUDA streams into the order in which the host asked for it."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor


class StreamOrder:
    """On the GPU, the work of each `with` block starts after that of the block before.

    While one stream does it all, that costs nothing. Nothing waits across the start or end of a
    CUDA graph's capture, and the graph's replays are not seen at all.
    """

    def __init__(self, shared: Sequence[Tensor]) -> None:
        self.was_captured = False
        self._shared, self._device = shared, shared[0].device
        self._lock = threading.RLock()
        self._streams: set[torch.cuda.Stream] = set()
        self._last: torch.cuda.Stream | None = None
        self._done: torch.cuda.Event | None = None
        self._capturing = False
        if self._device.type == "cuda":
            self._last = torch.cuda.current_stream(self._device)
            self._streams.add(self._last)

    def __enter__(self) -> None:
        self._lock.acquire()
        try:
            if self._last is not None:
                self._follow(self._last, torch.cuda.current_stream(self._device))
        except BaseException:
            self._lock.release()
            raise

    def _follow(self, last: torch.cuda.Stream, stream: torch.cuda.Stream) -> None:
        capturing = torch.cuda.is_current_stream_capturing()
        if stream != last and capturing == self._capturing:
            stream.wait_event(self._done or last.record_event())
        if stream not in self._streams and not capturing:
            self._streams.add(stream)
            for tensor in self._shared:
                tensor.record_stream(stream)
        self._last, self._done, self._capturing = stream, None, capturing
        self.was_captured |= capturing

    def __exit__(self, *_: object) -> None:
        try:
            # An event that is recorded only when it is needed would wait for all that came since.
            if self._last is not None and len(self._streams) > 1:
                self._done = self._last.record_event()
        finally:
            self._lock.release()
