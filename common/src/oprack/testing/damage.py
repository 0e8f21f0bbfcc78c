"""Seeded damage to the arguments of a valid call. The damaged call may happen to be valid too."""

import math
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    torch.complex64,
]


def _bad_integer(rng: random.Random, near: int, bits: int = 64) -> int:
    """A large one is too large to allocate, so that no test fills the memory."""
    large = [2**44 + 1, 2**62] if bits == 64 else []
    ends = [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1]
    return rng.choice([-1, 0, 1, near - 1, near + 1, rng.randrange(300), 50_000, *large, *ends])


def _bad_float(rng: random.Random) -> float:
    return rng.choice([math.nan, math.inf, -math.inf, 0.0, -1.0, 1e38, 1e-40])


def _contents(rng: random.Random, tensor: Tensor) -> Tensor:
    flat = tensor.flatten().clone()
    for _ in range(rng.choice([1, 1, 3]) * (len(flat) > 0)):
        at = rng.randrange(len(flat))
        if tensor.dtype in (torch.int32, torch.int64):
            near = int(flat[at].clamp(-(2**30), 2**30))
            # int32's largest would be a length that just fits into memory.
            value = _bad_integer(rng, near, 8 * tensor.itemsize)
            flat[at] = -2 if value == 2**31 - 1 else value
        else:
            flat[at] = torch.tensor(_bad_float(rng)).to(tensor.dtype)
    return flat.view(tensor.shape)


def _shape(rng: random.Random, tensor: Tensor) -> Tensor:
    """The same values, cut or repeated to fill another shape."""
    shape = list(tensor.shape)
    way = rng.choice(["resize"] * 4 * bool(shape) + ["deeper", "flat", "scalar", "reversed"])
    if way == "resize":
        dim = rng.randrange(len(shape))
        shape[dim] = rng.choice([0, 1, max(shape[dim] - 1, 0), shape[dim] + 1, 2 * shape[dim]])
    elif way == "deeper":
        shape.insert(rng.randint(0, len(shape)), rng.choice([1, 2]))
    else:
        shape = {"flat": [tensor.numel()], "scalar": [], "reversed": shape[::-1]}[way]
    values, count = tensor.flatten() if tensor.numel() else tensor.new_zeros(1), math.prod(shape)
    return torch.cat([values] * (count // len(values) + 1))[:count].clone().view(shape)


def _tensor(rng: random.Random, tensor: Tensor) -> tuple[str, Tensor]:
    indexes = tensor.dtype in (torch.int32, torch.int64)
    kind = rng.choice(["contents"] * (6 if indexes else 1) + ["shape"] * 3 + ["dtype", "device"])
    if kind == "device":
        return kind, tensor.to(rng.choice(["meta", "cpu"][: 1 + tensor.is_cuda]))
    changed = tensor.cpu()
    if kind == "dtype":
        changed = changed.to(rng.choice(_DTYPES))
    else:
        changed = (_contents if kind == "contents" else _shape)(rng, changed)
    return kind, changed.to(tensor.device)


def _damaged(rng: random.Random, value: Any) -> tuple[str, Any]:
    if isinstance(value, Tensor):
        return _tensor(rng, value)
    if isinstance(value, (list, tuple)):
        items = list(value)
        if items and rng.random() < 0.7:
            at = rng.randrange(len(items))
            kind, items[at] = _damaged(rng, items[at])
            return kind, items
        return "length", rng.choice([[], items[:-1], items + items[-1:]])
    if isinstance(value, bool):
        return "option", not value
    if isinstance(value, int):
        return "size", _bad_integer(rng, value)
    if isinstance(value, float):
        return "option", _bad_float(rng)
    if isinstance(value, torch.dtype):
        return "dtype", rng.choice(_DTYPES)
    return "option", "no such key" if isinstance(value, str) else value


def damage(rng: random.Random, arguments: list[Any], positions: Sequence[int]) -> str:
    """Replace one or two of the `arguments` at `positions`, and say how."""
    given = [at for at in positions if arguments[at] is not None]
    chosen = rng.sample(given, min(rng.choice([1, 1, 2]), len(given)))
    changes = [(at, *_damaged(rng, arguments[at])) for at in chosen]
    # A move comes alone: a call on meta tensors only is torch's to check.
    changes = [change for change in changes if change[1] == "device"][:1] or changes
    for at, _, value in changes:
        arguments[at] = value
    return " and ".join(f"the {kind} of argument {at}" for at, kind, _ in changes)
