"""Drop-ins for `nn.Linear` with frozen FP8 or INT4 weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from ._lazy_weight import LazyWeight
from ._offloading import let_hook_find_codes
from ._runtime import call, ops, refuse_forward_mode
from ._runtime.torch_internals import any_autocast, in_forward_mode
from .int4 import dequantize_int4, int4_row_quantize_zp, pack_int4
from .quantize import quantize_fp8_per_row

_INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_FP8_PRODUCT, _INT4_PRODUCT = ops._fp8_linear.default, ops.bf16i4bf16_rowwise.default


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


class _FrozenLinear(nn.Linear):
    """Being an `nn.Linear` lets adapters such as LoRA find and wrap it.

    The buffer `weight_codes` is `weight` in a `state_dict`. The attribute `weight` is the float
    weight that the layer stands for, since that is what models which read it expect.
    """

    weight_codes: Tensor
    _float_dtype: torch.dtype
    _transposed: bool  # `weight` is [in_features, out_features], as in GPT-2's `Conv1D`.

    def _start_from(self, linear: nn.Linear) -> Tensor:
        """For the constructors: take over a new float layer, and return its weight."""
        vars(self).update(vars(linear))
        return linear.weight

    @classmethod
    def _adopt(cls, layer: Any, like: Tensor, transposed: bool, **buffers: Tensor) -> None:
        """Turn `layer`, whose float weight was `like`, into this class in place."""
        del layer._parameters["weight"]
        cls._take_over(layer)
        layer.out_features, layer.in_features = like.shape
        layer._float_dtype, layer._transposed = like.dtype, transposed
        for name, tensor in buffers.items():
            layer.register_buffer(name, tensor)

    @classmethod
    def _take_over(cls, layer: Any) -> None:
        old_forward = type(layer).forward
        if not isinstance(layer, cls):
            layer.__class__ = cls
        # accelerate's hooks keep the bound method that they wrap.
        for name, value in vars(layer).items():
            if getattr(value, "__func__", None) is old_forward:
                vars(layer)[name] = type(layer).forward.__get__(layer)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if torch.compiler.is_compiling():  # Which drops the work if only the dtype is used.
            return self._float_weight()
        shape = self.out_features, self.in_features
        device = self.weight_codes.device
        return LazyWeight(
            self._float_weight, shape[:: -1 if self._transposed else 1], self._float_dtype, device
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_hf_hook":
            let_hook_find_codes(value)
        super().__setattr__(name, value)

    def _float_weight(self) -> Tensor:
        weight = self.dequantized_weight(self._float_dtype)
        return weight.T.contiguous() if self._transposed else weight

    def _stored(self) -> tuple[Any, ...]:
        raise NotImplementedError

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
        dtype = self.get_buffer(name).dtype
        return None if saved.dtype == dtype else f"must be {dtype}, but is {saved.dtype}"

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
                "_transposed": False,
            }
        super().__setstate__(state)  # type: ignore[no-untyped-call]


def _key(name: str) -> str:
    return name.removesuffix("_codes")


class Fp8Linear(_FrozenLinear):
    """`nn.Linear` with an e4m3 weight and a scale for each output. Inputs get one for each row.

    The product is rounded to bf16, and returned in the dtype of the input, or that of autocast.
    The input and the bias get gradients.
    """

    weight_scale: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._quantize(
            self, self._start_from(nn.Linear(in_features, out_features, bias, device, dtype))
        )

    @classmethod
    def _quantize(cls, layer: Any, weight: Tensor, transposed: bool = False) -> None:
        codes, scale = quantize_fp8_per_row(weight.detach())
        cls._adopt(layer, weight, transposed, weight_codes=codes, weight_scale=scale.unsqueeze(1))

    def _stored(self) -> tuple[Any, ...]:
        buffers = self._buffers
        return buffers["weight_codes"], buffers["weight_scale"]

    def _multiply(self, x: Tensor, bias: Tensor | None, *stored: Tensor) -> Tensor:
        return call(_FP8_PRODUCT, x, *stored, bias)

    def _dequantize(self, dtype: torch.dtype, *stored: Tensor) -> Tensor:
        weight, scale = stored
        return weight.to(dtype).mul_(scale)


class Int4Linear(_FrozenLinear):
    """`nn.Linear` with an INT4 weight, and a bf16 scale and zero for each `group_size` inputs.

    Inputs and the product are rounded to bf16; the rest is as for `Fp8Linear`. The last group may
    be partial. A GPU is fast with a `group_size` that is a power of two from 32 on.
    """

    weight_scale: Tensor
    weight_zero: Tensor
    group_size: int

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        group_size: int = 128,
    ) -> None:
        weight = self._start_from(nn.Linear(in_features, out_features, bias, device, dtype))
        self._quantize(self, weight, group_size)

    @classmethod
    def _quantize(
        cls, layer: Any, weight: Tensor, group_size: int, transposed: bool = False
    ) -> None:
        q, scale, zero = int4_row_quantize_zp(weight, group_size, partial_group=True)
        layer.group_size = group_size
        cls._adopt(
            layer,
            weight,
            transposed,
            weight_codes=pack_int4(q),
            weight_scale=scale.bfloat16(),
            weight_zero=zero.bfloat16(),
            weight_group_size=q.new_full((), group_size, dtype=torch.int32),
        )

    def _stored(self) -> tuple[Any, ...]:
        buffers = self._buffers
        return buffers["weight_codes"], buffers["weight_scale"], buffers["weight_zero"]

    def _multiply(self, x: Tensor, bias: Tensor | None, *stored: Tensor) -> Tensor:
        *leading, width = x.shape
        if width != self.in_features:  # One more or less could fit the packed weight.
            raise ValueError(f"the input has {width} features, not {self.in_features}")
        out = call(_INT4_PRODUCT, x, *stored, bias, self.group_size)
        return out if len(leading) == 1 else out.view(*leading, self.out_features)

    def _dequantize(self, dtype: torch.dtype, *stored: Tensor) -> Tensor:
        weight, scale, zero = stored
        return dequantize_int4(weight, scale, zero, self.in_features, self.group_size, dtype)

    def _misfit(self, name: str, saved: Tensor) -> str | None:
        if name == "weight_group_size" and not saved.is_meta and (saved != self.group_size).any():
            return f"must be {self.group_size}, but is {saved.tolist()}"
        return super()._misfit(name, saved)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, group_size={self.group_size}"
