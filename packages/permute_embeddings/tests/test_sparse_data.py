import pytest
import torch
from hypothesis import strategies as st
from torch import tensor

from oprack import permute_embeddings
from oprack.permute_embeddings import (
    expand_into_jagged_permute,
    invert_permute,
    permute_2D_sparse_data,
)
from oprack.testing import BadInput
from oprack.testing.jagged import (
    SparseOp,
    draw_index_dtype,
    draw_lengths,
    draw_values,
    offsets_of,
    random_lengths,
    random_picks,
    random_values,
    segment_rows,
    take_rows,
)

FIVE = tensor([1.0, 2, 3, 4, 5])


def keys(count, batch, most, picks, dtype, weight_row=None, spread="even", given=True):
    lengths = random_lengths(count * batch, most, spread).view(count, batch).int()
    permute = torch.randperm(count).int() if picks is None else random_picks(picks, count)
    values = random_values((int(lengths.sum()),), dtype)
    weights = None if weight_row is None else torch.randn(len(values), *weight_row)
    return permute, lengths, values, weights, int(lengths[permute].sum()) if given else None


KEYS = {
    "repeats": lambda: keys(7, 30, 9, 10, torch.float32, ()),
    "no-total": lambda: keys(4, 3, 5, 6, torch.int64, (), given=False),
    "permutation": lambda: keys(26, 2049, 4, None, torch.int64),
    "weight-rows": lambda: keys(5, 512, 3, 3, torch.int32, (4,)),
    "full-tiles": lambda: keys(9, 4000, 80, None, torch.int32, spread="skewed"),
    "many-keys": lambda: keys(5000, 3, 2, 6000, torch.float16),
    "one-bag": lambda: keys(3000, 1, 9, 4000, torch.float64, (), "sparse"),
    "no-picks": lambda: keys(4, 3, 2, 0, torch.int64, ()),
    "no-batch": lambda: keys(4, 0, 2, 3, torch.float32),
    "no-keys": lambda: keys(0, 3, 2, 0, torch.int64),
}


class TestPermute2d(SparseOp):
    package = permute_embeddings
    name = "permute_2D_sparse_data"
    index_arguments = (0, 1)

    def shaped(self, permute, lengths, *rest):
        """This op's arguments, from those of the 2-D op."""
        return permute, lengths, *rest

    def samples(self):
        return {name: lambda make=make: self.shaped(*make()) for name, make in KEYS.items()}

    def draw(self, draw):
        count, batch = draw(st.integers(0, 9)), draw(st.integers(1, 40) | st.just(600))
        lengths = draw_lengths(draw, count * batch).view(count, batch)
        picks = random_picks(draw(st.integers(0, 12)), count)
        permute = (torch.randperm(count) if draw(st.booleans()) else picks).to(
            draw_index_dtype(draw)
        )
        values = draw_values(draw, int(lengths.sum()))
        weights = draw_values(draw, len(values)) if draw(st.booleans()) else None
        total = int(lengths[permute].sum()) if draw(st.booleans()) else None
        return self.shaped(permute, lengths, values, weights, total)

    def waits(self, *arguments):
        return arguments[-1] is None

    def for_fbgemm(self, permute, lengths, values, *rest):
        """It reads all values as flat, and on the CPU, wrongly, weights too."""
        *stride, weights, total = rest
        dtype = torch.int32 if values.dtype in (torch.uint8, torch.float64) else values.dtype
        if weights is not None:
            wide = weights.dtype == torch.float64
            weights = torch.randn(len(weights), dtype=torch.float64 if wide else torch.float32)
        return (
            permute.int(),
            lengths,
            random_values(values.shape[:1], dtype),
            *stride,
            weights,
            total,
        )

    def fbgemm_gradient_is_right(self, permute, lengths, *rest):
        """The 2-D op's backward crashes unless each key is used once."""
        return lengths.dim() == 1 or sorted(permute.tolist()) == list(range(len(lengths)))

    def reference(self, permute, lengths, values, weights, total):
        permute = permute.flatten()
        by_key = lengths.sum(1) if lengths.dim() == 2 else lengths
        rows = segment_rows(offsets_of(by_key), permute)
        new_weights = None if weights is None else take_rows(weights, rows)
        return lengths[permute], take_rows(values, rows), new_weights

    def bad_arguments(self):
        permute, lengths = tensor([1, 0]), tensor([[1, 1], [0, 3]])

        def case(message, permute=permute, lengths=lengths, values=FIVE, weights=None, total=5):
            return BadInput(message, self.shaped(permute, lengths, values, weights, total))

        return [
            case("permute must be 1-D", permute=permute[None]),
            case("lengths must be int32 or int64, but is float32", lengths=lengths.float()),
            case("values must have a dimension", values=FIVE[0]),
            case("weights has shape [4], but values has 5 rows", weights=FIVE[1:]),
            case("permuted_lengths_sum is negative: -1", total=-1),
        ]

    def bad_contents(self):
        def case(message, permute, lengths, new_lengths, values, given=True):
            total = len(values) if given else None
            arguments = self.shaped(tensor(permute), tensor(lengths), FIVE, FIVE, total)
            result = self.shaped(None, tensor(new_lengths), None, None, None)[1]
            return BadInput(message, arguments, (result, *[tensor(values).float()] * 2))

        good, none = [[2, 0], [0, 3]], [0, 0]
        return [
            case("permute[0] is 2, outside [0, 2)", [2, 0], good, [none, [2, 0]], [1, 2]),
            case("permute[0] is -1, outside", [-1], good, [none], [], given=False),
            case("lengths[0] is -1, but values has 5", [0], [[-1, 0], [0, 3]], [none], []),
            case("lengths[0] is 6, but values has 5", [1], [[6, 0], [0, 1]], [[0, 1]], [1]),
            case(
                "lengths add up to 6, but values has 5", [1], [[3, 0], [0, 3]], [[0, 3]], [0, 0, 0]
            ),
            case("permuted_lengths_sum is 2, but the lengths add up", [1], good, [[0, 3]], [3, 4]),
            case("permuted_lengths_sum is 3, but", [0], good, [[2, 0]], [1, 2, 0]),
        ]


class TestPermuteFlat(TestPermute2d):
    name = "permute_2D_sparse_data_input1D"

    def shaped(self, permute, lengths, values, *rest):
        return permute, lengths.flatten(), values, lengths.shape[1], *rest

    def reference(self, permute, lengths, values, stride, *rest):
        if not stride:  # Nothing says how many keys there are, and each is empty.
            lengths, permute = lengths.view(1, 0), torch.zeros_like(permute)
        by_key = lengths.view(-1, stride) if stride else lengths
        new_lengths, *others = super().reference(permute, by_key, values, *rest)
        return new_lengths.flatten(), *others

    def bad_arguments(self):
        uneven = (tensor([0]), tensor([1, 1, 1]), FIVE, 2)
        return [*super().bad_arguments(), BadInput("no multiple of stride, 2", uneven)]


class TestPermute1d(TestPermute2d):
    name = "permute_1D_sparse_data"

    def shaped(self, permute, lengths, *rest):
        return permute, lengths.sum(1, dtype=lengths.dtype), *rest

    def reference(self, permute, lengths, *rest):
        return super().reference(permute, lengths.flatten(), *rest)


class TestInvert(SparseOp):
    package = permute_embeddings
    name = "invert_permute"
    index_arguments = (0,)
    traced_samples = 1

    def samples(self):
        sizes = (100, 0, 1, 1024, 1025, 2_200_003)
        return {f"n={n}": lambda n=n: (torch.randperm(n, dtype=torch.int32),) for n in sizes}

    def draw(self, draw):
        return (torch.randperm(draw(st.integers(0, 3000)), dtype=draw_index_dtype(draw)),)

    def reference(self, permute):
        return permute.flatten().argsort().to(permute.dtype).view(permute.shape)

    def bad_arguments(self):
        return [BadInput("permute must be int32 or int64, but is float32", (FIVE,))]

    def bad_contents(self):
        long = torch.arange(2000)
        return [
            BadInput("permute[1] is 3, outside [0, 3)", (tensor([2, 3, 0]),), tensor([2, 0, 0])),
            BadInput("permute[7] is -1,", (long.where(long != 7, -1),), long.where(long != 7, 0)),
            BadInput("permute holds 2 more than once", (tensor([2, 2, 0]),), tensor([2, 0, 1])),
            BadInput("permute holds 1 more than once", (tensor([2, 1, 1]),), tensor([0, 2, 0])),
            BadInput(
                "permute holds 9 more than once",
                (long.where(long != 7, 9),),
                long.where(long != 7, 0),
            ),
            BadInput(
                "permute holds 0 more than once",
                (long.where(long != 1999, 0),),
                long.where(long != 1999, 0).where(long != 0, 1999),
            ),
        ]


def expansion(lengths, permute):
    return permute, offsets_of(lengths), offsets_of(lengths[permute]), int(lengths[permute].sum())


class TestExpand(SparseOp):
    package = permute_embeddings
    name = "expand_into_jagged_permute"
    index_arguments = (0, 1, 2)
    traced_samples = 1

    def samples(self):
        return {
            "ranks": lambda: expansion(random_lengths(64, 300), torch.randperm(64).int()),
            "repeats": lambda: expansion(random_lengths(900, 9, "skewed"), random_picks(2000, 900)),
            "no-segments": lambda: expansion(random_lengths(0, 0), torch.arange(0)),
        }

    def draw(self, draw):
        lengths = draw_lengths(draw, draw(st.integers(0, 300)))
        return expansion(lengths, random_picks(len(lengths), len(lengths), draw_index_dtype(draw)))

    def for_fbgemm(self, permute, input_offset, output_offset, output_size):
        if len(permute) == 0:  # FBGEMM takes at least one segment.
            return None
        return permute.to(input_offset.dtype), input_offset, output_offset, output_size

    def reference(self, permute, input_offset, output_offset, output_size):
        return segment_rows(input_offset, permute).to(permute.dtype)

    def bad_arguments(self):
        permute, inputs, outputs, size = expansion(tensor([2, 3]), tensor([1, 0]))
        return [
            BadInput(
                "input_offset must be 1-D and not empty", (permute, inputs[:0], outputs, size)
            ),
            BadInput("output_offset has shape [2], but", (permute, inputs, outputs[1:], size)),
            BadInput("output_size is negative", (permute, inputs, outputs, -1)),
        ]

    def bad_contents(self):
        def case(message, permute, inputs, outputs, result):
            arguments = (tensor(permute).int(), tensor(inputs), tensor(outputs), len(result))
            return BadInput(message, arguments, tensor(result).int())

        return [
            case("permute[0] is 2, outside [0, 2)", [2, 1], [0, 2, 4], [0, 1, 3], [0, 2, 3]),
            case(
                "input_offset puts segment 0 at [4294967296,", [0], [2**32, 2**32 + 1], [0, 1], [0]
            ),
            case("output_offset gives segment 0 1 elements, but", [1], [0, 2, 4], [0, 1], [0]),
            case(
                "output_offset must run from 0 to output_size, 3", [1], [0, 2, 4], [0, 2], [2, 3, 0]
            ),
        ]


def test_documented_examples(device):
    permute, inputs, outputs = (tensor(x, device=device) for x in ([1, 0], [0, 2, 5], [0, 3, 5]))
    assert expand_into_jagged_permute(permute, inputs, outputs, 5).tolist() == [2, 3, 4, 0, 1]
    assert invert_permute(tensor([2, 0, 1], device=device)).tolist() == [1, 2, 0]


def test_a_key_may_not_outgrow_values(device):
    permute, lengths = tensor([0], device=device), tensor([[4, 4]], device=device)
    with pytest.raises(RuntimeError, match="lengths add up to 8 or more, but values has 5 rows"):
        permute_2D_sparse_data(permute, lengths, FIVE.to(device))


def test_weights_alone_may_be_used_in_backward(device):
    values, weights = (FIVE.to(device, copy=True).requires_grad_() for _ in range(2))
    permute, lengths = tensor([1, 1], device=device), tensor([[1, 1], [0, 3]], device=device)
    permute_2D_sparse_data(permute, lengths, values, weights)[2].sum().backward()
    assert (values.grad, weights.grad.tolist()) == (None, [0, 0, 2, 2, 2])


@pytest.mark.large
def test_more_than_2_31_elements(device):
    lengths = torch.full((3, 1024), 2**20 - 1, dtype=torch.int32, device=device)
    values = torch.randint(128, (3, 2**30 - 1024), dtype=torch.int8, device=device)
    permute = tensor([2, 0, 1], device=device)
    _, permuted, _ = permute_2D_sparse_data(permute, lengths, values.flatten())
    assert torch.equal(permuted.view(3, -1), values.roll(1, 0))


@pytest.mark.large
def test_expands_and_inverts_more_than_2_31_elements(device):
    size = 2**31 + 5000
    lists = [1, 0], [0, 7, size], [0, size - 7, size]
    permute = expand_into_jagged_permute(*(tensor(x, device=device) for x in lists), size)
    places = [*range(0, size, 2**20 + 1), *range(2**31 - 9, size)]
    assert permute[places].tolist() == [(i + 7) % size for i in places]
    assert invert_permute(permute)[places].tolist() == [(i - 7) % size for i in places]
