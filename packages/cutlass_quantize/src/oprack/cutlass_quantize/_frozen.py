"""What all linear layers with frozen, quantized weights share."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ._buffers import _Frozen
from ._lazy_weight import LazyWeight
from ._runtime import refuse_forward_mode
from ._runtime.torch_internals import in_forward_mode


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


class _FrozenLinear(_Frozen):
    """Each concrete class is also an `nn.Linear` or a `Conv1D`, so that adapters find and wrap it.

    The attribute `weight` is the float weight that the layer stands for, since that is what models
    which read it expect.
    """

    in_features: int
    out_features: int
    bias: Any
    weight_codes: Tensor
    weight_scale: Tensor
    _weight_names = ("weight",)
    _transposed = False  # `weight` is [in_features, out_features], as in GPT-2's `Conv1D`.

    @property
    def weight(self) -> Tensor:
        if torch.compiler.is_compiling():  # Which drops the work if only the dtype is used.
            return self._float_weight()
        shape = (self.out_features, self.in_features)[:: -1 if self._transposed else 1]
        like = torch.empty(shape, dtype=self._float_dtype, device="meta")
        return LazyWeight(self, like, self.weight_codes.device)

    def _float_weight(self) -> Tensor:
        weight = self.dequantized_weight(self._float_dtype)
        return weight.T.contiguous() if self._transposed else weight

    def _float_form(self) -> tuple[type[nn.Module], dict[str, Tensor]]:
        cls: Any = nn.Linear
        if self._transposed:
            cls = importlib.import_module("transformers.pytorch_utils").Conv1D
        return cls, {"weight": self._float_weight()}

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
        return self._as_float_output(out, input)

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
