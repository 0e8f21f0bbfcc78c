"""Which layers `quantize_model` can convert, and which of those it leaves alone by default."""

import collections
import re
from typing import Any

from torch import nn

from ._buffers import _Frozen
from .quantized_experts import weight_names
from .transformers_experts import activation_of

_HEAD = re.compile(r"(.*_)?head|lm_heads|classifier|score|qa_outputs")
_ADAPTER = re.compile(r".*(lora|adapter).*|modules_to_save|prompt_encoder")
_GATE = re.compile(r"(.*_)?(gate|gating)|wg")


def is_conv1d(layer: nn.Module) -> bool:
    """transformers' `Conv1D` is a linear layer with a transposed weight."""
    return (type(layer).__module__, type(layer).__name__) == (
        "transformers.pytorch_utils",
        "Conv1D",
    )


def is_experts(layer: nn.Module) -> bool:
    """transformers gives this attribute to the modules that an experts backend can run."""
    return "has_gate" in vars(layer)


def float_layers(model: nn.Module) -> dict[str, Any]:
    """Linear layers, and modules that have the weights of many experts."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if not isinstance(layer, _Frozen)
        and (
            is_conv1d(layer)
            or isinstance(layer, nn.Linear)
            or is_experts(layer)
            or _has_own_experts(layer)
        )
    }


def _has_own_experts(layer: nn.Module) -> bool:
    return type(layer).__name__.endswith("Experts") and bool(layer._parameters)


def weights_of(layer: Any) -> dict[str, Any]:
    names = weight_names(layer) if is_experts(layer) else ["weight"]
    return {name: getattr(layer, name) for name in names}


def quantized_layers(model: nn.Module) -> dict[str, Any]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: layer for name, layer in modules if isinstance(layer, _Frozen)}


def obstacle(layer: Any) -> str | None:
    """Why the layer cannot be converted, whatever a filter says."""
    if is_experts(layer):
        if activation_of(layer) is None:
            return "an activation or a norm that fused_experts lacks"
    elif type(layer) is not nn.Linear and not is_conv1d(layer):
        is_linear = isinstance(layer, nn.Linear)
        return "a subclass of nn.Linear" if is_linear else "experts that take no backend"
    names = weight_names(layer) if is_experts(layer) else ["weight"]
    if any(type(layer._parameters.get(name)) is not nn.Parameter for name in names):
        return "a weight that is computed or sharded"
    return None


def default_exclusions(model: nn.Module, layers: dict[str, Any]) -> dict[str, str]:
    """Why some of `layers` are better left as floats, by name."""
    heads, tied, adapters = _heads(model), _tied_weights(model), _adapters(model)
    weights = {name: list(weights_of(layer).values()) for name, layer in layers.items()}
    sizes = [
        sum(
            each.numel() for own in weights.values() for each in own if each.requires_grad == trains
        )
        for trains in (False, True)
    ]
    mostly_frozen = sizes[0] > sizes[1]
    reasons = {}
    for name, layer in layers.items():
        parts = name.lower().split(".")
        # The layer that PEFT wraps has a part of this name, and is no adapter itself.
        if layer in adapters or (any(map(_ADAPTER.fullmatch, parts)) and parts[-1] != "base_layer"):
            reasons[name] = "an adapter"
        elif is_experts(layer) and parts[-1] == "base_layer":
            reasons[name] = "experts whose weights an adapter changes"
        elif _is_router(model, name, layer):
            reasons[name] = "a router"
        elif layer in heads or any(map(_HEAD.fullmatch, parts)):
            reasons[name] = "an output head"
        elif tied.intersection(weights[name]):
            reasons[name] = "a tied weight"
        elif mostly_frozen and weights[name][0].requires_grad:
            reasons[name] = "trainable, in a frozen model"
    return reasons


def _heads(model: nn.Module) -> set[nn.Module]:
    getters = (getattr(owner, "get_output_embeddings", None) for owner in model.modules())
    heads = (getter() for getter in getters if getter)
    return {layer for head in heads if isinstance(head, nn.Module) for layer in head.modules()}


def _tied_weights(model: nn.Module) -> set[nn.Parameter]:
    owners = collections.Counter(
        parameter for module in model.modules() for parameter in module.parameters(recurse=False)
    )
    tied = {parameter for parameter, count in owners.items() if count > 1}
    # Offloading, or building without weights, parts the ties that transformers declares.
    for module in model.modules():
        if ties := vars(module).get("all_tied_weights_keys"):
            names = {*ties, *ties.values()}
            tied |= {
                each
                for name, each in module.named_parameters(remove_duplicate=False)
                if name in names
            }
    return tied


def _adapters(model: nn.Module) -> set[nn.Module]:
    """PEFT's layers list the children that are their own."""
    return {
        layer
        for owner in model.modules()
        for name, child in owner.named_children()
        if name in getattr(type(owner), "adapter_layer_names", ())
        for layer in child.modules()
    }


def _is_router(model: nn.Module, name: str, layer: Any) -> bool:
    path, _, own = name.removesuffix(".base_layer").rpartition(".")
    owner = model.get_submodule(path)
    if "router" in name.lower() or re.search("Router|Gating$|Gate$", type(owner).__name__):
        return True
    # A gated MLP may call a projection "gate" too, but that one widens its input.
    narrows = getattr(layer, "out_features", 0) < getattr(layer, "in_features", 0)
    beside_experts = any("expert" in sibling for sibling, _ in owner.named_children())
    return bool(_GATE.fullmatch(own.lower())) and (narrows or beside_experts)
