import math

import pytest
import torch
from hypothesis import strategies as st
from jagged_trees import as_dtype_of_first, draw_tree, pad_reference, slots, tree
from torch import tensor

from oprack import jagged_cumsum
from oprack.jagged_cumsum import dense_to_jagged, jagged_1d_to_dense, jagged_to_padded_dense
from oprack.testing import BadInput, assert_same_bits
from oprack.testing.jagged import (
    SparseOp,
    draw_values,
    random_values,
)


def fbgemm_values(values):
    """It takes 1-D or 2-D values, and neither fp64 nor bytes."""
    values = values.flatten(1) if values.dim() > 2 else values
    return values.float() if values.dtype in (torch.float64, torch.uint8) else values


def jagged(batch, mosts, max_lengths, row, dtype, spread="even"):
    offsets, count = tree(batch, mosts, spread)
    return random_values((count, *row), dtype), offsets, max_lengths


JAGGED = {
    "rows": lambda: jagged(40, [30], [25], (8,), torch.float32),
    "three-levels": lambda: jagged(5, [4, 4, 9], [3, 5, 7], (4,), torch.bfloat16),
    "ids": lambda: jagged(3000, [20], [16], (), torch.int64),
    "odd-width": lambda: jagged(9, [9], [12], (3,), torch.float16),
    "bytes": lambda: jagged(700, [9], [5], (), torch.int8),
    "wide": lambda: jagged(3, [4], [3], (70_001,), torch.float32),
    "full-tiles": lambda: jagged(700, [200], [200], (64,), torch.float32, "skewed"),
    "mostly-empty": lambda: jagged(100_000, [2], [2], (), torch.float32, "sparse"),
    "many-nodes": lambda: jagged(400, [30, 3], [20, 2], (), torch.int32),
    "no-batch": lambda: jagged(0, [3], [3], (4,), torch.float32),
    "no-rows": lambda: jagged(4, [0], [3], (4,), torch.float32),
    "no-room": lambda: jagged(4, [3, 3], [0, 2], (4,), torch.float32),
    "no-width": lambda: jagged(4, [3], [3], (0,), torch.float32),
}
FIVE = tensor([1.0, 2, 3, 4, 5])


class TestPad(SparseOp):
    package = jagged_cumsum
    name = "jagged_to_padded_dense"
    index_arguments = (1,)
    reference = staticmethod(pad_reference)

    def samples(self):
        padded = {name: lambda make=make: (*make(), -3.0) for name, make in JAGGED.items()}
        return {**padded, "margins": lambda: (FIVE.clone(), [tensor([1, 2, 4])], [3])}

    def draw(self, draw):
        offsets, count, max_lengths = draw_tree(draw)
        values = draw_values(draw, count + draw(st.integers(0, 2)))
        return values, offsets, max_lengths, draw(st.sampled_from([0.0, 7.0, 1.5]))

    def for_fbgemm(self, values, offsets, *rest):
        return fbgemm_values(values), as_dtype_of_first(offsets), *rest

    def bad_arguments(self):
        offsets = [tensor([0, 2])]
        return [
            BadInput("values must have a dimension", (FIVE[0], offsets, [2])),
            BadInput("offsets must hold 1 to 8 tensors, but holds 0", (FIVE, [], [])),
            BadInput("max_lengths holds 2 lengths for 1", (FIVE, offsets, [2, 2])),
            BadInput("max_lengths is negative: -2", (FIVE, offsets, [-2])),
            BadInput("offsets must be 1-D and not empty", (FIVE, [offsets[0][:0]], [2])),
            BadInput("offsets must be int32 or int64", (FIVE, [FIVE], [2])),
            BadInput("padding_value 300 does not fit uint8", (FIVE.byte(), offsets, [2], 300.0)),
            BadInput("does not fit int64", (FIVE.long(), offsets, [2], math.nan)),
        ]

    def bad_contents(self):
        def case(message, offsets, result):
            levels = [tensor(level) for level in offsets]
            return BadInput(message, (FIVE, levels, [2] * len(levels)), tensor(result).float())

        return [
            case("offsets[0][2] is 6,", [[0, 2, 6]], [[1, 2], [0, 0]]),
            case("offsets[0][2] is 1,", [[0, 2, 1, 2]], [[1, 2], [0, 0], [2, 0]]),
            case("offsets[0][0] is -1,", [[-1, 1, 2]], [[0, 0], [2, 0]]),
            case("offsets[0][1] is 3,", [[0, 3], [0, 1, 2]], [[[0, 0], [0, 0]]]),
            case("offsets[1][2] is 9,", [[0, 2], [0, 1, 9]], [[[1, 0], [0, 0]]]),
        ]


class TestPad2d(SparseOp):
    package = jagged_cumsum
    name = "jagged_2d_to_dense"
    index_arguments = (1,)
    traced_samples = 1
    padding = ()

    def one_level(self, values, offsets, max_lengths):
        return values, offsets[0], max_lengths[0], *self.padding

    def samples(self):
        names = ("rows", "ids", "no-batch")
        return {name: lambda name=name: self.one_level(*JAGGED[name]()) for name in names}

    def draw(self, draw):
        offsets, count, max_lengths = draw_tree(draw, 1)
        return self.one_level(draw_values(draw, count), offsets, max_lengths)

    def for_fbgemm(self, values, *rest):
        return fbgemm_values(values), *rest

    def reference(self, values, offsets, length, *padding):
        return pad_reference(values, [offsets], [length], *padding)

    def bad_arguments(self):
        return [
            BadInput("max_sequence_length is negative", self.one_level(FIVE, [FIVE.int()], [-1]))
        ]

    def bad_contents(self):
        arguments = self.one_level(FIVE, [tensor([0, 2, 6])], [2])
        result = tensor([[1.0, 2], [sum(self.padding)] * 2])
        return [BadInput("offsets[2] is 6, which is out of order", arguments, result)]


class TestPad1d(TestPad2d):
    name = "jagged_1d_to_dense"
    padding = (9,)

    def for_fbgemm(self, values, offsets, length, padding):
        """Here it takes 1-D values, and a length above 0."""
        return (
            random_values(values.shape[:1], fbgemm_values(values).dtype),
            offsets,
            length + 1,
            padding,
        )


def densified(values, offsets, max_lengths, given=True):
    dense = random_values((len(offsets[0]) - 1, *max_lengths, *values.shape[1:]), values.dtype)
    return dense, offsets, len(values) if given else None


class TestDenseToJagged(SparseOp):
    package = jagged_cumsum
    name = "dense_to_jagged"
    index_arguments = (1,)

    def samples(self):
        given = {name: lambda make=make: densified(*make()) for name, make in JAGGED.items()}
        return {
            "rows": given["rows"],
            "no-total": lambda: densified(*JAGGED["three-levels"](), given=False),
            "late-start": lambda: (torch.randn(2, 2, 4), [tensor([1, 2, 4])], 4),
            "padded-buffer": lambda: (torch.randn(2, 2, 4), [tensor([0, 1, 3])], 50),
            **given,
        }

    def draw(self, draw):
        offsets, count, max_lengths = draw_tree(draw)
        return densified(draw_values(draw, count), offsets, max_lengths, draw(st.booleans()))

    def waits(self, dense, x_offsets, total_L):
        return total_L is None

    def for_fbgemm(self, dense, x_offsets, total_L):
        leading = dense.shape[: len(x_offsets) + 1]
        rows = fbgemm_values(dense.reshape(leading.numel(), dense.shape[len(leading) :].numel()))
        return rows.view(*leading, rows.shape[1]), as_dtype_of_first(x_offsets), total_L

    def reference(self, dense, x_offsets, total_L):
        depth = len(x_offsets)
        rows, places = slots(x_offsets, dense.shape[1 : depth + 1])
        count = x_offsets[-1][-1] if total_L is None else total_L
        values = dense.new_zeros((count, *dense.shape[depth + 1 :]))
        return values.index_put((rows,), dense.flatten(0, depth)[places]), x_offsets

    def bad_arguments(self):
        dense, offsets = torch.ones(2, 3), [tensor([0, 1, 2])]
        return [
            BadInput("dense has shape [2, 3], but x_offsets has 2 levels", (dense, offsets * 2)),
            BadInput("but x_offsets[0] has 2 segments", (dense[:1], offsets)),
            BadInput("total_L is negative: -1", (dense, offsets, -1)),
            BadInput("the offsets end at -1", (dense, [tensor([0, 0, -1])])),
            BadInput("x_offsets must hold 1 to 8", (dense, [])),
        ]

    def bad_contents(self):
        def case(message, offsets, total, values):
            arguments = (tensor([[1.0, 2], [3, 4]]), [tensor(offsets)], total)
            return BadInput(message, arguments, (tensor(values).float(), arguments[1]))

        return [
            case("total_L is 2, but x_offsets ends at 3", [0, 1, 3], 2, [1, 3]),
            case("x_offsets[0][0] is -1,", [-1, 1, 3], 3, [0, 3, 4]),
            case("x_offsets[0][2] is 2,", [0, 3, 2], None, [1, 2]),
        ]


@pytest.mark.parametrize("padding", [2**63 - 1, -(2**63), 2**53 + 1, -1])
def test_integer_padding_is_exact(device, padding):
    values = tensor([2**63 - 1, 2**53 + 1, -(2**63)], device=device)
    offsets = tensor([0, 1, 3], device=device)
    expected = [[2**63 - 1, padding], [2**53 + 1, -(2**63)]]
    assert jagged_1d_to_dense(values, offsets, 2, padding).tolist() == expected
    assert jagged_to_padded_dense(values, [offsets], [2], padding).tolist() == expected


@pytest.mark.parametrize(
    ("name", "padding"),
    [
        ("bool", 1),
        ("int16", -300),
        ("uint32", 2**32 - 1),
        ("float16", -math.inf),
        ("float32", -0.0),
        ("float64", 0.1),
        ("float8_e4m3fn", 2.5),
        ("float8_e5m2", -2),
        ("complex64", 2.5),
        ("complex128", 0.1),
    ],
)
def test_any_dtype_is_padded(device, name, padding):
    row = tensor([1, padding, padding], dtype=torch.float64).to(getattr(torch, name))
    dense = jagged_to_padded_dense(
        row[:1].to(device), [tensor([0, 1], device=device)], [3], padding
    )
    assert_same_bits(dense, row[None])


@pytest.mark.parametrize("padding", [-50_000, 50_000])
def test_e4m3_padding_saturates(device, padding):
    values = torch.ones(1, device=device).to(torch.float8_e4m3fn)
    dense = jagged_1d_to_dense(values, tensor([0, 1], device=device), 2, padding)
    assert dense.float().tolist() == [[1, math.copysign(448, padding)]]


def test_second_derivatives(device):
    offsets = [tensor([0, 3, 3, 5], device=device)]
    values = torch.randn(5, 2, dtype=torch.float64, device=device, requires_grad=True)

    def round_trip(values):
        return dense_to_jagged(jagged_to_padded_dense(values, offsets, [2]) ** 2, offsets, 5)[0]

    assert torch.autograd.gradgradcheck(round_trip, (values,))


def test_nested_tensors_share_values_and_offsets(device):
    values, (offsets,), _ = JAGGED["rows"]()
    values, offsets = values.to(device), offsets.to(device)
    nested = torch.nested.nested_tensor_from_jagged(values, offsets)
    assert nested.values().data_ptr() == values.data_ptr()
    assert nested.offsets() is offsets
    dense = jagged_to_padded_dense(nested.values(), [nested.offsets()], [30], -1.0)
    assert_same_bits(dense, nested.to_padded_tensor(-1.0, (40, 30, 8)))
    assert dense_to_jagged(dense, [offsets], len(values))[1][0] is offsets


@pytest.mark.large
def test_more_than_2_31_elements(device):
    values = torch.randint(1, 128, (2**31 + 999,), dtype=torch.int8, device=device)
    offsets = [tensor([0, 2**30, 2**31, len(values)], device=device)]
    dense = jagged_to_padded_dense(values, offsets, [2**30 + 1])
    assert torch.equal(dense[2, :999], values[-999:])
    assert not dense[2, 999:].any()
    assert torch.equal(dense_to_jagged(dense, offsets, len(values))[0], values)


def test_a_jit_trace_holds_the_op_where_a_gradient_is_needed():
    values, offsets = torch.ones(3, requires_grad=True), tensor([0, 1, 3])
    traced = torch.jit.trace(lambda v: jagged_1d_to_dense(v, offsets, 2, 0), values)
    assert "oprack::jagged_1d_to_dense" in [node.kind() for node in traced.graph.nodes()]
