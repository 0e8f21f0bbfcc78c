"""Converting a model's linear layers in place."""

import collections
import importlib
import logging
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.hub import tqdm  # type: ignore[attr-defined]

from ._buffers import _Frozen
from ._formats import FORMATS, Format, Weights, quantized
from ._frozen import _FrozenLinear
from ._offloading import take_weight
from ._selection import (
    default_exclusions,
    float_layers,
    is_conv1d,
    is_experts,
    obstacle,
    weights_of,
)
from .linear import freeze
from .quantized_experts import by_outputs, freeze_experts, quantized_projection

Filter = Callable[[str, nn.Linear], bool]
Model = TypeVar("Model", bound=nn.Module)
_logger = logging.getLogger(__package__)
_WEIGHTS_WORTH_A_PROGRESS_BAR = 10**8


def quantize_model(
    model: Model,
    format: Format = "fp8",
    filter: Filter | None = None,
    group_size: int = 128,
) -> Model:
    """Turn the linear layers and experts of `model` into quantized ones, and return it.

    These are `nn.Linear`, without its subclasses, and transformers' `Conv1D` and experts modules.
    Each stays the same object, with its bias and hooks. What was converted, and what was left and
    why, is logged.

    Args:
        model: on any device, meta included.
        format: "fp8", "block_fp8", "int8" or "int4".
        filter: takes a layer's name and the layer, and alone decides whether to convert it.
            For experts it gets an `nn.Linear` without values, as large as one's first projection.
            Without one, output heads, tied weights, routers and adapters are left as they are.
        group_size: for "int4".
    """
    check_format(format, "quantize_model")
    (chosen, left), before = choose_layers(model, filter), _megabytes(model)
    count = sum(
        w.numel() for layer in chosen.values() for w in weights_of(layer).values() if not w.is_meta
    )
    with tqdm(
        total=len(chosen), disable=count < _WEIGHTS_WORTH_A_PROGRESS_BAR, unit="layer"
    ) as bar:
        for name, layer in chosen.items():
            floats = {own: take_weight(model, name, own) for own in weights_of(layer)}
            dtype = next(iter(floats.values())).dtype
            freeze_layer(layer, quantized_weights(layer, floats, format, group_size), dtype)
            bar.update(1)
    for layer in float_layers(model).values():
        if not obstacle(layer):
            layer.register_load_state_dict_pre_hook(_refuse_codes)
    _leave_fused_paths(model)
    if chosen:
        _make_saveable(model)
    _log(format, list(chosen), left, before, _megabytes(model))
    return model


def dequantize_model(model: Model, dtype: torch.dtype | None = None) -> Model:
    """Turn the quantized layers of `model` back into float layers, in place, and return it.

    Their weights are those that the layers stood for. They need gradients if all of the model's
    parameters do. A transformers model then saves as a float model.

    Args:
        dtype: of the new weights; by default, that of `layer.weight`.
    """
    trains = all(parameter.requires_grad for parameter in model.parameters())
    for module in model.modules():
        if isinstance(module, _Frozen):
            module._thaw(trains, dtype)
    for module in model.modules():
        if forget := getattr(vars(module).get("hf_quantizer"), "forget_quantization", None):
            forget(module)
    return model


def quantized_weights(
    layer: Any, floats: dict[str, Tensor], format: str, group_size: int
) -> dict[str, Weights]:
    """Of the layer's weights, by their names."""
    if is_experts(layer):
        return {
            name: quantized_projection(layer, name, each, format, group_size)
            for name, each in floats.items()
        }
    weight = floats["weight"]
    return {"weight": quantized(weight.T if is_conv1d(layer) else weight, format, group_size)}


def freeze_layer(layer: Any, weights: dict[str, Weights], dtype: torch.dtype) -> None:
    if is_experts(layer):
        freeze_experts(layer, weights, dtype)
    else:
        freeze(layer, weights["weight"], dtype)


def _as_linear(layer: Any) -> Any:
    if not is_experts(layer):
        return layer
    name, weight = next(iter(weights_of(layer).items()))
    _, outputs, inputs = by_outputs(layer, name, weight.detach().to("meta")).shape
    linear = nn.Linear(inputs, outputs, layer.has_bias, "meta", weight.dtype)
    return linear.requires_grad_(weight.requires_grad)


def check_format(format: str, caller: str) -> None:
    if format not in FORMATS:
        raise ValueError(f"{caller}: format must be one of {FORMATS}, but is {format!r}")


def choose_layers(model: nn.Module, filter: Filter | None) -> tuple[dict[str, Any], dict[str, str]]:
    """The layers to convert, and why each of the others is left, by name."""
    layers = float_layers(model)
    left = {name: why for name, layer in layers.items() if (why := obstacle(layer))}
    possible = {name: layer for name, layer in layers.items() if name not in left}
    if filter is None:
        left |= default_exclusions(model, possible)
    else:
        left |= {
            name: "refused by the filter"
            for name, layer in possible.items()
            if not filter(name, _as_linear(layer))
        }
    return {name: layer for name, layer in layers.items() if name not in left}, left


def _refuse_codes(layer: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """torch would load the codes of a quantized layer into a float one, without their scales."""
    if isinstance(layer, _Frozen):
        return
    name = "down_proj" if is_experts(layer) else "weight"
    if {f"{prefix}{name}_scale", f"{prefix}{name}_scale_inv"} & state_dict.keys():
        raise RuntimeError(
            f"{prefix}{name} is quantized in the checkpoint, but quantize_model left that layer "
            "alone; give it a `filter` that takes the layers which were converted then"
        )


def _make_saveable(model: nn.Module) -> None:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if not any(isinstance(module, base) for module in model.modules()):
        return
    try:
        backend = importlib.import_module(".transformers_backend", __package__)
    except ImportError as error:
        _logger.warning("Save this model by its state_dict, not by save_pretrained: %s", error)
    else:
        backend._prepare(model)


def _leave_fused_paths(model: nn.Module) -> None:
    """In inference, torch's own encoders hand their layers' weights to one fused float op."""
    for owner in model.modules():
        if isinstance(owner, (nn.TransformerEncoder, nn.TransformerEncoderLayer)) and any(
            isinstance(layer, _FrozenLinear) for layer in owner.modules()
        ):
            if isinstance(owner, nn.TransformerEncoder):
                owner.use_nested_tensor = False
            else:
                owner.activation_relu_or_gelu = 0


def _megabytes(model: nn.Module) -> float:
    tensors = *model.parameters(), *model.buffers()
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors) / 1e6


def _patterns(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in names))


def _log(format: str, chosen: list[str], left: dict[str, str], before: float, after: float) -> None:
    lines = [
        f"quantize_model converted {len(chosen)} of {len(chosen) + len(left)} layers to {format}; "
        f"the model went from {before:.1f} MB to {after:.1f} MB."
    ]
    lines += [f"Converted: {_patterns(chosen)}"] * bool(chosen)
    by_reason = collections.defaultdict(list)
    for name, why in left.items():
        by_reason[why].append(name)
    lines += [f"Left ({why}): {_patterns(names)}" for why, names in by_reason.items()]
    _logger.log(logging.INFO if chosen else logging.WARNING, "\n  ".join(lines))
