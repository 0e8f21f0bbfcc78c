"""Moving, rearranging and comparing the tensors inside nested arguments."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from oprack.bench.race import tensors_in as tensors_in

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INDICES = (torch.int32, torch.int64)

_mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda option, value: 0)
_M_PERTURB = -6  # If its value is not 0, glibc fills new memory with the low byte's complement.


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, (list, tuple)):
        rebuild = getattr(tree, "_make", type(tree))  # For named tuples.
        return rebuild(map_tensors(function, item) for item in tree)
    return tree


def to_device(tree: Any, device: str) -> Any:
    """Copy every tensor, even one that is already there."""
    return map_tensors(lambda tensor: tensor.to(device, copy=True), tree)


def as_bytes(tensor: Tensor) -> Tensor:
    if not tensor.numel():
        return tensor.new_empty(0, dtype=torch.uint8)
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def describe(tree: Any) -> list[tuple[torch.Size, torch.dtype]]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors_in(tree)]


def assert_same_bits(actual: Any, expected: Any) -> None:
    assert describe(actual) == describe(expected)
    for ours, theirs in zip(tensors_in(actual), tensors_in(expected), strict=True):
        both = as_bytes(ours).cpu(), as_bytes(theirs).cpu()
        if not torch.equal(*both):
            torch.testing.assert_close(*both)  # It is slower, but says where they differ.


def _strided(tensor: Tensor) -> Tensor:
    return tensor.new_empty((*tensor.shape, 2))[..., 1].copy_(tensor)


def _misaligned(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def _transposed(tensor: Tensor) -> Tensor:
    backwards = tuple(reversed(range(tensor.dim())))
    return tensor.new_empty(tensor.shape[::-1]).permute(backwards).copy_(tensor)


def _sliced(margin: int) -> Callable[[Tensor], Tensor]:
    def slice_of_wider(tensor: Tensor) -> Tensor:
        if tensor.dim() == 0:
            return tensor
        wider = tensor.new_empty((*tensor.shape[:-1], tensor.shape[-1] + margin))
        return wider[..., margin:].copy_(tensor)

    return slice_of_wider


# Each keeps a tensor's values and changes where they lie.
LAYOUTS = {
    "strided": _strided,
    "misaligned": _misaligned,
    "transposed": _transposed,
    "sliced": _sliced(3),
    "sliced-aligned": _sliced(16),
}


@contextlib.contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Fill new tensors with NaN or an unlikely integer, so that unwritten outputs show.

    torch's switch misses the CPU tensors that the stable ABI allocates, so malloc fills those.
    """
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    _mallopt(_M_PERTURB, 0x100)
    try:
        yield
    finally:
        _mallopt(_M_PERTURB, 0)
        torch.use_deterministic_algorithms(before)


def finite_parts(actual: list[Tensor], expected: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Both lists with zeros for what is not finite, which must be in the same places."""
    sides: tuple[list[Tensor], list[Tensor]] = [], []
    for pair in zip(actual, expected, strict=True):
        ours, theirs = (t.detach().to(torch.complex128).isfinite() for t in pair)
        assert torch.equal(ours, theirs), "the values that are not finite are in other places"
        for side, tensor in zip(sides, pair, strict=True):
            side.append(tensor.where(ours, torch.zeros_like(tensor)) if not ours.all() else tensor)
    return sides
