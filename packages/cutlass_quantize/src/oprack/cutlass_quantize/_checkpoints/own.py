"""`quant_method: "oprack"`, which can hold any mix of the layers: their `state_dict`, as it is."""

import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._formats import FORMATS, Weights, block_weights, int4_weights, quantized
from .._selection import float_layers, is_conv1d, quantized_layers
from .saved_layer import Build

FORMAT_VERSION = 2


def checked_groups(groups: Any, version: Any) -> list[dict[str, Any]]:
    if version not in (1, FORMAT_VERSION):
        raise ValueError(
            f"this checkpoint has oprack's format {version!r}, but the installed "
            f"oprack-cutlass-quantize reads only up to format {FORMAT_VERSION}; upgrade it"
        )
    if not isinstance(groups, list) or not all(map(_is_group, groups)):
        raise ValueError(
            "each of quantization_config.groups must have a list of `modules`, and a `format` "
            f"among {FORMATS} with its `group_size` or `block_size`; but they are {groups!r:.300}"
        )
    return groups


def _is_group(group: Any) -> bool:
    if not isinstance(group, dict) or not isinstance(group.get("modules"), list):
        return False
    sized = {
        "int4": isinstance(group.get("group_size"), int),
        "block_fp8": isinstance(group.get("block_size"), list),
    }
    return group.get("format") in FORMATS and sized.get(group["format"], True)


def groups_of(model: nn.Module) -> list[dict[str, Any]]:
    names: dict[str, list[str]] = {}
    for name, layer in quantized_layers(model).items():
        kind: dict[str, Any] = {"format": layer.format}
        if layer.format == "int4":
            kind["group_size"] = layer.group_size
        if layer.format == "block_fp8":
            kind["block_size"] = layer.block_size
        if "weight_order" in layer._buffers:
            kind["ordered"] = True
        names.setdefault(json.dumps(kind), []).append(name)
    return [json.loads(kind) | {"modules": modules} for kind, modules in names.items()]


def state_to_save(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict()
    # Without this backend, transformers only warns, and loads whatever has a float weight's shape.
    # One more dimension makes that an error.
    for name in quantized_layers(model):
        state[f"{name}.weight"] = state[f"{name}.weight"][..., None]
    return state


def _empty_weights(layer: Any, group: dict[str, Any]) -> Weights:
    weight = layer.weight.T if is_conv1d(layer) else layer.weight
    weights = quantized(weight, group["format"], group.get("group_size", 0))
    (outputs, inputs), (codes, scale, *others) = weights.shape, weights.buffers.values()
    if group["format"] == "block_fp8":
        down, along = size = tuple(group["block_size"])
        return block_weights(codes, scale.new_empty(-(-outputs // down), -(-inputs // along)), size)
    if group.get("ordered"):
        order = codes.new_empty(inputs, dtype=torch.int32)
        return int4_weights(codes, scale, others[0], inputs, group["group_size"], order)
    return weights


def _reader(name: str, empty: Weights) -> tuple[dict[str, Tensor], Build]:
    expected = dict(empty.buffers)
    expected["weight"] = expected.pop("weight_codes")[..., None]

    def build(saved: dict[str, Tensor]) -> Weights:
        for setting, value in empty.settings.items():
            wanted, found = torch.tensor(value).tolist(), saved[f"weight_{setting}"].tolist()
            if found != wanted:
                raise ValueError(
                    f"{name}.weight_{setting} must be {wanted}, but is {found}, so the checkpoint "
                    "and its config disagree"
                )
        return empty._replace(buffers={"weight_codes": saved.pop("weight")[..., 0], **saved})

    return expected, build


def listed_layers(
    model: Any, groups: list[dict[str, Any]]
) -> Iterator[tuple[str, dict[str, Tensor], Build]]:
    """Each one's name in the model, its tensors, and what makes its weight of them."""
    layers, base = float_layers(model), model.base_model_prefix + "."
    for group in groups:
        for saved in group["modules"]:
            # The model may have another head than the one that was saved, or none.
            names = (saved, base + saved, saved.removeprefix(base))
            if name := next((each for each in names if each in layers), None):
                yield name, *_reader(name, _empty_weights(layers.pop(name), group))
