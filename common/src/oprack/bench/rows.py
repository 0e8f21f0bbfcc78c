"""How a package describes its benchmarks: `benchmarks/rows.py` holds a list `ROWS`."""

import functools
import importlib
import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from oprack.core import fbgemm_provider


@dataclass
class Race:
    """One workload, ready to run.

    Attributes:
        inputs: makes a fresh random set of arguments, which every side takes.
        sides: "oprack", "fbgemm" and "torch"; a side that is None is left out.
        floor_bytes: what must cross device memory: each input once, each output once.
        flops: for compute-bound work.
        tolerance: the largest |theirs - ours| / |ours|, in the 2-norm, of any result.
        training: the sides are modules that keep state, so they are queued, not captured.
        queued: a side cannot be captured, as when it goes through autograd, so all are queued.
        waits: the sides wait for the GPU, or it waits for them, so they have only an eager time.
        cold: L2 is emptied before each sample, and there are more input sets. Part of what a
            kernel with cache hints reads would otherwise still be there at its next turn.
        results: what to compare, given a side and its arguments; by default what the side returns.
    """

    inputs: Callable[[], tuple[Any, ...]]
    sides: dict[str, Callable[..., Any] | None]
    floor_bytes: int
    flops: int = 0
    tolerance: float = 0.0
    training: bool = False
    queued: bool = False
    waits: bool = False
    results: Callable[[Callable[..., Any], tuple[Any, ...]], Any] | None = None
    cold: bool = False


@dataclass
class Row:
    """A named workload.

    Attributes:
        make: takes the device.
        small: it runs on the CPU too. Other rows run on a GPU only.
        cpu_only: it runs on the CPU alone.
        in_mean: it counts toward the wheel's geometric mean.
    """

    op: str
    shape: str
    make: Callable[[str], Race]
    small: bool = False
    cpu_only: bool = False
    in_mean: bool = True

    def runs_on(self, device: str) -> bool:
        return not self.cpu_only if device == "cuda" else self.small or self.cpu_only


def size_of(*tensors: Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)


@functools.cache
def find_peer(name: str) -> Any:
    """Import a module of FBGEMM, or say once that it is missing and return None."""
    logging.disable(logging.WARNING)  # Its import logs a line per library.
    try:
        if fbgemm_provider() == "oprack":
            raise ImportError("oprack stands in for it")
        return importlib.import_module(name)
    except Exception as error:  # One built for another torch fails in many ways.
        print(f"FBGEMM is not usable ({name}: {error}); racing PyTorch alone.", file=sys.stderr)
        return None
    finally:
        logging.disable(logging.NOTSET)
