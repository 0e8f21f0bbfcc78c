"""Quantized layers under accelerate's hooks, which fetch offloaded tensors by name."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn


class _CodesAsWeight(Mapping[str, Tensor]):
    """A hook asks for buffers by their names, from what it has stored by `state_dict` keys."""

    def __init__(self, stored: Mapping[str, Tensor]) -> None:
        self.stored = stored

    def __getitem__(self, name: str) -> Tensor:
        try:
            return self.stored[name]
        except KeyError:
            return self.stored[name.removesuffix("_codes")]

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


def _offloading_hooks(hook: Any) -> list[Any]:
    return [each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)]


def is_offloaded(layer: nn.Module) -> bool:
    return bool(_offloading_hooks(getattr(layer, "_hf_hook", None)))


def let_hook_find_codes(hook: Any) -> None:
    for each in _offloading_hooks(hook):
        each.weights_map = _CodesAsWeight(each.weights_map)


def place_new_buffers(layer: nn.Module) -> None:
    """A hook moves only those buffers to its device that the layer had when it was attached."""
    for each in _offloading_hooks(getattr(layer, "_hf_hook", None)):
        for name, buffer in list(layer.named_buffers(recurse=False)):
            setattr(layer, name, buffer.to(each.execution_device))


def take_weight(model: nn.Module, name: str, own: str = "weight") -> Tensor:
    """A layer's weight. If accelerate has offloaded it, this takes it out of that hook's care."""
    weight: Any = getattr(model.get_submodule(name), own)
    parts = name.split(".") if name else []
    for depth in range(len(parts), -1, -1) if weight.is_meta else ():
        hook = getattr(model.get_submodule(".".join(parts[:depth])), "_hf_hook", None)
        for each in _offloading_hooks(hook):
            key = ".".join([*parts[depth:], own])
            if each.original_devices.pop(key, None):
                if each.offload_buffers:
                    _keep_buffers_resident(each, model.get_submodule(".".join(parts[:depth])))
                return each.weights_map[key].to(each.execution_device, weight.dtype)
    return weight


def _keep_buffers_resident(hook: Any, module: nn.Module) -> None:
    """The codes and scales will be buffers that the hook has no copy of."""
    hook.offload_buffers = False
    for name, buffer in list(module.named_buffers(recurse=hook.place_submodules)):
        if buffer.is_meta:
            path, _, own = name.rpartition(".")
            setattr(
                module.get_submodule(path), own, hook.weights_map[name].to(hook.execution_device)
            )
