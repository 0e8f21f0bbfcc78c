"""Saves a model of one 8-bit format so that vLLM and transformers read it without oprack."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from .._selection import quantized_layers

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
    modules = dict(model.named_modules(remove_duplicate=False))
    if (
        len(kinds) != 1
        or any(
            layer.format == "int4" or not isinstance(layer, nn.Linear) for layer in layers.values()
        )
        # Other readers expect those to be quantized with the rest, or to stay tied.
        or any(re.search(r"(^|\.)experts($|\.)", name) for name in modules)
        or (
            model.get_output_embeddings() in layers.values()
            and getattr(model.config, "tie_word_embeddings", False)
        )
        or not all(_saved_name(model, name) for name in layers)
    ):
        return None
    floats = [
        name for name, each in modules.items() if isinstance(each, nn.Linear) and name not in layers
    ]
    left_out = sorted(
        {each for name in floats for each in (name, _saved_name(model, name)) if each}
    )
    ((format, block_size),), state = kinds, model.state_dict()
    if format == "block_fp8":
        config = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(block_size or ()),
            "modules_to_not_convert": left_out,
        }
        for name in layers:
            del state[f"{name}.weight_block_size"]
            state[f"{name}.weight_scale_inv"] = state.pop(f"{name}.weight_scale")
    else:
        config = _compressed_tensors("float" if format == "fp8" else "int", left_out)
    return config | {MARK: "oprack"}, state
