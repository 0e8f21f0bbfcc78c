"""Saves a model of one 8-bit format so that vLLM and transformers read it without oprack."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, revert_weight_conversion

from .._selection import is_experts, quantized_layers
from .experts import DOWN, PARTS

MARK = "saved_by"  # The key that tells these checkpoints from other people's.


def _saved_name(model: Any, name: str) -> str | None:
    """transformers saves under a model's published names. None if it does more than rename."""
    probe = torch.empty(0, 0, device="meta")
    try:
        saved = revert_weight_conversion(
            model, dict.fromkeys([f"{name}.weight", f"{name}.weight_scale"], probe)
        )
    except Exception:  # A conversion may need other tensors, or ones of the true shape.
        return None
    renamed = min(saved, key=len, default="").removesuffix(".weight")
    kept = [saved.get(f"{renamed}.{each}") is probe for each in ("weight", "weight_scale")]
    return renamed if all(kept) and len(saved) == 2 else None


def _names_of_parts(model: Any) -> list[str]:
    """What this kind of model is published with for an expert's gate, up and down projections."""
    patterns = [
        pattern
        for each in get_model_conversion_mapping(model)
        if isinstance(each, WeightConverter) and len(each.target_patterns) == 1
        for pattern in each.source_patterns
    ]
    names = {
        part for part in PARTS for pattern in patterns if f"experts.*.{part}.weight" in pattern
    }
    return sorted(names, key=list(PARTS).index)


def _splits(layer: Any, parts: list[str]) -> bool:
    """Whether other readers can put these experts together from one layer for each projection."""
    if not is_experts(layer) or layer.has_bias or layer.is_transposed:
        return False
    whole_blocks = layer._stacked(0).block_size == layer.block_size
    return whole_blocks and len(parts) == 2 + layer.has_gate


def _one_by_one(state: dict[str, Tensor], name: str, experts: Any, parts: list[str]) -> list[str]:
    """Replaces their tensors by those of such layers, and returns the names of these."""
    names = []
    for projection in experts._weight_names:
        key, own = f"{name}.{projection}", parts[-1:] if projection == DOWN else parts[:-1]
        state.pop(f"{key}_block_size", None)
        for suffix in ("", "_scale"):
            for expert, values in enumerate(state.pop(key + suffix)):
                for part, piece in zip(own, values.chunk(len(own)), strict=True):
                    state[f"{name}.{expert}.{part}.weight{suffix}"] = piece
                    names += [f"{name}.{expert}.{part}"] * (not suffix)
    return names


def _compressed_tensors(kind: str, left_out: list[str]) -> dict[str, Any]:
    values = {"num_bits": 8, "type": kind, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": values | {"strategy": "channel", "dynamic": False},
        "input_activations": values | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": f"{kind}-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": left_out,
    }


def portable_form(model: Any) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
    """The `quantization_config` and the tensors, unless no published format can hold the model."""
    layers = quantized_layers(model)
    kinds = {(layer.format, getattr(layer, "block_size", None)) for layer in layers.values()}
    parts = _names_of_parts(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    if (
        len(kinds) != 1
        or any(layer.format == "int4" for layer in layers.values())
        or not all(
            isinstance(layer, nn.Linear) or _splits(layer, parts) for layer in layers.values()
        )
        # Other readers expect those to be quantized with the rest, or to stay tied.
        or any(name.rpartition(".")[2] == "experts" and name not in layers for name in modules)
        or (
            model.get_output_embeddings() in layers.values()
            and getattr(model.config, "tie_word_embeddings", False)
        )
        or not all(
            _saved_name(model, f"{name}.0.{parts[-1]}" if is_experts(layer) else name)
            for name, layer in layers.items()
        )
    ):
        return None
    floats = [
        name
        for name, each in modules.items()
        if name not in layers and (isinstance(each, nn.Linear) or "Router" in type(each).__name__)
    ]
    left_out = sorted(
        {each for name in floats for each in (name, _saved_name(model, name)) if each}
    )
    ((format, block_size),), state = kinds, model.state_dict()
    matrices = []
    for name, layer in layers.items():
        matrices += _one_by_one(state, name, layer, parts) if is_experts(layer) else [name]
    if format == "block_fp8":
        config = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(block_size or ()),
            "modules_to_not_convert": left_out,
        }
        for name in matrices:
            state.pop(f"{name}.weight_block_size", None)
            state[f"{name}.weight_scale_inv"] = state.pop(f"{name}.weight_scale")
    else:
        config = _compressed_tensors("float" if format == "fp8" else "int", left_out)
    return config | {MARK: "oprack"}, state
