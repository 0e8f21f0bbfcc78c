"""Drop-ins for `nn.Linear` with frozen FP8, INT8 or INT4 weights."""

import importlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from ._buffers import change_class
from ._formats import (
    BLOCK_SIZE,
    Weights,
    _Fp8Blocks,
    _Fp8Rows,
    _Int4Groups,
    _Int8Rows,
    block_weights,
    int4_weights,
    quantized,
    row_weights,
)
from ._selection import is_conv1d


def freeze(layer: Any, weights: Weights, dtype: torch.dtype) -> None:
    """Turn a float layer, whose weight had that dtype, into one with these weights, in place."""
    classes = (
        importlib.import_module("._conv1d", __package__).CLASSES if is_conv1d(layer) else _CLASSES
    )
    layer._parameters.pop("weight", None)
    if not isinstance(layer, classes[weights.format]):
        change_class(layer, classes[weights.format])
    layer.out_features, layer.in_features = weights.shape
    vars(layer).update(weights.settings, _float_dtype=dtype)
    for name, tensor in weights.buffers.items():
        layer.register_buffer(name, tensor)


def _start(layer: Any, linear: nn.Linear, group_size: int = 0) -> None:
    """For the constructors: take over a new float layer."""
    vars(layer).update(vars(linear))
    freeze(layer, quantized(linear.weight, layer.format, group_size), linear.weight.dtype)


def _built(cls: Any, weights: Weights, bias: Tensor | None) -> Any:
    outputs = weights.shape[0]
    if bias is not None and (bias.shape != (outputs,) or not bias.is_floating_point()):
        raise ValueError(f"bias must be {outputs} floats, but is {bias.dtype} {list(bias.shape)}")
    layer = cls.__new__(cls)
    nn.Module.__init__(layer)
    layer.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach()))
    freeze(layer, weights, torch.bfloat16 if bias is None else bias.dtype)
    return layer


class _EightBitLinear(nn.Linear):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        _start(self, nn.Linear(in_features, out_features, bias, device, dtype))


class Fp8Linear(_Fp8Rows, _EightBitLinear):  # type: ignore[override]
    """`nn.Linear` with an e4m3 weight and a scale for each output. Inputs get one for each row.

    The product is rounded to bf16, and returned in the dtype of the input, or that of autocast.
    The input and the bias get gradients.
    """

    @classmethod
    def from_codes(cls, codes: Tensor, scale: Tensor, bias: Tensor | None = None) -> "Fp8Linear":
        """For the weight `codes * scale`: e4m3 [N, K], and a float for each row or one for all."""
        return _built(cls, row_weights("fp8", codes, scale), bias)


class Int8Linear(_Int8Rows, _EightBitLinear):  # type: ignore[override]
    """As `Fp8Linear`, but the weight and the inputs are INT8, with `scale = amax / 127`."""

    @classmethod
    def from_codes(cls, codes: Tensor, scale: Tensor, bias: Tensor | None = None) -> "Int8Linear":
        """For the weight `codes * scale`: int8 [N, K], and a float for each row or one for all."""
        return _built(cls, row_weights("int8", codes, scale), bias)


class BlockFp8Linear(_Fp8Blocks, _EightBitLinear):  # type: ignore[override]
    """As `Fp8Linear`, with a scale for each block of 128 by 128 weights, and each 128 inputs.

    The last blocks may be partial.
    """

    @classmethod
    def from_codes(
        cls,
        codes: Tensor,
        scale: Tensor,
        bias: Tensor | None = None,
        block_size: tuple[int, int] = BLOCK_SIZE,
    ) -> "BlockFp8Linear":
        """For e4m3 `codes` [N, K], which are multiplied by the `scale` of their block."""
        return _built(cls, block_weights(codes, scale, block_size), bias)


class Int4Linear(_Int4Groups, nn.Linear):  # type: ignore[override]
    """`nn.Linear` with an INT4 weight, and a bf16 scale and zero for each `group_size` inputs.

    Inputs and the product are rounded to bf16; the rest is as for `Fp8Linear`. The last group may
    be partial. A GPU is fast with a `group_size` that is a power of two from 32 on.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        group_size: int = 128,
    ) -> None:
        _start(self, nn.Linear(in_features, out_features, bias, device, dtype), group_size)

    @classmethod
    def from_codes(
        cls,
        codes: Tensor,
        scale: Tensor,
        zero: Tensor,
        bias: Tensor | None = None,
        group_size: int = 128,
        in_features: int | None = None,
        order: Tensor | None = None,
    ) -> "Int4Linear":
        """For the weight `q * scale + zero`.

        Args:
            codes: `q`, as `pack_int4` gives it.
            scale, zero: [groups, N] floats, which are rounded to bf16.
            in_features: needed if it is odd.
            order: the input that each column of `q` takes, if groups are not adjacent inputs.
        """
        inputs = 2 * codes.shape[-1] if in_features is None else in_features
        return _built(cls, int4_weights(codes, scale, zero, inputs, group_size, order), bias)


_CLASSES = {cls.format: cls for cls in (Fp8Linear, BlockFp8Linear, Int8Linear, Int4Linear)}
