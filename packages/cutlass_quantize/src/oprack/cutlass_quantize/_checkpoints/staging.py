"""A layer while transformers fills it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._frozen import change_class
from ..linear import freeze
from .saved_layer import Build


class Staged(nn.Module):
    """It has plain buffers, named and shaped as saved. With the last, it becomes a quantized layer.

    So only one layer at a time is held in two forms.
    """

    _staging: tuple[str, type[nn.Module], dict[str, Tensor], Build, torch.dtype]
    _unfilled: set[str]

    @classmethod
    def begin(
        cls, name: str, layer: Any, saved: Mapping[str, Tensor], build: Build, dtype: torch.dtype
    ) -> None:
        """`saved` is on the meta device. It may have a bias that the layer lacks."""
        layer._staging = name, type(layer), dict(saved), build, dtype
        layer._unfilled = {*saved, *["bias"] * (layer.bias is not None)}
        change_class(layer, cls)
        for each in {"weight", *saved}:
            layer._parameters.pop(each, None)
        layer._buffers.update(saved)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # transformers marks what came from the checkpoint.
        if isinstance(value, Tensor) and getattr(value, "_is_hf_initialized", False):
            self._unfilled.discard(name)
            if not self._unfilled:
                self.finish()

    def finish(self) -> None:
        name, float_class, expected, build, dtype = self._staging
        bias = self._parameters.get("bias")
        offloaded = {"bias"} if bias is not None and bias.is_meta else set()
        for lacking in sorted(self._unfilled - offloaded):
            raise ValueError(f"the checkpoint lacks {name}.{lacking}, or has another shape for it")
        saved: dict[str, Any] = {each: self._buffers.pop(each) for each in expected}
        for each, like in expected.items():
            check_shape(f"{name}.{each}", saved[each], like.shape)
            # A model that keeps it in fp32 has widened it.
            saved[each] = saved[each].to(like.dtype)
        if "bias" in saved and saved["bias"].any():
            raise ValueError(f"the checkpoint has a {name}.bias, but its config calls for none")
        del self._staging, self._unfilled
        self._parameters.setdefault("bias", None)
        change_class(self, float_class)
        freeze(self, build(saved), dtype)
        self._is_hf_initialized = True


def check_shape(name: str, loaded: Tensor, shape: tuple[int, ...]) -> None:
    """Some releases of transformers leave this to the quantizer."""
    if loaded.shape != shape:
        raise ValueError(
            f"size mismatch for {name}: the checkpoint has {list(loaded.shape)}, but its config "
            f"calls for {list(shape)}"
        )
