"""Jagged tensors of several levels, and their padding in plain PyTorch."""

import math

import torch
from hypothesis import strategies as st

from oprack.testing.jagged import draw_lengths, offsets_of, random_lengths


def tree(batch, mosts, spread="even"):
    offsets = []
    for most in mosts:
        offsets.append(offsets_of(random_lengths(batch, most, spread)))
        batch = int(offsets[-1][-1])
    return offsets, batch


def draw_tree(draw, depth=None):
    depth = depth or draw(st.sampled_from([1, 1, 2, 3]))
    offsets, count = [], draw(st.integers(0, 200 if depth == 1 else 6))
    for level in range(depth):
        lengths = draw_lengths(draw, count)
        offsets.append(offsets_of(lengths if level == depth - 1 else lengths % 7))
        count = int(offsets[-1][-1])
    return offsets, count, [draw(st.integers(0, 50 if depth == 1 else 7)) for _ in range(depth)]


def slots(offsets, max_lengths):
    """The rows that have room in the dense tensor, and their flat places there."""
    nodes = places = torch.arange(len(offsets[0]) - 1)
    for bounds, room in zip(offsets, max_lengths, strict=True):
        steps = torch.arange(min(room, int(bounds.max())))
        kept = steps < (bounds[nodes + 1] - bounds[nodes])[:, None]
        nodes = (bounds[nodes][:, None] + steps)[kept]
        places = (places[:, None] * room + steps)[kept]
    return nodes, places


def pad_reference(values, offsets, max_lengths, padding_value=0):
    shape = (len(offsets[0]) - 1, *max_lengths)
    rows, places = slots(offsets, max_lengths)
    exact = torch.float64 if isinstance(padding_value, float) else torch.int64
    padding = torch.tensor(padding_value, dtype=exact)
    if values.dtype == torch.float8_e4m3fn:
        padding = padding.clamp(-448, 448)
    padding = padding.to(values.dtype)
    dense = padding.expand(math.prod(shape), *values.shape[1:])
    return dense.index_put((places,), values[rows]).view((*shape, *values.shape[1:]))


def as_dtype_of_first(offsets):
    return [level.to(offsets[0].dtype) for level in offsets]
