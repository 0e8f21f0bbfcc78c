"""Completes a transformers model that was converted on the meta device, once it has been loaded.

A checkpoint has neither the buffers that a model computes, such as rotary frequencies, nor the
second name of a tied weight.
"""

from typing import Any

import torch

from ._buffers import _Frozen


def complete_after_load(model: Any) -> None:
    if any(each.is_meta for each in model.parameters()) and not hasattr(
        model, "_uncomputed_buffers"
    ):
        computed = model.named_non_persistent_buffers()
        model._uncomputed_buffers = [name for name, buffer in computed if buffer.is_meta]
        model._dtype_before_load = model.dtype
        model.register_load_state_dict_post_hook(_complete)


def _complete(model: Any, report: Any) -> None:
    if not hasattr(model, "_uncomputed_buffers"):
        return
    _tie(model, report.missing_keys)
    if any(each.is_meta for each in model.state_dict().values()):  # More shards are to come.
        return
    names, dtype = vars(model).pop("_uncomputed_buffers"), vars(model).pop("_dtype_before_load")
    for tensor in (*model.parameters(), *model.buffers()):
        tensor._is_hf_initialized = True  # Which makes `initialize_weights` pass it over.
    for name in names:
        path, _, own = name.rpartition(".")
        empty = torch.empty_like(model.get_buffer(name), device=model.device)
        setattr(model.get_submodule(path), own, empty)
    for module in model.modules():
        module._is_hf_initialized = isinstance(module, _Frozen)
        if isinstance(module, _Frozen) and module._float_dtype == dtype:
            module._float_dtype = model.dtype
    model.initialize_weights()


def _tie(model: Any, missing: list[str]) -> None:
    for target, source in model.all_tied_weights_keys.items():
        ours, loaded = (model.get_parameter_or_buffer(name) for name in (target, source))
        absent = [key for key in missing if f".{key}".endswith(f".{target}")]
        if not loaded.is_meta and (absent or ours.is_meta or torch.equal(ours, loaded)):
            path, _, own = target.rpartition(".")
            setattr(model.get_submodule(path), own, loaded)
            missing[:] = [key for key in missing if key not in absent]
