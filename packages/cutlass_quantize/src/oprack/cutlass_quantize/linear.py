"""Drop-ins for `nn.Linear` with frozen FP8 or INT4 weights, and converting a model to them."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.types import Device

from .gemm import f8f8bf16_rowwise
from .int4 import bf16i4bf16_rowwise, dequantize_int4, int4_row_quantize_zp, pack_int4
from .quantize import quantize_fp8_per_row

Model = TypeVar("Model", bound=nn.Module)
_INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32}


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
    """Being an `nn.Linear` lets adapters such as LoRA find and wrap it."""

    def _freeze(self, **buffers: Tensor) -> None:
        del self.weight
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def _stored(self) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def _multiply(self, x: Tensor, bias: Tensor | None, *stored: Tensor) -> Tensor:
        raise NotImplementedError

    def _dequantize(self, dtype: torch.dtype, *stored: Tensor) -> Tensor:
        raise NotImplementedError

    def dequantized_weight(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the [out_features, in_features] weight that the layer stands for."""
        return self._dequantize(dtype, *self._stored())

    def forward(self, input: Tensor) -> Tensor:
        leading, bias = input.shape[:-1], self.bias
        x = input.flatten(0, -2) if leading else input.unsqueeze(0)
        if torch.is_grad_enabled() and (
            x.requires_grad or (bias is not None and bias.requires_grad)
        ):
            out = _product(self, x, bias, *self._stored())
        else:
            out = self._multiply(x, bias, *self._stored())
        device = input.device.type
        autocast = device != "meta" and torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if autocast else input.dtype
        return out.view(*leading, self.out_features).to(dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # `model.half()` and the like convert all floats. As integers, the buffers only move.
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

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Loading would otherwise cast a float checkpoint's weights, without their scales.
        misfits = [
            f"{prefix}{name} of {type(self).__name__} {why}"
            for name in self._buffers
            if prefix + name in state_dict
            and (why := self._misfit(name, state_dict[prefix + name]))
        ]
        if misfits:
            *_, errors = rest
            errors.extend(misfits)
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)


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
        super().__init__(in_features, out_features, bias, device, dtype)
        self._quantize(self)

    @classmethod
    def _quantize(cls, linear: Any) -> None:
        weight, scale = quantize_fp8_per_row(linear.weight.detach())
        linear.__class__ = cls
        linear._freeze(weight=weight, weight_scale=scale.unsqueeze(1))

    def _stored(self) -> tuple[Tensor, ...]:
        return self.weight, self.weight_scale

    def _multiply(self, x: Tensor, bias: Tensor | None, *stored: Tensor) -> Tensor:
        (weight, w_scale), (xq, x_scale) = stored, quantize_fp8_per_row(x)
        return f8f8bf16_rowwise(xq, weight, x_scale, w_scale, bias)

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
        super().__init__(in_features, out_features, bias, device, dtype)
        self._quantize(self, group_size)

    @classmethod
    def _quantize(cls, linear: Any, group_size: int) -> None:
        q, scale, zero = int4_row_quantize_zp(linear.weight, group_size, partial_group=True)
        linear.__class__, linear.group_size = cls, group_size
        linear._freeze(
            weight=pack_int4(q),
            weight_scale=scale.bfloat16(),
            weight_zero=zero.bfloat16(),
            weight_group_size=q.new_full((), group_size, dtype=torch.int32),
        )

    def _stored(self) -> tuple[Tensor, ...]:
        return self.weight, self.weight_scale, self.weight_zero

    def _multiply(self, x: Tensor, bias: Tensor | None, *stored: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features:  # One more or less could fit the packed weight.
            raise ValueError(f"the input has {x.shape[-1]} features, not {self.in_features}")
        weight, scale, zero = stored
        return bf16i4bf16_rowwise(x, weight, scale, zero, bias, self.group_size)

    def _dequantize(self, dtype: torch.dtype, *stored: Tensor) -> Tensor:
        weight, scale, zero = stored
        return dequantize_int4(weight, scale, zero, self.in_features, self.group_size, dtype)

    def _misfit(self, name: str, saved: Tensor) -> str | None:
        if name == "weight_group_size" and not saved.is_meta and (saved != self.group_size).any():
            return f"must be {self.group_size}, but is {saved.tolist()}"
        return super()._misfit(name, saved)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, group_size={self.group_size}"


def quantize_model(
    model: Model,
    format: Literal["fp8", "int4"] = "fp8",
    filter: Callable[[str, nn.Linear], bool] | None = None,
    group_size: int = 128,
) -> Model:
    """Turn the `nn.Linear` layers of `model` into `Fp8Linear` or `Int4Linear`, and return it.

    Each layer stays the same object, with its bias and hooks. Subclasses of `nn.Linear` are left
    alone, since they or their owners may read the weight as floats.

    Args:
        model: on any device, meta included.
        format: "fp8" or "int4".
        filter: takes a layer's name and the layer, and says whether to convert it.
        group_size: for "int4".
    """
    if format not in ("fp8", "int4"):
        raise ValueError(f"quantize_model: format must be 'fp8' or 'int4', but is {format!r}")
    chosen = [
        layer
        for name, layer in model.named_modules()
        if type(layer) is nn.Linear and (filter is None or filter(name, layer))
    ]
    for layer in chosen:
        if format == "fp8":
            Fp8Linear._quantize(layer)
        else:
            Int4Linear._quantize(layer, group_size)
    _leave_fused_paths(model)
    return model


def _leave_fused_paths(model: nn.Module) -> None:
    """In inference, torch's own encoders hand their layers' weights to one fused float op."""
    for owner in model.modules():
        if isinstance(owner, (nn.TransformerEncoder, nn.TransformerEncoderLayer)) and any(
            isinstance(layer, _FrozenLinear) for layer in owner.modules()
        ):
            if isinstance(owner, nn.TransformerEncoder):
                owner.use_nested_tensor = False
            else:
                owner.activation_relu_or_gelu = 0
