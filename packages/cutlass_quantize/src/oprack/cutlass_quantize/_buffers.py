"""A module whose frozen weights are buffers of codes and scales."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ._offloading import is_offloaded, let_hook_find_codes
from ._runtime.torch_internals import any_autocast

_INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def change_class(layer: Any, cls: type[nn.Module]) -> None:
    old_forward, layer.__class__ = type(layer).forward, cls
    # accelerate's hooks keep the bound method that they wrap.
    for name, value in vars(layer).items():
        if getattr(value, "__func__", None) is old_forward:
            vars(layer)[name] = cls.forward.__get__(layer)


class _Frozen(nn.Module):
    """In place of a parameter `weight`, it has `weight_codes`, `weight_scale` and so on.

    In a `state_dict`, the codes have the parameter's name.
    """

    format: str
    _weight_names: tuple[str, ...]
    _float_dtype: torch.dtype

    def _float_form(self) -> tuple[type[nn.Module], dict[str, Tensor]]:
        """The class that this module had, and the weights that it stands for."""
        raise NotImplementedError

    def _as_float_output(self, out: Tensor, input: Tensor) -> Tensor:
        """A kernel's bf16 result, in the dtype that the float module would give."""
        dtype = input.dtype
        if any_autocast() and not input.is_meta and torch.is_autocast_enabled(input.device.type):
            dtype = torch.get_autocast_dtype(input.device.type)
        return out if dtype == torch.bfloat16 else out.to(dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_hf_hook":
            let_hook_find_codes(value)
        super().__setattr__(name, value)

    def _thaw(self, trains: bool = False, dtype: torch.dtype | None = None) -> None:
        """Become the float layer that this one stands for."""
        if is_offloaded(self):
            raise RuntimeError(
                "a quantized layer that accelerate offloads cannot become a float layer; load the "
                "model without offloading, or leave the layer out with quantize_model's `filter`"
            )
        self._float_dtype = dtype or self._float_dtype
        with torch.inference_mode(False):
            cls, weights = self._float_form()
            parameters = {name: nn.Parameter(each, trains) for name, each in weights.items()}
        for name in [name for name in self._buffers if name.startswith(self._weight_names)]:
            del self._buffers[name]
        change_class(self, cls)
        self._parameters = {**parameters, **self._parameters}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # `model.half()` and the like convert all floats. As integers, the buffers only move.
        codes = self.get_buffer(f"{self._weight_names[0]}_codes")
        self._float_dtype = fn(codes.new_empty(0, dtype=self._float_dtype)).dtype
        dtypes = {name: buffer.dtype for name, buffer in self.named_buffers(recurse=False)}
        for name, dtype in dtypes.items():
            setattr(self, name, self.get_buffer(name).view(_INTEGERS_BY_SIZE[dtype.itemsize]))
        try:
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            for name, dtype in dtypes.items():
                setattr(self, name, self.get_buffer(name).view(dtype))

    def _misfit(self, name: str, saved: Tensor) -> str | None:
        """Why `saved` cannot stand for that buffer, apart from its shape, which torch checks."""
        if saved.dtype != (dtype := self.get_buffer(name).dtype):
            return f"must be {dtype}, but is {saved.dtype}"
        if name.endswith("_size") and not saved.is_meta:
            size = torch.tensor(getattr(self, "_".join(name.split("_")[-2:]))).tolist()
            return None if saved.tolist() == size else f"must be {size}, but is {saved.tolist()}"
        return None

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        own: dict[str, Tensor] = {}
        super()._save_to_state_dict(own, "", keep_vars)
        destination.update({prefix + _key(name): tensor for name, tensor in own.items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        *_, missing, _, errors = rest
        # `state_dict` is torch's own copy. `save_pretrained` gives the codes one more size of 1.
        for name in self._weight_names:
            if (codes := state_dict.pop(prefix + name, None)) is not None:
                longer = codes.dim() > self.get_buffer(f"{name}_codes").dim()
                state_dict[f"{prefix}{name}_codes"] = codes.squeeze(-1) if longer else codes
        # Loading would otherwise cast a float checkpoint's weights, without their scales.
        misfits = [
            f"{prefix}{_key(name)} of {type(self).__name__} {why}"
            for name in self._buffers
            if prefix + name in state_dict
            and (why := self._misfit(name, state_dict[prefix + name]))
        ]
        if misfits:
            errors.extend(misfits)
            errors.append(
                "Convert the model as it was when saved: the same format, group_size and filter."
            )
            return
        super()._load_from_state_dict(state_dict, prefix, *rest)
        for name in self._weight_names:
            if (key := f"{prefix}{name}_codes") in missing:
                missing[missing.index(key)] = prefix + name


def _key(name: str) -> str:
    return name.removesuffix("_codes")
