"""The ops that programs traced on FBGEMM hold. New code uses the module, which needs only one."""

from typing import Any

from torch import Tensor

from ._runtime import call, fake, no_gradient, ops
from .enums import PoolingMode, SparseType


def bounds_check_indices(
    rows_per_table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bounds_check_mode: int,
    warning: Tensor,
    weights: Tensor | None = None,
    B_offsets: Tensor | None = None,
    max_B: int = -1,
    b_t_map: Tensor | None = None,
    info_B_num_bits: int = -1,
    info_B_mask: int = -1,
    bounds_check_version: int = 1,
    prefetch_pipeline: bool = False,
) -> None:
    """Replace each id that its feature's table lacks by a negative one, which reads as zeros.

    Bad ids and offsets are raised, or counted in `warning`, as the mode asks. The offsets stay as
    they are, since the lookup clamps them. `B_offsets` must be None, and the other options are
    ignored.
    """
    op = ops.bounds_check_indices.default
    op(rows_per_table, indices, offsets, bounds_check_mode, warning, weights, B_offsets)


def pruned_array_lookup(
    indices: Tensor, offsets: Tensor, index_remappings: Tensor, index_remappings_offsets: Tensor
) -> Tensor:
    """Map each id through its feature's part of `index_remappings`, or to -1 if that lacks it.

    A feature with an empty part keeps its ids.
    """
    op = ops.pruned_array_lookup.default
    return op(indices, offsets, index_remappings, index_remappings_offsets)


def int_nbit_split_embedding_codegen_lookup_function(
    dev_weights: Tensor,
    uvm_weights: Tensor,
    weights_placements: Tensor,
    weights_offsets: Tensor,
    weights_tys: Tensor,
    D_offsets: Tensor,
    total_D: int,
    max_int2_D: int,
    max_int4_D: int,
    max_int8_D: int,
    max_float16_D: int,
    max_float32_D: int,
    indices: Tensor,
    offsets: Tensor,
    pooling_mode: int,
    indice_weights: Tensor | None,
    output_dtype: int = 1,
    lxu_cache_weights: Tensor | None = None,
    lxu_cache_locations: Tensor | None = None,
    row_alignment: int | None = None,
    max_float8_D: int | None = 0,
    fp8_exponent_bits: int | None = -1,
    fp8_exponent_bias: int | None = -1,
) -> Tensor:
    """The module's forward, on FBGEMM's tensors of each feature's place, type and columns.

    It is not told the tables' sizes, so it reports no id. One that is negative, or lies past its
    table's bytes, reads as zeros. The cache is ignored, and FP8 tables are refused.
    """
    tables = dev_weights, uvm_weights, weights_placements, weights_offsets, weights_tys, D_offsets
    widths = total_D, max_int2_D, max_int4_D, max_int8_D, max_float16_D, max_float32_D
    batch = indices, offsets, pooling_mode, indice_weights
    options = output_dtype, None, None, row_alignment, max_float8_D
    op = ops.int_nbit_split_embedding_codegen_lookup_function.default
    return call(op, *tables, *widths, *batch, *options)


def _output(*arguments: Any) -> Tensor:
    types, _, total_width = arguments[4:7]
    indices, offsets, pooling_mode = arguments[12:15]
    output_dtype = arguments[16] if len(arguments) > 16 else SparseType.FP16.as_int()
    pooled = ((offsets.shape[0] - 1) // types.numel(), total_width)
    unpooled = (indices.shape[0], total_width // types.numel())
    shape = unpooled if pooling_mode == PoolingMode.NONE else pooled
    return indices.new_empty(shape, dtype=SparseType.from_int(output_dtype).as_dtype())


fake("bounds_check_indices")(lambda *_: None)
fake("pruned_array_lookup")(lambda indices, *_: indices.new_empty(indices.shape))
fake("int_nbit_split_embedding_codegen_lookup_function")(_output)
no_gradient(
    "int_nbit_split_embedding_codegen_lookup_function",
    "quantized tables are for serving, so use torch.no_grad()",
)
