"""FP8 and INT8 weights, which every format stores alike but for the name of the scale."""

import torch
from torch import Tensor

from .._formats import block_weights, row_weights
from .saved_layer import FLOATS, Build, SavedLayer

_SCALES = (*FLOATS, torch.uint8, torch.float8_e8m0fnu)


def _floats(scale: Tensor) -> Tensor:
    """A byte is a power of two."""
    return (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float()


def read_rows(layer: SavedLayer, format: str, scale: str, per_tensor: bool) -> Build:
    codes = torch.int8 if format == "int8" else torch.float8_e4m3fn
    layer.take("weight", [codes], (layer.outputs, layer.inputs))
    shapes = [(1,), (), (1, 1)] if per_tensor else [(layer.outputs, 1), (layer.outputs,)]
    layer.take(scale, _SCALES, *shapes)
    return lambda saved: row_weights(format, saved["weight"], _floats(saved[scale]))


def read_blocks(layer: SavedLayer, scale: str, size: tuple[int, int]) -> Build:
    layer.take("weight", [torch.float8_e4m3fn], (layer.outputs, layer.inputs))
    layer.take(scale, _SCALES, (-(-layer.outputs // size[0]), -(-layer.inputs // size[1])))
    return lambda saved: block_weights(saved["weight"], _floats(saved[scale]), size)
