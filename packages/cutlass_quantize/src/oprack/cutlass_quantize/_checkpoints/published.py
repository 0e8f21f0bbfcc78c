"""Finds the quantized layers of a published checkpoint, from the headers of its files.

The tensors decide which layers those are, since configs often leave out some that are floats. No
quantized tensor goes unread: transformers would take codes for floats, or make up a weight.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

from safetensors import SafetensorError
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Transpose,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from transformers.modeling_utils import load_state_dict

from .._selection import float_layers, is_experts, obstacle
from . import awq, compressed_tensors, experts, fp8, gptq
from .saved_layer import Build, SavedLayer, Settings, refuse
from .staging import Recipe, Step

READERS: dict[str, Callable[[Settings], Callable[[SavedLayer], Build]]] = {
    "awq": awq.reader,
    "compressed-tensors": compressed_tensors.reader,
    "fp8": fp8.reader,
    "gptq": gptq.reader,
}
_CODES = {"qweight", "weight_packed"}
_COMPANIONS = ("scales", "qzeros", "weight_scale", "_scale_inv", "_proj_scale", "weight_zero_point")


def headers(files: Sequence[str]) -> dict[str, Tensor]:
    """The checkpoint's tensors, on the meta device."""
    found: dict[str, Tensor] = {}
    for file in files:
        try:
            # The file is only mapped. Loading straight to "meta" would know fewer dtypes.
            found |= {key: each.to("meta") for key, each in load_state_dict(file).items()}
        except SafetensorError as error:
            raise ValueError(f"{file} is truncated or damaged: {error}") from error
    return found


def _is_quantized(tensors: dict[str, Tensor]) -> bool:
    return any(
        name in _CODES
        or name.endswith(_COMPANIONS)
        or (tensor.itemsize == 1 and (name == "weight" or tensor.is_floating_point()))
        for name, tensor in tensors.items()
    )


class _Names:
    """What transformers calls a checkpoint's tensors in this model."""

    def __init__(self, model: Any) -> None:
        changes = get_model_conversion_mapping(model)
        self.renamings = [each for each in changes if isinstance(each, WeightRenaming)]
        self.converters = [each for each in changes if isinstance(each, WeightConverter)]
        self.prefix, self.state = model.base_model_prefix, model.state_dict()

    def of(self, key: str) -> tuple[str, str | None]:
        """The name, and the pattern of the converter that changes the values, if one does."""
        return rename_source_key(key, self.renamings, self.converters, self.prefix, self.state)

    def only_transposes(self, pattern: str | None) -> bool:
        chosen = [each for each in self.converters if pattern in each.source_patterns]
        return all(isinstance(step, Transpose) for each in chosen for step in each.operations)


def _find_experts(
    names: _Names, layers: dict[str, Any], tensors: dict[str, Tensor]
) -> dict[str, experts.Found]:
    """The quantized matrices of each experts module."""
    found: dict[str, experts.Found] = collections.defaultdict(lambda: collections.defaultdict(dict))

    @functools.cache
    def module_of(path: str) -> str | None:
        name = names.of(f"{path}.{experts.DOWN}")[0].rpartition(".")[0]
        return name if name in layers and is_experts(layers[name]) else None

    for key, tensor in tensors.items():
        if (match := experts.ONE_BY_ONE.fullmatch(key)) and (name := module_of(match[1])):
            matrices = experts.Matrices(experts.PARTS[match[3]], int(match[2]))
            found[name][matrices][match[4]] = key, tensor
            continue
        renamed, converter = names.of(key)
        match = experts.STACKED.fullmatch(renamed)
        if (
            match
            and match[3] != "bias"
            and (name := module_of(match[1]))
            and names.only_transposes(converter)
        ):
            found[name][experts.Matrices(match[2], None)][experts.reader_name(match[3])] = (
                key,
                tensor,
            )
    quantized = {
        name: {
            m: own
            for m, own in all_own.items()
            if _is_quantized({k: t for k, (_, t) in own.items()})
        }
        for name, all_own in found.items()
    }
    return {name: own for name, own in quantized.items() if own}


def _experts_recipe(saved: experts.SavedExperts) -> Recipe:
    """Each tensor has a name that none of transformers' converters takes for a weight."""
    steps: list[Step] = []
    keys: dict[str, str] = {}

    def take(matrices: experts.Matrices, tensors: dict[str, Tensor]) -> None:
        saved.take(matrices, {name.partition("__")[2]: each for name, each in tensors.items()})

    for number, (matrices, own) in enumerate(saved.found.items()):
        keys |= {key: f"matrix{number}__{name}" for name, (key, _) in own.items()}
        steps.append(
            Step(
                {keys[key]: tensor for key, tensor in own.values()},
                functools.partial(take, matrices),
            )
        )
    return Recipe(steps, saved.projections, keys)


def _linear_recipe(layer: Any, saved: SavedLayer, build: Build) -> Recipe:
    tensors = {k: v for k, v in saved.tensors.items() if k != "bias" or layer.bias is None}
    return Recipe.at_once(tensors, lambda values: {"weight": build(values)})


def quantized_layers(model: Any, config: Settings, files: Sequence[str]) -> dict[str, Recipe]:
    """By their names in the model."""
    read, tensors = READERS[config.method](config), headers(files)
    names, layers = _Names(model), float_layers(model)
    recipes = {
        name: _experts_recipe(experts.SavedExperts(name, layers[name], found, config.method, read))
        for name, found in _find_experts(names, layers, tensors).items()
    }
    taken = {key for recipe in recipes.values() for key in recipe.keys}
    by_module: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    for key in tensors.keys() - taken:
        path, _, name = key.rpartition(".")
        by_module[path][name] = tensors[key]

    for path, own in sorted(by_module.items()):
        # Some models have parameters of their own under such names.
        if not _is_quantized(own) or all(
            tensor.itemsize > 1 and names.of(f"{path}.{name}")[0] in names.state
            for name, tensor in own.items()
        ):
            continue
        key, converter = names.of(f"{path}.weight")
        if key not in names.state and ".experts" in key:
            owner = key.partition(".experts")[0].removeprefix(names.prefix + ".")
            if not any(
                f".{each}".partition(".experts")[0].endswith(f".{owner}") for each in layers
            ):
                continue  # Those of a layer that this model lacks, such as one for drafting tokens.
            refuse(config.method, f"quantized experts that are stored as {path} is")
        if converter is not None:
            refuse(config.method, f"a quantized {path}, which transformers splits or joins")
        if key not in names.state and own.keys() & {"weight", *_CODES}:
            continue  # A layer that this model lacks, such as another head.
        name = key.removesuffix(".weight")
        if name not in layers or obstacle(layers[name]):
            refuse(config.method, f"{path}.{min(own)}, since {name} is no plain linear layer")
        layer = layers[name]
        outputs, inputs = layer.weight.shape[:: 1 if hasattr(layer, "in_features") else -1]
        classes = [cls.__name__ for cls in type(layer).__mro__]
        saved = SavedLayer((path, name), classes, outputs, inputs, own)
        recipes[name] = _linear_recipe(layer, saved, saved.checked_by(read))
    if not recipes:
        raise ValueError(
            f"the checkpoint and its config disagree: its quant_method is {config.method!r}, but "
            "none of this model's layers is quantized"
        )
    return recipes
