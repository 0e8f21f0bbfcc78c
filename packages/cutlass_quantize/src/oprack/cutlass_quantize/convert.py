"""Converting a model's linear layers in place."""

import collections
import importlib
import logging
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

from torch import Tensor, nn

from ._offloading import take_weight
from ._selection import default_exclusions, float_layers, is_conv1d, obstacle
from .linear import Fp8Linear, Int4Linear, _FrozenLinear

Model = TypeVar("Model", bound=nn.Module)
_logger = logging.getLogger(__package__)


def quantize_model(
    model: Model,
    format: Literal["fp8", "int4"] = "fp8",
    filter: Callable[[str, nn.Linear], bool] | None = None,
    group_size: int = 128,
) -> Model:
    """Turn the linear layers of `model` into `Fp8Linear` or `Int4Linear`, and return it.

    These are `nn.Linear`, without its subclasses, and transformers' `Conv1D`. Each stays the same
    object, with its bias and hooks. What was converted, and what was left and why, is logged.

    Args:
        model: on any device, meta included.
        format: "fp8" or "int4".
        filter: takes a layer's name and the layer, and alone decides whether to convert it.
            Without one, output heads, tied weights, routers and adapters are left as they are.
        group_size: for "int4".
    """
    if format not in ("fp8", "int4"):
        raise ValueError(f"quantize_model: format must be 'fp8' or 'int4', but is {format!r}")
    layers = float_layers(model)
    left = {name: why for name, layer in layers.items() if (why := obstacle(layer))}
    possible = {name: layer for name, layer in layers.items() if name not in left}
    if filter is None:
        left |= default_exclusions(model, possible)
    else:
        left |= {
            name: "refused by the filter"
            for name, layer in possible.items()
            if not filter(name, layer)
        }
    chosen, before = [name for name in layers if name not in left], _megabytes(model)
    for name in chosen:
        convert_layer(layers[name], take_weight(model, name), format, group_size)
    for name in left.keys() & possible.keys():
        layers[name].register_load_state_dict_pre_hook(_refuse_codes)
    _leave_fused_paths(model)
    if chosen:
        _make_saveable(model)
    _log(format, chosen, left, before, _megabytes(model))
    return model


def convert_layer(layer: nn.Module, weight: Tensor, format: str, group_size: int) -> None:
    transposed = is_conv1d(layer)
    weight = weight.T if transposed else weight
    if format == "fp8":
        Fp8Linear._quantize(layer, weight, transposed)
    else:
        Int4Linear._quantize(layer, weight, group_size, transposed)


def _refuse_codes(layer: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """torch would load the codes of a quantized layer into a float one, without their scales."""
    if prefix + "weight_scale" in state_dict and not isinstance(layer, _FrozenLinear):
        raise RuntimeError(
            f"{prefix}weight is quantized in the checkpoint, but quantize_model left that layer "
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
