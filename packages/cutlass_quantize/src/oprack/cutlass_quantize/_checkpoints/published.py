"""Finds the quantized layers of a published checkpoint, from the headers of its files.

The tensors decide which layers those are, since configs often leave out some that are floats. No
quantized tensor goes unread: transformers would take codes for floats, or make up a weight.
"""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from safetensors import SafetensorError
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict

from .._selection import float_layers, obstacle
from . import awq, compressed_tensors, fp8, gptq
from .saved_layer import Build, SavedLayer, Settings, refuse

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


def quantized_layers(
    model: Any, config: Settings, files: Sequence[str]
) -> Iterator[tuple[str, SavedLayer, Build]]:
    """Each one's name in the model, its tensors, and what makes its weight of them."""
    read = READERS[config.method](config)
    by_module: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    for key, tensor in headers(files).items():
        path, _, name = key.rpartition(".")
        by_module[path][name] = tensor
    changes, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in changes if isinstance(each, WeightRenaming)]
    converters = [each for each in changes if isinstance(each, WeightConverter)]

    def in_model(key: str) -> tuple[str, str | None]:
        return rename_source_key(key, renamings, converters, model.base_model_prefix, state)

    layers, count = float_layers(model), 0
    for path, tensors in by_module.items():
        # Some models have parameters of their own under such names.
        if not _is_quantized(tensors) or all(
            tensor.itemsize > 1 and in_model(f"{path}.{name}")[0] in state
            for name, tensor in tensors.items()
        ):
            continue
        if "experts" in path.split("."):
            refuse(config.method, f"quantized experts, such as {path}")
        key, converter = in_model(f"{path}.weight")
        if converter is not None:
            refuse(config.method, f"a quantized {path}, which transformers splits or joins")
        if key not in state and tensors.keys() & {"weight", *_CODES}:
            continue  # A layer that this model lacks, such as another head.
        name = key.removesuffix(".weight")
        if name not in layers or obstacle(layers[name]):
            refuse(config.method, f"{path}.{min(tensors)}, since {name} is no plain linear layer")
        layer = layers[name]
        outputs, inputs = layer.weight.shape[:: 1 if hasattr(layer, "in_features") else -1]
        classes = [cls.__name__ for cls in type(layer).__mro__]
        saved = SavedLayer((path, name), classes, outputs, inputs, tensors)
        build = read(saved)
        for other in tensors.keys() - saved.taken - {"bias"}:
            saved.disagree(f".{other} has no place in its format")
        count += 1
        yield name, saved, build
    if count == 0:
        raise ValueError(
            f"the checkpoint and its config disagree: its quant_method is {config.method!r}, but "
            "none of this model's layers is quantized"
        )
