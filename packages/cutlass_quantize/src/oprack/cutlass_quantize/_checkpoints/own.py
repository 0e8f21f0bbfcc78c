"""`quant_method: "oprack"`, which can hold any mix of the layers: their `state_dict`, as it is."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from .._formats import FORMATS, Weights
from .._selection import float_layers, is_experts, quantized_layers, weights_of
from ..convert import quantized_weights
from .staging import Recipe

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
        if any(each.endswith("_order") for each in layer._buffers):
            kind["ordered"] = True
        names.setdefault(json.dumps(kind), []).append(name)
    return [json.loads(kind) | {"modules": modules} for kind, modules in names.items()]


def state_to_save(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict()
    # Without this backend, transformers only warns, and loads whatever has a float weight's shape.
    # One more dimension makes that an error.
    for name, layer in quantized_layers(model).items():
        for key in (f"{name}.{each}" for each in layer._weight_names):
            state[key] = state[key][..., None]
    return state


def _empty_weights(layer: Any, group: dict[str, Any]) -> dict[str, Weights]:
    empty = quantized_weights(layer, weights_of(layer), group["format"], group.get("group_size", 0))
    for name, weights in empty.items():
        (outputs, inputs), buffers = weights.shape, weights.buffers
        experts = buffers["weight_codes"].shape[:-2]
        if group["format"] == "block_fp8":
            down, along = weights.settings["block_size"] = tuple(group["block_size"])
            halves = 2 if name == "gate_up_proj" else 1
            blocks = halves * -(-outputs // halves // down), -(-inputs // along)
            buffers["weight_scale"] = buffers["weight_scale"].new_empty(*experts, *blocks)
        if group.get("ordered"):
            buffers["weight_order"] = torch.empty(
                *experts, inputs, dtype=torch.int32, device="meta"
            )
    return empty


def _recipe(saved_name: str, layer: Any, empty: dict[str, Weights]) -> Recipe:
    def key_of(name: str, buffer: str) -> str:
        return name + buffer.removeprefix("weight").removesuffix("_codes")

    expected = {
        key_of(name, buffer): each[..., None] if buffer == "weight_codes" else each
        for name, weights in empty.items()
        for buffer, each in weights.buffers.items()
    }
    # transformers would convert tensors that have the names of float experts.
    prefix = "saved_" if is_experts(layer) else ""

    def build(saved: dict[str, Tensor]) -> dict[str, Weights]:
        built = {}
        for name, weights in empty.items():
            buffers = {buffer: saved[prefix + key_of(name, buffer)] for buffer in weights.buffers}
            for setting, value in weights.settings.items():
                wanted, found = torch.tensor(value).tolist(), buffers[f"weight_{setting}"].tolist()
                if found != wanted:
                    raise ValueError(
                        f"{saved_name}.{name}_{setting} must be {wanted}, but is {found}, so the "
                        "checkpoint and its config disagree"
                    )
            buffers["weight_codes"] = buffers["weight_codes"][..., 0]
            built[name] = weights._replace(buffers=buffers)
        return built

    keys = {f"{saved_name}.{key}": prefix + key for key in expected} if prefix else None
    return Recipe.at_once({prefix + key: each for key, each in expected.items()}, build, keys)


def listed_layers(model: Any, groups: list[dict[str, Any]]) -> dict[str, Recipe]:
    """By their names in the model."""
    layers, base, recipes = float_layers(model), model.base_model_prefix + ".", {}
    for group in groups:
        for saved in group["modules"]:
            # The model may have another head than the one that was saved, or none.
            names = (saved, base + saved, saved.removeprefix(base))
            if name := next((each for each in names if each in layers), None):
                layer = layers.pop(name)
                recipes[name] = _recipe(saved, layer, _empty_weights(layer, group))
    return recipes
