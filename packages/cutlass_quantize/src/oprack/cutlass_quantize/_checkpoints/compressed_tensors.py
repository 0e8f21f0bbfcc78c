"""`quant_method: "compressed-tensors"`: FP8, W8A8 and W4A16."""

import re
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .._formats import Weights
from .eight_bits import read_blocks, read_rows
from .four_bits import from_unsigned, nibbles
from .saved_layer import FLOATS, Build, SavedLayer, Settings, refuse

_Read = Callable[[SavedLayer], Build]


def _closeness(patterns: Iterable[str], layer: SavedLayer) -> int:
    """A name says more than a pattern, and that more than a class. 0 is no match."""

    def of(pattern: str) -> int:
        if pattern.startswith("re:"):
            return 2 * any(re.match(pattern[3:], name) for name in layer.names)
        return 3 if pattern in layer.names else int(pattern in layer.classes)

    return max(map(of, patterns), default=0)


def _four_bits(weights: Settings) -> _Read:
    weights.choose("type", among=["int"], default="int")
    weights.choose("num_bits", among=[4])
    by_group = weights.choose("strategy", among=["group", "channel"]) == "group"

    def read(layer: SavedLayer) -> Build:
        outputs, inputs = layer.outputs, layer.inputs
        size = weights.group_size(inputs) if by_group else inputs
        groups = -(-inputs // size)
        layer.take("weight_packed", [torch.int32], (outputs, -(-inputs // 8)))
        layer.take("weight_scale", FLOATS, (outputs, groups))
        layer.take("weight_shape", [torch.int64, torch.int32], (2,))
        if not weights.get("symmetric", default=True):
            layer.take("weight_zero_point", [torch.int32], (-(-outputs // 8), groups))
        if "weight_g_idx" in layer.tensors or weights.get("actorder") in ("group", "dynamic", True):
            layer.take("weight_g_idx", [torch.int32, torch.int64], (inputs,))

        def build(saved: dict[str, Tensor]) -> Weights:
            if (shape := saved["weight_shape"].tolist()) != [outputs, inputs]:
                layer.disagree(f".weight_shape is {shape}, not {[outputs, inputs]}")
            words = saved.get("weight_zero_point")
            z = 8 if words is None else nibbles(words.T)[:, :outputs]
            words_of, scale = saved["weight_packed"].__getitem__, saved["weight_scale"].T
            return from_unsigned(layer, words_of, scale, z, size, saved.get("weight_g_idx"))

        return build

    return read


def _eight_bits(weights: Settings, activations: Settings) -> _Read:
    weights.choose("num_bits", among=[8])
    weights.choose("symmetric", among=[True], default=True)
    kind = weights.choose("type", among=["float", "int"], default="int")
    strategy = weights.choose(
        "strategy", among=["channel", "tensor", *["block"] * (kind == "float")]
    )
    # The layers round their inputs, which a model for 16-bit ones was not calibrated to bear.
    if (activations.get("num_bits"), activations.get("type", default="int")) != (8, kind):
        refuse(weights.method, "8-bit weights whose input_activations are of another type")
    blocks = strategy == "block" and weights.block_size("block_structure")

    def read(layer: SavedLayer) -> Build:
        layer.drop("input_scale", "input_zero_point")
        if blocks:
            return read_blocks(layer, "weight_scale", blocks)
        format = "fp8" if kind == "float" else "int8"
        return read_rows(layer, format, "weight_scale", per_tensor=strategy == "tensor")

    return read


def _group_reader(group: Settings) -> _Read:
    weights, activations = (
        Settings(group.method, group.get(name) or {}) for name in ("weights", "input_activations")
    )
    formats = ["pack-quantized", "float-quantized", "int-quantized", "naive-quantized"]
    if group.choose("format", among=formats) != "pack-quantized":
        return _eight_bits(weights, activations)
    if activations.values:
        refuse(group.method, "packed weights and quantized input_activations")
    return _four_bits(weights)


def reader(config: Settings) -> _Read:
    if (config.get("transform_config") or {}).get("config_groups"):
        refuse(config.method, "a transform_config")
    sparsity = Settings(config.method, config.get("sparsity_config") or {})
    if (packing := sparsity.get("format", default="dense")) != "dense":
        refuse(config.method, f"a sparsity_config of format {packing!r}")
    groups = []
    for name, group in (config.get("config_groups") or {}).items():
        if not isinstance(group, dict):
            refuse(config.method, f"the preset {name!r} in place of a group's settings")
        if group.get("weights"):
            own = Settings(
                config.method, group | {"format": group.get("format") or config.get("format")}
            )
            groups.append((own.get("targets") or (), _group_reader(own)))

    def read(layer: SavedLayer) -> Build:
        if _closeness(config.get("ignore") or (), layer):
            layer.check_not_among(layer.names)
        closeness = [_closeness(targets, layer) for targets, _ in groups]
        if not any(closeness):
            layer.disagree(" is quantized, but is no group's target")
        return groups[closeness.index(max(closeness))][1](layer)

    return read
