"""`quant_method: "gptq"`, with either convention for its zeros."""

import re
from collections.abc import Callable

import torch
from torch import Tensor

from .._formats import Weights
from .four_bits import from_unsigned, nibbles
from .saved_layer import FLOATS, Build, SavedLayer, Settings, refuse


def _own_settings(config: Settings, layer: SavedLayer) -> Settings:
    """`dynamic` has other settings by pattern. A pattern after "-:" is of float layers."""
    for pattern, changes in (config.get("dynamic") or {}).items():
        if any(re.match(re.sub(r"^[+-]:", "", pattern), name) for name in layer.names):
            layer.check_not_among(layer.names if pattern.startswith("-:") else ())
            return Settings(config.method, {**config.values, **changes})
    return config


def _zeros_of_version_1(words: Tensor, config: Settings, layer: SavedLayer) -> Tensor:
    """These files hold z - 1. For z = 0, writers damage the word's other zeros in several ways."""
    stored = nibbles(words)
    if not (stored.unflatten(1, (-1, 8))[..., :7] == 15).any():
        return stored + 1 & 15
    if "gptqmodel" not in str((config.get("meta") or {}).get("quantizer")).lower():
        refuse("gptq", f"a zero of 0 in format 'gptq', as {layer.names[0]} has; use 'gptq_v2'")
    return nibbles(words + 0x11111111)  # It subtracts from whole words, which can be undone.


def reader(config: Settings) -> Callable[[SavedLayer], Build]:
    config.choose("bits", among=[4], default=4)
    config.choose("pack_dtype", among=["int32"], default="int32")
    config.choose("is_marlin_format", among=[False], default=False)
    version = config.choose(
        "checkpoint_format", "format", among=["gptq", "gptq_v2"], default="gptq"
    )

    def read(layer: SavedLayer) -> Build:
        own, outputs = _own_settings(config, layer), layer.outputs
        own.choose("bits", among=[4], default=4)
        size = own.group_size(layer.inputs)
        groups = -(-layer.inputs // size)
        layer.take("qweight", [torch.int32], (-(-layer.inputs // 8), outputs))
        layer.take("qzeros", [torch.int32], (groups, -(-outputs // 8)))
        layer.take("scales", FLOATS, (groups, outputs))
        if "g_idx" in layer.tensors or (own.get("desc_act") and groups > 1):
            layer.take("g_idx", [torch.int32, torch.int64], (layer.inputs,))

        def build(saved: dict[str, Tensor]) -> Weights:
            words = saved["qzeros"]
            z = nibbles(words) if version == "gptq_v2" else _zeros_of_version_1(words, own, layer)
            z, symmetric = z[:, :outputs], own.get("sym") is True
            if symmetric and (z == (7 if version == "gptq_v2" else 9)).all():
                layer.disagree(f" has its zeros in the other convention than {version!r}")
            words_of = saved["qweight"].T.__getitem__
            return from_unsigned(layer, words_of, saved["scales"], z, size, saved.get("g_idx"))

        return build

    return read
