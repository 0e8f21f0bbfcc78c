"""What all layers with frozen, quantized weights share."""

import importlib
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ._lazy_weight import LazyWeight
from ._offloading import is_offloaded, let_hook_find_codes
from ._runtime import refuse_forward_mode
from ._runtime.torch_internals import any_autocast, in_forward_mode

_INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def change_class(layer: Any, cls: type[nn.Module]) -> None:
    old_forward, layer.__class__ = type(layer).forward, cls
    # accelerate's hooks keep the bound method that they wrap.
    for name, value in vars(layer).items():
        if getattr(value, "__func__", None) is old_forward:
            vars(layer)[name] = cls.forward.__get__(layer)


class _Product(torch.autograd.Function):
    """The gradient is that of a float layer with the dequantized weight."""

    @staticmethod
    def forward(
        ctx: Any, layer: "_FrozenLinear", x: Tensor, bias: Tensor | None, *stored: Tensor
    ) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(*stored)
        return layer._multiply(x, bias, *stored)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, of_x, of_bias, *of_stored = ctx.needs_input_grad
        return (
            None,
            grad @ ctx.layer._dequantize(grad.dtype, *ctx.saved_tensors) if of_x else None,
            grad.sum(0, dtype=torch.float32) if of_bias else None,
            *[None] * len(of_stored),
        )


_product: Callable[..., Tensor] = _Product.apply


class _FrozenLinear(nn.Module):
    """Each concrete class is also an `nn.Linear` or a `Conv1D`, so that adapters find and wrap it.

    The buffer `weight_codes` is `weight` in a `state_dict`. The attribute `weight` is the float
    weight that the layer stands for, since that is what models which read it expect.
    """

    format: ClassVar[str]
    in_features: int
    out_features: int
    bias: Any
    weight_codes: Tensor
    weight_scale: Tensor
    _float_dtype: torch.dtype
    _transposed = False  # `weight` is [in_features, out_features], as in GPT-2's `Conv1D`.

    @property
    def weight(self) -> Tensor:
        if torch.compiler.is_compiling():  # Which drops the work if only the dtype is used.
            return self._float_weight()
        shape = (self.out_features, self.in_features)[:: -1 if self._transposed else 1]
        like = torch.empty(shape, dtype=self._float_dtype, device="meta")
        return LazyWeight(self, like, self.weight_codes.device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_hf_hook":
            let_hook_find_codes(value)
        super().__setattr__(name, value)

    def _float_weight(self) -> Tensor:
        weight = self.dequantized_weight(self._float_dtype)
        return weight.T.contiguous() if self._transposed else weight

    def _thaw(self, trains: bool = False, dtype: torch.dtype | None = None) -> None:
        """Become the float layer that this one stands for."""
        if is_offloaded(self):
            raise RuntimeError(
                "a quantized layer that accelerate offloads cannot become a float layer; load the "
                "model without offloading, or leave the layer out with quantize_model's `filter`"
            )
        self._float_dtype = dtype or self._float_dtype
        with torch.inference_mode(False):
            weight = nn.Parameter(self._float_weight(), trains)
        cls: Any = nn.Linear
        if self._transposed:
            cls = importlib.import_module("transformers.pytorch_utils").Conv1D
        for name in [name for name in self._buffers if name.startswith("weight_")]:
            del self._buffers[name]
        change_class(self, cls)
        self._parameters = {"weight": weight, **self._parameters}

    def _stored(self) -> tuple[Any, ...]:
        buffers = self._buffers
        return buffers["weight_codes"], buffers["weight_scale"]

    def _multiply(self, x: Tensor, bias: Tensor | None, *stored: Tensor) -> Tensor:
        raise NotImplementedError

    def _dequantize(self, dtype: torch.dtype, *stored: Tensor) -> Tensor:
        raise NotImplementedError

    def dequantized_weight(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the [out_features, in_features] weight that the layer stands for."""
        return self._dequantize(dtype, *self._stored())

    def forward(self, input: Tensor) -> Tensor:
        # A decoded token is bound by the host, and `getattr` on a module is slow.
        bias = self._parameters["bias"] if "bias" in self._parameters else self.bias  # noqa: SIM401
        if in_forward_mode():
            refuse_forward_mode(type(self).__name__, input, bias)
        if torch.is_grad_enabled() and (
            input.requires_grad or (bias is not None and bias.requires_grad)
        ):
            leading = input.shape[:-1]
            x = input.flatten(0, -2) if leading else input.unsqueeze(0)
            out = _product(self, x, bias, *self._stored()).view(*leading, self.out_features)
        else:
            out = self._multiply(input, bias, *self._stored())
        dtype = input.dtype
        if any_autocast() and not input.is_meta and torch.is_autocast_enabled(input.device.type):
            dtype = torch.get_autocast_dtype(input.device.type)
        return out if dtype == torch.bfloat16 else out.to(dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # `model.half()` and the like convert all floats. As integers, the buffers only move.
        self._float_dtype = fn(self.weight_codes.new_empty(0, dtype=self._float_dtype)).dtype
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
            size = torch.tensor(getattr(self, name.removeprefix("weight_"))).tolist()
            return None if saved.tolist() == size else f"must be {size}, but is {saved.tolist()}"
        return None

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        own: dict[str, Tensor] = {}
        super()._save_to_state_dict(own, "", keep_vars)
        destination.update({prefix + _key(name): tensor for name, tensor in own.items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        *_, missing, _, errors = rest
        # `state_dict` is torch's own copy. `save_pretrained` gives the codes a third size of 1.
        if (codes := state_dict.pop(prefix + "weight", None)) is not None:
            state_dict[prefix + "weight_codes"] = codes.squeeze(2) if codes.dim() == 3 else codes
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
        if prefix + "weight_codes" in missing:
            missing[missing.index(prefix + "weight_codes")] = prefix + "weight"

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "weight" in state["_buffers"]:  # Pickled by 0.2.0.
            buffers, bias = state["_buffers"], state["_parameters"]["bias"]
            state = state | {
                "_buffers": {
                    "weight_codes" if name == "weight" else name: buffer
                    for name, buffer in buffers.items()
                },
                "_float_dtype": torch.float32 if bias is None else bias.dtype,
            }
        super().__setstate__(state)  # type: ignore[no-untyped-call]


def _key(name: str) -> str:
    return name.removesuffix("_codes")
