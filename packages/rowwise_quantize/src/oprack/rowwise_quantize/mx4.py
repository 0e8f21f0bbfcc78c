"""MX4: groups of 4-bit floats that share a power of two."""

from torch import Tensor
from torch.nn import functional

from ._options import FLOATS, Options
from ._runtime import fake, ops
from ._shapes import dequantized_like, quantized_like
from .enums import RoundingMode, SparseType


def _check(tensor: Tensor, group_size: int, ebits: int, mbits: int, options: Options) -> None:
    if (ebits, mbits) != (2, 1):
        options.refuse(f"ebits={ebits} with mbits={mbits}", "2 and 1")
    if group_size <= 0 or group_size % 2:
        options.invalid(f"group_size must be positive and even, but is {group_size}")
    if tensor.dim() == 0:
        options.invalid("tensor must have a dimension, but is a scalar")


def fp32_to_mx4(
    tensor: Tensor,
    group_size: int = 32,
    ebits: int = 2,
    mbits: int = 1,
    rounding_mode: RoundingMode | int | None = RoundingMode.even,
    stochastic_casting: bool = False,
    use_triton: bool = True,
) -> Tensor:
    """Turn each group along the last dimension into `group_size / 2` bytes and an exponent byte.

    That dimension is padded with zeros to whole groups. The input is fp32, fp16 or bf16.

    Args:
        rounding_mode: how the exponent is taken from the group's largest magnitude.
        ebits, mbits, stochastic_casting: must keep their defaults.
        use_triton: is ignored.
    """
    options = Options(fp32_to_mx4)
    _check(tensor, group_size, ebits, mbits, options)
    mode = RoundingMode.even if rounding_mode is None else rounding_mode
    if stochastic_casting or mode == RoundingMode.stochastic:
        options.refuse("stochastic rounding")
    if padding := -tensor.shape[-1] % group_size:
        tensor = functional.pad(tensor, (0, padding))
    groups = tensor.unflatten(-1, (tensor.shape[-1] // group_size, group_size))
    return ops._quantize_mx4.default(groups, int(mode)).flatten(-2)


def mx4_to_float(
    tensor: Tensor,
    group_size: int = 32,
    use_triton: bool = True,
    ebits: int = 2,
    mbits: int = 1,
    output_dtype: SparseType | None = None,
) -> Tensor:
    """The inverse of `fp32_to_mx4`, in FP32, FP16 or BF16. It keeps the padding."""
    options = Options(mx4_to_float)
    _check(tensor, group_size, ebits, mbits, options)
    dtype = options.choose("output_dtype", output_dtype or SparseType.FP32, SparseType, FLOATS)
    size = group_size // 2 + 1
    if tensor.shape[-1] % size:
        options.invalid(f"a group has {size} bytes, but tensor has shape {list(tensor.shape)}")
    groups = tensor.unflatten(-1, (tensor.shape[-1] // size, size))
    return ops._dequantize_mx4.default(groups, dtype.as_int()).flatten(-2)


def mx4_to_fp32(
    tensor: Tensor, group_size: int = 32, use_triton: bool = True, ebits: int = 2, mbits: int = 1
) -> Tensor:
    """`mx4_to_float` in fp32."""
    return mx4_to_float(tensor, group_size, use_triton, ebits, mbits)


fake("_quantize_mx4")(lambda input, _: quantized_like(input, 4, 1))
fake("_dequantize_mx4")(lambda input, output_dtype: dequantized_like(input, 4, 1, output_dtype))
