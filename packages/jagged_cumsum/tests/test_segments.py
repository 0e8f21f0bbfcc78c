from itertools import pairwise

import pytest
import torch
from hypothesis import strategies as st
from torch import tensor

from oprack import jagged_cumsum
from oprack.jagged_cumsum import offsets_range, segment_sum_csr
from oprack.testing import FLOATS, INDICES, BadInput
from oprack.testing.jagged import SparseOp, draw_lengths, offsets_of, random_lengths


def summands(lengths, dtype, batch_size=1, before=0, after=0):
    csr = offsets_of(lengths) + before
    count = int(csr[-1]) * batch_size + after
    values = torch.randn(count) if dtype.is_floating_point else torch.randint(-50, 100, (count,))
    return batch_size, csr, values.to(dtype)


class TestSegmentSum(SparseOp):
    package = jagged_cumsum
    name = "segment_sum_csr"
    index_arguments = (1,)

    def samples(self):
        edges = tensor([1, 2047, 2048, 2049, 0, 1023, 4096, 33, 257, 5000])
        return {
            "bags": lambda: summands(random_lengths(300, 40), torch.float32),
            "keys": lambda: summands(random_lengths(7, 3), torch.int32, 4096),
            "margins": lambda: summands(random_lengths(9, 5), torch.bfloat16, 3, 2, 7),
            "chunk-edges": lambda: summands(edges, torch.int64, before=1023),
            "long-among-short": lambda: summands(
                torch.cat([random_lengths(20_000, 1), edges, edges]), torch.float16
            ),
            "skewed": lambda: summands(random_lengths(5000, 200, "skewed"), torch.float32),
            "no-segments": lambda: summands(random_lengths(0, 1), torch.int32, after=4),
            "no-values": lambda: summands(random_lengths(4, 3), torch.float32, 0),
        }

    def draw(self, draw):
        lengths = draw_lengths(draw, draw(st.integers(0, 300)))
        dtype, batch_size = draw(st.sampled_from(FLOATS + INDICES)), draw(st.integers(0, 40))
        return summands(
            lengths, dtype, batch_size, draw(st.integers(0, 2)), draw(st.integers(0, 2))
        )

    def for_fbgemm(self, batch_size, csr_seg, values):
        if values.is_floating_point():  # FBGEMM adds in their dtype; these sums are exact there.
            values = values.mul(4).round().diff(prepend=values.new_zeros(1))
        return batch_size, csr_seg, values

    def reference(self, batch_size, csr_seg, values):
        wide = values.double() if values.is_floating_point() else values.long()
        cuts = (csr_seg.long() * batch_size).tolist()
        sums = torch.stack([part.sum() for part in wide.flatten().tensor_split(cuts)])
        return sums[1:-1].to(values.dtype)

    def bad_arguments(self):
        csr, values = tensor([0, 1]), torch.ones(2)
        return [
            BadInput("batch_size is negative: -1", (-1, csr, values)),
            BadInput("csr_seg must be 1-D and not empty", (1, csr[:0], values)),
            BadInput("csr_seg must be int32 or int64", (1, values, values)),
            BadInput("but is float64", (1, csr, values.double())),
        ]

    def bad_contents(self):
        values = tensor([1, 2, 3, 2**31 - 1], dtype=torch.int32)

        def case(message, csr, sums, batch_size=1):
            return BadInput(message, (batch_size, tensor(csr), values), tensor(sums).int())

        return [
            case("csr_seg gives segment 1 the bounds 2 and 1", [0, 2, 1, 3], [3, 0, 5]),
            case("csr_seg gives segment 1 the bounds 1 and 3", [0, 1, 3], [3, 0], 2),
            case("csr_seg gives segment 0 the bounds -1 and 1", [-1, 1], [0]),
            case(
                "csr_seg gives segment 0 the bounds 0 and 4611686018427387904", [0, 2**62], [0], 4
            ),
            case("the sum of segment 1 overflows", [0, 2, 4], [3, 0]),
        ]


def ranges(lengths):
    return offsets_of(lengths)[:-1], int(lengths.sum())


class TestOffsetsRange(SparseOp):
    package = jagged_cumsum
    name = "offsets_range"
    index_arguments = (0,)
    traced_samples = 1

    def samples(self):
        gap = torch.cat([tensor([3]), torch.zeros(70_000, dtype=torch.long), tensor([900, 0, 2])])
        return {
            "bags": lambda: ranges(random_lengths(300, 40)),
            "one-segment": lambda: ranges(tensor([10_000], dtype=torch.int32)),
            "full-tiles": lambda: ranges(random_lengths(100_000, 50, "skewed").int()),
            "mostly-empty": lambda: ranges(random_lengths(300_000, 1, "sparse")),
            "long-gap": lambda: ranges(gap),
            "all-empty": lambda: ranges(random_lengths(5, 0)),
            "no-segments": lambda: ranges(random_lengths(0, 0)),
        }

    def draw(self, draw):
        return ranges(draw_lengths(draw, draw(st.integers(0, 3000))))

    def reference(self, offsets, range_size):
        lengths = tensor([b - a for a, b in pairwise([*offsets.tolist(), range_size])]).long()
        return (torch.arange(range_size) - offsets.repeat_interleave(lengths)).to(offsets.dtype)

    def bad_arguments(self):
        offsets = tensor([0], dtype=torch.int32)
        return [
            BadInput("range_size is negative: -1", (offsets, -1)),
            BadInput("offsets is empty, but range_size is 2", (offsets[:0], 2)),
            BadInput("offsets must be 1-D", (offsets[None], 2)),
            BadInput("range_size 4294967296 needs int64", (offsets, 2**32)),
        ]

    def bad_contents(self):
        return [
            BadInput("offsets[0] is 1, but", (tensor([1, 2]), 4), tensor([0, 0, 0, 1])),
            BadInput("offsets[1] is 9, but", (tensor([0, 9]), 3), tensor([0, 1, 2])),
        ]


def test_documented_example(device):
    assert offsets_range(tensor([0, 2, 2], device=device), 5).tolist() == [0, 1, 0, 1, 2]


def test_a_sum_may_overflow_on_its_way(device):
    values = tensor([2**63 - 1] * 3000 + [1 - 2**63] * 3000 + [5], device=device)
    assert segment_sum_csr(1, tensor([0, 6001], device=device), values).tolist() == [5]


@pytest.mark.large
def test_more_than_2_31_elements(device):
    size = 2**31 + 5000
    positions = offsets_range(
        tensor([0, 2**30, 2**31 - 1], dtype=torch.int32, device=device).long(), size
    )
    assert positions[[2**30 - 1, 2**31 - 2, -1]].tolist() == [2**30 - 1, 2**30 - 2, 5000]
    sums = segment_sum_csr(1, tensor([0, 2**31 - 1, size], device=device), positions)
    assert sums.tolist() == [(2**30 - 1) ** 2, 5000 * 5001 // 2]
