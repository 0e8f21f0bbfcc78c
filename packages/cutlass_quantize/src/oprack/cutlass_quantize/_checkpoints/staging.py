"""A layer while transformers fills it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightRenaming

from .._buffers import change_class
from .._formats import Weights
from .._offloading import place_new_buffers
from .._selection import is_experts, weights_of
from ..convert import freeze_layer


class Step(NamedTuple):
    """Tensors that are needed together, on the meta device, and what takes them."""

    saved: Mapping[str, Tensor]
    take: Callable[[dict[str, Tensor]], None]


class Recipe(NamedTuple):
    """How one layer is made of a checkpoint's tensors."""

    steps: list[Step]
    result: Callable[[], dict[str, Weights]]  # By the names of the float layer's weights.
    keys: Mapping[str, str] = {}  # For keys that transformers would misread, the layer's names.

    @classmethod
    def at_once(
        cls,
        saved: Mapping[str, Tensor],
        build: Callable[[dict[str, Tensor]], dict[str, Weights]],
        keys: Mapping[str, str] | None = None,
    ) -> "Recipe":
        built: dict[str, Weights] = {}
        return cls(
            [Step(saved, lambda tensors: built.update(build(tensors)))], built.copy, keys or {}
        )


class ExactRenaming(WeightRenaming):
    """transformers' own renamings are patterns, each of which it tries on every key."""

    def __init__(self, names: dict[str, str]) -> None:
        super().__init__("quantized_experts", "staged_experts")
        self.names = names

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return self.names.get(source_key, source_key), None


class Staged(nn.Module):
    """It has plain buffers, named and shaped as saved. With the last, it becomes a quantized layer.

    So only one layer at a time is held in two forms.
    """

    _staging: tuple[str, type[nn.Module], Recipe, torch.dtype]
    _unfilled: dict[str, Step | None]

    @classmethod
    def begin(cls, name: str, layer: Any, recipe: Recipe, dtype: torch.dtype) -> None:
        """A step may have a bias that the layer lacks."""
        unfilled: dict[str, Any] = {each: step for step in recipe.steps for each in step.saved}
        if getattr(layer, "bias", None) is not None:
            unfilled["bias"] = None
        layer._staging, layer._unfilled = (name, type(layer), recipe, dtype), unfilled
        for each in weights_of(layer):
            del layer._parameters[each]
        change_class(layer, cls)
        for step in recipe.steps:
            for each in step.saved:
                layer._parameters.pop(each, None)
            layer._buffers.update(step.saved)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # transformers marks what came from the checkpoint.
        if getattr(value, "_is_hf_initialized", False) and name in self._unfilled:
            step = self._unfilled.pop(name)
            if step and self._unfilled.keys().isdisjoint(step.saved):
                self._run(step)
            if not self._unfilled:
                self.finish()

    def _run(self, step: Step) -> None:
        name = self._staging[0]
        saved: dict[str, Any] = {each: self._buffers.pop(each) for each in step.saved}
        for each, like in step.saved.items():
            check_shape(f"{name}.{each}", saved[each], like.shape)
            # A model that keeps it in fp32 has widened it.
            saved[each] = saved[each].to(like.dtype)
        if "bias" in saved and saved["bias"].any():
            raise ValueError(f"the checkpoint has a {name}.bias, but its config calls for none")
        step.take(saved)

    def finish(self) -> None:
        name, float_class, recipe, dtype = self._staging
        bias = self._parameters.get("bias")
        offloaded = {"bias"} if bias is not None and bias.is_meta else set()
        for lacking in sorted(self._unfilled.keys() - offloaded):
            raise ValueError(f"the checkpoint lacks {name}.{lacking}, or has another shape for it")
        del self._staging, self._unfilled
        if not is_experts(self):
            self._parameters.setdefault("bias", None)
        change_class(self, float_class)
        freeze_layer(self, recipe.result(), dtype)
        place_new_buffers(self)
        self._is_hf_initialized = True


def check_shape(name: str, loaded: Tensor, shape: tuple[int, ...]) -> None:
    """Some releases of transformers leave this to the quantizer."""
    if loaded.shape != shape:
        raise ValueError(
            f"size mismatch for {name}: the checkpoint has {list(loaded.shape)}, but its config "
            f"calls for {list(shape)}"
        )
