"""Random quantized tables, and their lookup in plain PyTorch."""

from typing import NamedTuple

import torch
from hypothesis import strategies as st

from oprack.bench import offsets_of
from oprack.tbe_inference import (
    EmbeddingLocation,
    IntNBitTableBatchedEmbeddingBagsCodegen,
    PoolingMode,
    SparseType,
)

FP32, FP16, INT8, INT4, INT2 = TYPES = list(SparseType)[:5]
MEAN, UNPOOLED = {"pooling_mode": PoolingMode.MEAN}, {"pooling_mode": PoolingMode.NONE}
MIXED = [(9, 8, INT8), (20, 16, INT4), (7, 32, INT2), (5, 12, FP16), (11, 4, FP32)]


def random_weights(rows, width, kind):
    if kind.is_float():
        return torch.randn(rows, width).to(kind.as_dtype()).view(torch.uint8), None
    codes = torch.randint(256, (rows, width * kind.bit_rate() // 8), dtype=torch.uint8)
    header = torch.rand(rows, 2) * torch.tensor([4 / 2 ** kind.bit_rate(), -2])
    return codes, header.half().view(torch.uint8)


def decoded(values, header, kind):
    if kind.is_float():
        floats = values.flatten().clone().view(kind.as_dtype())
        return floats.view(len(values), values.shape[1] * 8 // kind.bit_rate()).double()
    bits = kind.bit_rate()
    codes = (values.long()[..., None] >> torch.arange(0, 8, bits)).flatten(1) % 2**bits
    pairs = header.flatten().clone().view(torch.float16).view(-1, 2).double()
    return codes * pairs[:, :1] + pairs[:, 1:]


def build(shapes, device="cpu", managed=(), **options):
    """`shapes` holds each table's rows, width and type."""
    near = EmbeddingLocation.HOST if device == "cpu" else EmbeddingLocation.DEVICE
    far = EmbeddingLocation.MANAGED if device == "cuda" else near
    specs = [(f"t{i}", *shape, far if i in managed else near) for i, shape in enumerate(shapes)]
    weights = [random_weights(*shape) for shape in shapes]
    options = {"output_dtype": FP32, "weight_lists": weights} | options
    return IntNBitTableBatchedEmbeddingBagsCodegen(specs, device=device, **options)


def batch_for(module, size, longest, dtype=torch.int32):
    """On the CPU. Some ids are padding."""
    limits = module._features[:, 2].tolist()
    lengths = torch.randint(longest + 1, (len(limits), size))
    counts = lengths.sum(1).tolist()
    ids = [torch.randint(-1, limit, (count,)) for limit, count in zip(limits, counts, strict=True)]
    return torch.cat(ids).to(dtype), offsets_of(lengths).to(dtype)


def float_tables(module):
    pairs = zip(module.split_embedding_weights(), module.embedding_specs, strict=True)
    return [
        decoded(values.cpu(), None if header is None else header.cpu(), spec[3])
        for (values, header), spec in pairs
    ]


def rows_of(table, ids):
    found = (ids >= 0) & (ids < len(table))
    return torch.cat([table, table.new_zeros(1, table.shape[1])])[ids.where(found, len(table))]


def look_up(tables, indices, offsets, factors, pooling_mode, output_dtype, rest_is_padding=None):
    """`tables` has one for each feature. Offsets are clamped, and a bad id reads zeros."""
    indices, count = indices.long(), len(indices)
    bounds = offsets.long().clamp(0, count).tolist()
    size = (len(bounds) - 1) // len(tables)
    if rest_is_padding is None:
        rest_is_padding = 0 <= offsets[-1] < count and indices[offsets[-1]] == -1
    if size and not rest_is_padding:
        bounds[-1] = count
    dtype = SparseType.from_int(output_dtype).as_dtype()
    if pooling_mode == PoolingMode.NONE:
        result = torch.zeros(count, tables[0].shape[1], dtype=torch.float64)
        for feature, table in enumerate(tables):
            own = slice(bounds[feature * size], bounds[(feature + 1) * size])
            result[own] = rows_of(table, indices[own])
        return result.to(dtype)
    factors = torch.ones(count) if factors is None else factors.detach()
    columns = []
    for feature, table in enumerate(tables):
        columns.append(torch.zeros(size, table.shape[1], dtype=torch.float64))
        for sample in range(size):
            own = slice(*bounds[feature * size + sample :][:2])
            ids = indices[own]
            used = factors[own].double().where((ids >= 0) & (ids < len(table)), 0)
            divisor = max(len(ids), 1) if pooling_mode == PoolingMode.MEAN else 1
            columns[-1][sample] = used @ rows_of(table, ids) / divisor
    return torch.cat(columns, 1).to(dtype)


def expected_of(module, indices, offsets, factors=None, remappings=()):
    tables = float_tables(module)
    for number, rows in enumerate(remappings):
        if rows is not None:
            tables[number] = rows_of(tables[number], rows.long())
    per_feature = [tables[table] for table in module.feature_table_map]
    return look_up(per_feature, indices, offsets, factors, module.pooling_mode, module.output_dtype)


def assert_close(actual, expected):
    """Sums are in fp32, so their errors go with the largest of them."""
    largest = float(expected.abs().max()) if expected.numel() else 0
    rtol = torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=rtol, atol=1e-5 * max(largest, 1))


class Case(NamedTuple):
    shapes: list
    size: int
    longest: int
    options: dict
    weighted: bool = False


CASES = {
    "mixed": Case(MIXED, 6, 4, {"feature_table_map": [0, 1, 1, 2, 3, 4, 0]}, True),
    "unpooled": Case([(30, 16, kind) for kind in TYPES], 9, 5, UNPOOLED | {"output_dtype": FP16}),
    **{
        f"{kind}-{width}": Case([(40, width, kind), (9, 16, kind)], 33, most, {"row_alignment": 16})
        for kind in TYPES
        for width, most in [(128, 40), (64, 6), (32, 3), (1168, 1)]
    },
    "mean": Case(MIXED, 40, 12, MEAN | {"output_dtype": SparseType.BF16}, True),
    "fp16-output": Case([(50, 72, INT8), (9, 4, INT8)], 40, 5, {"output_dtype": FP16}),
    "odd-widths": Case(
        [(9, 7, INT8), (9, 6, INT4), (9, 4, INT2), (9, 3, FP16), (5, 301, FP32)], 20, 9, MEAN
    ),
    "partly-odd": Case([(9, 12, INT4), (9, 8, INT8), (9, 100, INT2)], 20, 9, {}, True),
    "long-bags": Case(MIXED, 2, 2500, {}, True),
    "long-odd-bags": Case([(9, 7, INT8), (9, 66, INT4)], 2, 2500, MEAN),
    "unpooled-odd": Case([(30, 12, kind) for kind in TYPES], 9, 5, UNPOOLED),
    "unpooled-wide": Case([(30, 400, INT4)], 9, 5, UNPOOLED),
    "no-samples": Case(MIXED, 0, 3, {}),
    "no-ids": Case(MIXED, 4, 0, {}, True),
    "no-rows": Case([(0, 4, INT8), (6, 8, INT4), (0, 8, FP16)], 9, 3, {}),
}


def draw_case(draw):
    unit = draw(st.sampled_from([4, 16, 16]))
    shape = st.tuples(
        st.integers(1, 40), st.integers(1, 12).map(unit.__mul__), st.sampled_from(TYPES)
    )
    shapes, pooling = (
        draw(st.lists(shape, min_size=1, max_size=4)),
        draw(st.sampled_from(PoolingMode)),
    )
    if pooling == PoolingMode.NONE:
        shapes = [(rows, shapes[0][1], kind) for rows, _, kind in shapes]
    options = {
        "pooling_mode": pooling,
        "output_dtype": draw(st.sampled_from([FP32, FP16, SparseType.BF16])),
        "row_alignment": draw(st.sampled_from([1, 16])),
    }
    weighted = pooling != PoolingMode.NONE and draw(st.booleans())
    return Case(
        shapes, draw(st.integers(0, 20)), draw(st.sampled_from([1, 3, 9, 50])), options, weighted
    )


def inputs_of(case):
    module = build(case.shapes, **case.options)
    indices, offsets = batch_for(module, case.size, case.longest)
    return module, indices, offsets, torch.randn(len(indices)) if case.weighted else None
