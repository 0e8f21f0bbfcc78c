"""INT4 weights, which every format stores as unsigned codes u for `(u - z) * scale`."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._chunks import row_chunks
from .._formats import Weights, int4_weights
from ..int4 import pack_int4
from .saved_layer import SavedLayer


def nibbles(words: Tensor) -> Tensor:
    """The four-bit values of each row of words, from the least significant on, as int8."""
    pairs = words.contiguous().view(torch.int8)
    return torch.stack([pairs & 15, pairs >> 4 & 15], dim=-1).flatten(-2)


def from_unsigned(
    layer: SavedLayer,
    words_of: Callable[[slice], Tensor],
    scale: Tensor,
    z: Tensor | int,
    group_size: int,
    groups: Tensor | None = None,
) -> Weights:
    """`words_of` gives some outputs' nibbles, and `scale` and `z` are [groups, outputs].

    `groups` has each input's. Inputs are then sorted by it, so that each group lies together.
    """
    inputs, order = layer.inputs, None
    adjacent = torch.arange(inputs, device=scale.device) // group_size
    if groups is not None and not torch.equal(groups.long(), adjacent):
        rising, order = groups.long().sort(stable=True)
        if not torch.equal(rising, adjacent):
            layer.disagree(f" has a g_idx that does not make groups of {group_size}")
    codes = scale.new_empty(layer.outputs, -(-inputs // 2), dtype=torch.int8)
    for rows in row_chunks(codes):
        pairs = words_of(rows).contiguous().view(torch.int8)[:, : codes.shape[1]]
        codes[rows] = pairs if order is None else pack_int4(nibbles(pairs).index_select(1, order))
    codes ^= -0x78  # u - 8 in two's complement, in both nibbles.
    scale = scale.bfloat16()  # First, so that u = z still stands for 0 as nearly as it can.
    return int4_weights(codes, scale, (8 - z) * scale, inputs, group_size, order)
