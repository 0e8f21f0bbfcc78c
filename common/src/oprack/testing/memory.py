"""Running out of memory on purpose, and looking for leaks."""

import ctypes
import gc
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import pytest
import torch

Result = TypeVar("Result")
SOAK_CALLS = 100_000

_process = ctypes.CDLL(None)
# None unless the checkout's ci/tests/failing_allocator.cpp has been preloaded.
fail_allocation_after = getattr(_process, "oprack_fail_allocation_after", None)


def _host_bytes_in_use() -> int:
    """By malloc's own count, which unlike the resident size hides no leak in freed memory."""

    class Usage(ctypes.Structure):
        _fields_ = [(f"field{i}", ctypes.c_size_t) for i in range(10)]

    if not hasattr(_process, "mallinfo2"):
        pytest.skip("needs glibc 2.33 or later")
    mallinfo = _process.mallinfo2
    mallinfo.restype = Usage
    gc.collect()
    usage = mallinfo()
    return usage.field4 + usage.field7 + 32 * sys.getallocatedblocks()  # Mapped, heap and Python.


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def assert_no_growth(call: Callable[[], object], device: str) -> None:
    def run(calls: int) -> tuple[int, int]:
        for _ in range(calls):
            call()
        torch.get_device_module(device).synchronize()
        return _host_bytes_in_use(), torch.cuda.memory_allocated() if device == "cuda" else 0

    (host_before, gpu_before), (host, gpu) = run(2000), run(SOAK_CALLS)
    assert gpu <= gpu_before
    assert host - host_before < 2 * SOAK_CALLS  # The smallest leak is 16 bytes a call.


@contextmanager
def _gpu_limit() -> Iterator[Callable[[int], None]]:
    """A new stream whose only memory is one segment of the allocator, at first taken."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.Stream()):
        block = partial(torch.empty, 512, dtype=torch.uint8, device="cuda")
        ballast, rest = [block() for _ in range(4096)], []

        def allow(step: int) -> None:
            kept = 4096 - max(step, int(1.15**step) - 1)
            torch.cuda.set_per_process_memory_fraction(1e-12 if kept > 0 else 1.0)
            del ballast[max(kept, 0) :]

        try:
            # Streams come from a pool, so this one may own a segment that is only partly in use.
            allow(0)
            with suppress(torch.OutOfMemoryError):
                while True:
                    rest.append(block())
            yield allow
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
            torch.cuda.synchronize()


@contextmanager
def _one_failure() -> Iterator[Callable[[int], None]]:
    """Step n fails the allocation that follows n others, however small it is.

    Each step starts the call anew, so past 200 the steps grow, lest a long loop take its square.
    """
    if fail_allocation_after is None:
        pytest.skip("needs the allocator that ci/tests/test_host_memory.py preloads")
    try:
        yield lambda step: fail_allocation_after(step + max(step - 200, 0) ** 3)
    finally:
        fail_allocation_after(-1)


def with_growing_memory(
    call: Callable[[], Result], after_failure: Callable[[], None], device: str
) -> tuple[Result, int]:
    """Give `call` more memory until it has enough. Return its result, and how often it failed."""
    gc.collect()
    with _gpu_limit() if device == "cuda" else _one_failure() as allow:
        for failures in range(5000):
            allow(failures)
            try:
                return call(), failures
            except MemoryError:
                pass
            except RuntimeError as error:
                assert "out of memory" in str(error) or "can't allocate" in str(error), error
            after_failure()
    raise AssertionError("the call never had enough memory")
