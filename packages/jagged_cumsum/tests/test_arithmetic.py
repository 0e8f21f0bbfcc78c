import torch
from hypothesis import strategies as st
from jagged_trees import as_dtype_of_first, draw_tree, pad_reference, slots, tree
from torch import tensor

from oprack import jagged_cumsum
from oprack.testing import FLOATS, BadInput
from oprack.testing.jagged import SparseOp, random_values


def operands(offsets, count, max_lengths, row, dtype):
    y = random_values((len(offsets[0]) - 1, *max_lengths, *row), dtype)
    return random_values((count, *row), dtype), offsets, y


def unpadded(y, x_values, x_offsets):
    depth = len(x_offsets)
    rows, places = slots(x_offsets, y.shape[1 : depth + 1])
    return torch.zeros_like(x_values).index_put((rows,), y.flatten(0, depth)[places])


class Arithmetic(SparseOp):
    package = jagged_cumsum
    index_arguments = (1,)
    traced_samples = 1

    def samples(self):
        return {
            "rows": lambda: operands(*tree(30, [9]), [6], (8,), torch.float32),
            "wide": lambda: operands(*tree(40, [70], "skewed"), [50], (128,), torch.bfloat16),
            "odd": lambda: operands(*tree(900, [9]), [9], (3,), torch.float16),
            "scalars": lambda: operands(*tree(7, [4, 5]), [3, 4], (), torch.float64),
            "unused-rows": lambda: operands([tensor([1, 2, 4])], 7, [2], (4,), torch.float32),
            "no-room": lambda: operands(*tree(5, [4]), [0], (4,), torch.float32),
            "no-rows": lambda: operands(*tree(5, [0]), [3], (4,), torch.float32),
        }

    def draw(self, draw):
        row, dtype = (
            draw(st.sampled_from([(8,), (1,), (20,), (2, 6)])),
            draw(st.sampled_from(FLOATS)),
        )
        return operands(*draw_tree(draw), row, dtype)

    def for_fbgemm(self, x_values, x_offsets, y):
        if y.numel() == 0:
            return None
        y = y.flatten(len(x_offsets) + 1).float()
        return x_values.flatten(1).float(), as_dtype_of_first(x_offsets), y

    def bad_arguments(self):
        x, offsets, y = torch.ones(3, 4), [tensor([0, 1, 3])], torch.ones(2, 2, 4)
        return [
            BadInput("x_values must be float32, float16, bfloat16 or", (x.int(), offsets, y.int())),
            BadInput("y must be float32, but is float16", (x, offsets, y.half())),
            BadInput("y has shape [2, 2, 3], but x_values has [3, 4]", (x, offsets, y[..., 1:])),
            BadInput("but x_offsets[0] has 2 segments", (x, offsets, y[:1])),
        ]

    def past_the_end(self, result):
        arguments = tensor([1.0, 2, 3]), [tensor([0, 1, 4])], tensor([[10.0, 20], [30, 40]])
        return [
            BadInput("x_offsets[0][2] is 4, which is out of order", arguments, result(arguments[1]))
        ]


class TestAdd(Arithmetic):
    name = "jagged_dense_elementwise_add"

    def reference(self, x_values, x_offsets, y):
        return y + pad_reference(x_values, x_offsets, y.shape[1 : len(x_offsets) + 1])

    def bad_contents(self):
        return self.past_the_end(lambda _: tensor([[11.0, 20], [30, 40]]))


class TestAddJaggedOutput(Arithmetic):
    name = "jagged_dense_elementwise_add_jagged_output"

    def reference(self, x_values, x_offsets, y):
        return x_values + unpadded(y, x_values, x_offsets), x_offsets

    def bad_contents(self):
        return self.past_the_end(lambda offsets: (tensor([11.0, 32, 43]), offsets))


class TestMul(Arithmetic):
    name = "jagged_dense_elementwise_mul"

    def reference(self, x_values, x_offsets, y):
        return x_values * unpadded(y, x_values, x_offsets), x_offsets

    def bad_contents(self):
        return self.past_the_end(lambda offsets: (tensor([10.0, 60, 120]), offsets))
