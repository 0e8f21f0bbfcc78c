"""Which layers `quantize_model` can convert, and which of those it leaves alone by default."""

import collections
import re
from typing import Any

from torch import nn

from ._frozen import _FrozenLinear

_HEAD = re.compile(r"(.*_)?head|lm_heads|classifier|score|qa_outputs")
_ADAPTER = re.compile(r".*(lora|adapter).*|modules_to_save|prompt_encoder")
_GATE = re.compile(r"(.*_)?(gate|gating)|wg")


def is_conv1d(layer: nn.Module) -> bool:
    """transformers' `Conv1D` is a linear layer with a transposed weight."""
    return (type(layer).__module__, type(layer).__name__) == (
        "transformers.pytorch_utils",
        "Conv1D",
    )


def float_layers(model: nn.Module) -> dict[str, Any]:
    return {
        name: layer
        for name, layer in model.named_modules()
        if is_conv1d(layer)
        or (isinstance(layer, nn.Linear) and not isinstance(layer, _FrozenLinear))
    }


def quantized_layers(model: nn.Module) -> dict[str, Any]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: layer for name, layer in modules if isinstance(layer, _FrozenLinear)}


def obstacle(layer: Any) -> str | None:
    """Why the layer cannot be converted, whatever a filter says."""
    if type(layer) is not nn.Linear and not is_conv1d(layer):
        return "a subclass of nn.Linear"
    if type(layer._parameters.get("weight")) is not nn.Parameter:
        return "a weight that is computed or sharded"
    return None


def default_exclusions(model: nn.Module, layers: dict[str, Any]) -> dict[str, str]:
    """Why some of `layers` are better left as floats, by name."""
    heads, tied, adapters = _heads(model), _tied_weights(model), _adapters(model)
    sizes = [
        sum(
            layer.weight.numel()
            for layer in layers.values()
            if layer.weight.requires_grad == trains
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
        elif _is_router(model, name, layer):
            reasons[name] = "a router"
        elif layer in heads or any(map(_HEAD.fullmatch, parts)):
            reasons[name] = "an output head"
        elif layer.weight in tied:
            reasons[name] = "a tied weight"
        elif mostly_frozen and layer.weight.requires_grad:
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
