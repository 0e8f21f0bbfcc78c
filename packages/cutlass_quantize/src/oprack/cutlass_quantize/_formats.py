"""The formats of a layer's weight: how each is made, multiplied and turned back into floats."""

from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from ._chunks import row_chunks
from ._dequantize import dequantize_blocks
from ._frozen import _FrozenLinear
from ._int4_ranges import fit_int4
from ._runtime import call, ops
from .int4 import dequantize_int4
from .quantize import quantize_fp8_block, quantize_fp8_per_row

Format = Literal["fp8", "block_fp8", "int8", "int4"]
FORMATS = get_args(Format)
BLOCK_SIZE = 128, 128
_FP8, _BLOCK_FP8 = ops._fp8_linear.default, ops._block_fp8_linear.default
_INT8, _INT4 = ops._int8_linear.default, ops._int4_linear.default


class Weights(NamedTuple):
    """A quantized weight. `buffers` and `settings` become the layer's, under their names."""

    format: str
    shape: tuple[int, int]  # Outputs and inputs.
    buffers: dict[str, Tensor]
    settings: dict[str, Any]


def _check(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None) -> Tensor:
    """Without a `dtype`, any float will do."""
    if tensor.shape != shape or not (
        tensor.dtype == dtype if dtype else tensor.is_floating_point()
    ):
        raise ValueError(
            f"{name} must be {dtype or 'floats'} of shape {list(shape)}, but is {tensor.dtype} of "
            f"shape {list(tensor.shape)}"
        )
    return tensor.detach().contiguous()


def _shape_of(codes: Tensor) -> tuple[int, int]:
    if codes.dim() != 2:
        raise ValueError(f"codes must have two dimensions, but has shape {list(codes.shape)}")
    return codes.shape[0], codes.shape[1]


def row_weights(format: str, codes: Tensor, scale: Tensor) -> Weights:
    shape, dtype = _shape_of(codes), torch.int8 if format == "int8" else torch.float8_e4m3fn
    column = scale.reshape(-1, 1)
    if scale.numel() == 1:
        column = column.expand(shape[0], 1)
    buffers = {
        "weight_codes": _check("codes", codes, shape, dtype),
        "weight_scale": _check("scale", column, (shape[0], 1), None).float(),
    }
    return Weights(format, shape, buffers, {})


def block_weights(codes: Tensor, scale: Tensor, block_size: tuple[int, int]) -> Weights:
    if len(block_size) != 2 or min(block_size) < 1:
        raise ValueError(f"block_size must be two positive numbers, but is {block_size}")
    shape = _shape_of(codes)
    blocks = tuple(-(-size // block) for size, block in zip(shape, block_size, strict=True))
    buffers = {
        "weight_codes": _check("codes", codes, shape, torch.float8_e4m3fn),
        "weight_scale": _check("scale", scale, blocks, None).float(),
        "weight_block_size": codes.new_tensor(block_size, dtype=torch.int32),
    }
    return Weights("block_fp8", shape, buffers, {"block_size": tuple(block_size)})


def int4_weights(
    codes: Tensor, scale: Tensor, zero: Tensor, inputs: int, group_size: int, order: Tensor | None
) -> Weights:
    if group_size < 1:
        raise ValueError(f"group_size must be positive, but is {group_size}")
    outputs = _shape_of(codes)[0]
    groups = -(-inputs // group_size), outputs
    buffers = {
        "weight_codes": _check("codes", codes, (outputs, -(-inputs // 2)), torch.int8),
        "weight_scale": _check("scale", scale, groups, None).bfloat16(),
        "weight_zero": _check("zero", zero, groups, None).bfloat16(),
        "weight_group_size": codes.new_full((), group_size, dtype=torch.int32),
    }
    if order is not None:
        every_input = torch.arange(inputs, device=order.device)
        if not order.is_meta and order.sort().values.tolist() != every_input.tolist():
            raise ValueError(f"order must name each of the {inputs} inputs once")
        buffers["weight_order"] = order.int().contiguous()
    return Weights("int4", (outputs, inputs), buffers, {"group_size": group_size})


def quantized(weight: Tensor, format: str, group_size: int) -> Weights:
    """`weight` is [outputs, inputs]."""
    weight = weight.detach()
    if format == "fp8":
        return row_weights(format, *quantize_fp8_per_row(weight))
    if format == "block_fp8":
        return block_weights(*quantize_fp8_block(weight, *BLOCK_SIZE), BLOCK_SIZE)
    if format == "int4":
        return int4_weights(*fit_int4(weight, group_size), weight.shape[1], group_size, None)
    codes = weight.new_empty(weight.shape, dtype=torch.int8)
    scale = weight.new_ones(len(weight), 1, dtype=torch.float32)
    # Each layer leaves holes of its temporaries' size in glibc's heap, so those are kept small.
    for rows in row_chunks(weight, cpu_values=2**15):
        amax = weight[rows].abs().amax(1, keepdim=True).float().clamp(min=1e-30)
        scale[rows] = amax / amax.new_full((), 127)  # By a number, a GPU would differ from the CPU.
        codes[rows] = (weight[rows] / scale[rows]).round_().nan_to_num_(0)
    return row_weights(format, codes, scale)


class _Fp8Rows(_FrozenLinear):
    format = "fp8"

    def _multiply(self, x: Tensor, bias: Tensor | None, *stored: Tensor) -> Tensor:
        return call(_FP8, x, *stored, bias)

    def _dequantize(self, dtype: torch.dtype, *stored: Tensor) -> Tensor:
        codes, scale = stored
        return codes.to(dtype).mul_(scale)


class _Int8Rows(_Fp8Rows):
    format = "int8"

    def _multiply(self, x: Tensor, bias: Tensor | None, *stored: Tensor) -> Tensor:
        return call(_INT8, x, *stored, bias)


class _Fp8Blocks(_FrozenLinear):
    format = "block_fp8"
    block_size: tuple[int, int]

    def _multiply(self, x: Tensor, bias: Tensor | None, *stored: Tensor) -> Tensor:
        return call(_BLOCK_FP8, x, *stored, bias, *self.block_size)

    def _dequantize(self, dtype: torch.dtype, *stored: Tensor) -> Tensor:
        codes, scale = stored
        down, along = self.block_size
        by_row = scale[torch.arange(codes.shape[0], device=scale.device) // down]
        return dequantize_blocks(codes, by_row, along, dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if prefix + "weight_scale_inv" in state_dict:  # As `save_pretrained` names it.
            scale = state_dict[prefix + "weight_scale"] = state_dict.pop(
                prefix + "weight_scale_inv"
            )
            size = scale.new_tensor(self.block_size, dtype=torch.int32)
            state_dict[prefix + "weight_block_size"] = size
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, block_size={self.block_size}"


class _Int4Groups(_FrozenLinear):
    format = "int4"
    weight_zero: Tensor
    group_size: int

    def _stored(self) -> tuple[Any, ...]:
        buffers = self._buffers
        stored = buffers["weight_codes"], buffers["weight_scale"], buffers["weight_zero"]
        return (*stored, buffers["weight_order"]) if "weight_order" in buffers else stored

    def _multiply(self, x: Tensor, bias: Tensor | None, *stored: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features:  # One more or less could fit the packed weight.
            raise ValueError(f"the input has {x.shape[-1]} features, not {self.in_features}")
        return call(_INT4, x, *stored[:3], bias, self.group_size, *stored[3:])

    def _dequantize(self, dtype: torch.dtype, *stored: Tensor) -> Tensor:
        codes, scale, zero, *order = stored
        weight = dequantize_int4(codes, scale, zero, self.in_features, self.group_size, dtype)
        return weight.index_select(1, order[0].argsort()) if order else weight

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """The order belongs to the codes, so it comes and goes with them."""
        if prefix + "weight_order" in state_dict:
            order = torch.arange(self.in_features, device=self.weight_codes.device).int()
            self._buffers.setdefault("weight_order", order)
        elif prefix + "weight_group_size" in state_dict:
            self._buffers.pop("weight_order", None)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, group_size={self.group_size}"
