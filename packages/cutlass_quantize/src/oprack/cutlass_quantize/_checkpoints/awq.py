"""`quant_method: "awq"`, in its gemm layout."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._formats import Weights
from ..int4 import pack_int4
from .four_bits import from_unsigned, nibbles
from .saved_layer import FLOATS, Build, SavedLayer, Settings


def _by_output(words: Tensor) -> Tensor:
    """The nibbles of a word hold the outputs 0, 2, 4, 6, 1, 3, 5 and 7."""
    return nibbles(words).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1)


def reader(config: Settings) -> Callable[[SavedLayer], Build]:
    config.choose("bits", "w_bit", among=[4], default=4)
    config.choose("version", "format", among=["gemm"], default="gemm")
    config.choose("zero_point", among=[True], default=True)
    if config.get("backend") == "llm-awq":
        config.choose("backend", among=["autoawq"])

    def read(layer: SavedLayer) -> Build:
        layer.check_not_among(config.get("modules_to_not_convert"))
        size, outputs = config.group_size(layer.inputs), layer.outputs
        groups, words = -(-layer.inputs // size), -(-outputs // 8)
        layer.take("qweight", [torch.int32], (layer.inputs, words))
        layer.take("qzeros", [torch.int32], (groups, words))
        layer.take("scales", FLOATS, (groups, outputs))

        def build(saved: dict[str, Tensor]) -> Weights:
            def words_of(rows: slice) -> Tensor:
                columns = saved["qweight"][:, rows.start // 8 : rows.stop // 8]
                return pack_int4(_by_output(columns)[:, : outputs - rows.start].T)

            z = _by_output(saved["qzeros"])[:, :outputs]
            return from_unsigned(layer, words_of, saved["scales"], z, size)

        return build

    return read
