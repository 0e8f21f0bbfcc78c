from itertools import pairwise

import pytest
import torch
from hypothesis import strategies as st
from torch import tensor

from oprack import jagged_cumsum
from oprack.testing import BadInput
from oprack.testing.jagged import (
    SparseOp,
    draw_index_dtype,
    draw_lengths,
    offsets_of,
    random_lengths,
)


def features(tables, lengths, dtype=torch.int64):
    """As TorchRec lays them out: `tables` holds each table's rows and number of features."""
    sizes = [size for rows, count in tables for size in [0] * (count - 1) + [rows]]
    shares = [share for _, count in tables for share in [count] + [0] * (count - 1)]
    limits = [rows for rows, count in tables for _ in range(count)]
    counts = lengths.view(len(limits), len(lengths) // len(limits)).sum(1).tolist()
    ids = [torch.randint(rows, (count,)) for rows, count in zip(limits, counts, strict=True)]
    bounds = (offsets_of(tensor(each)) for each in (sizes, shares))
    return *bounds, offsets_of(lengths), torch.cat(ids).to(dtype)


STRAYS = [-1, -2, 3, 50, 1000, 2**32, 2**63 - 1, -(2**63)]


def with_ids(others, arguments):
    """A third of the ids become these, which their tables may lack."""
    *rest, ids = arguments
    others = tensor(others, dtype=ids.dtype)[torch.randint(len(others), ids.shape)]
    return *rest, ids.where(torch.rand(ids.shape) > 1 / 3, others)


class TestUnique(SparseOp):
    package = jagged_cumsum
    name = "jagged_unique_indices"
    index_arguments = (0, 1, 2, 3)
    traced_samples = 1
    fbgemm_devices = ("cuda",)  # It has no CPU kernel.

    def samples(self):
        tables = [(50, 2), (1000, 1), (3, 3)]
        hashed = [(2**61, 1), (7, 1), (2**61, 2)]
        return {
            "shared-tables": lambda: features(tables, random_lengths(6 * 20, 9)),
            "many": lambda: features(tables, random_lengths(6 * 4000, 30, "skewed"), torch.int32),
            "huge-tables": lambda: features(hashed, random_lengths(4 * 500, 9)),
            "padding": lambda: with_ids([-1], features(tables, random_lengths(6 * 200, 9))),
            "stray-ids": lambda: with_ids(STRAYS, features(tables, random_lengths(6 * 900, 9))),
            "stray-ids-of-huge-tables": lambda: with_ids(
                STRAYS, features(hashed, random_lengths(40, 9))
            ),
            "one-row": lambda: with_ids(
                range(900), features([(1, 1)], tensor([4000]), torch.int32)
            ),
            "unused-table": lambda: features(hashed, tensor([2, 3, 0, 0, 1, 0, 0, 4])),
            "no-ids": lambda: features(tables, random_lengths(12, 0)),
            "no-batch": lambda: features(tables, random_lengths(0, 0)),
        }

    def draw(self, draw):
        table = st.tuples(st.sampled_from([1, 9, 500, 2**30]), st.integers(1, 3))
        tables = draw(st.lists(table, min_size=1, max_size=4))
        bags = sum(count for _, count in tables) * draw(st.integers(1, 30))
        return features(tables, draw_lengths(draw, bags), draw_index_dtype(draw))

    def waits(self, *arguments):
        return True

    def for_fbgemm(self, *arguments):
        return tuple(argument.long() for argument in arguments)

    def reference(self, hash_size_cumsum, hash_size_offsets, offsets, indices):
        batch = (len(offsets) - 1) // (len(hash_size_cumsum) - 1)
        lengths, distinct, inverse = [], [], []
        for first, last in pairwise(hash_size_offsets.tolist()):
            ids = indices[offsets[first * batch] : offsets[last * batch]]
            unique, places = ids.unique(return_inverse=True)
            inverse.append(places + sum(map(len, distinct)))
            distinct.append(unique)
            count, bags = len(unique), (last - first) * batch
            lengths += [count // bags + (i < count % bags) for i in range(bags)]
        lengths = tensor(lengths, dtype=offsets.dtype)
        return (
            lengths,
            offsets_of(lengths),
            torch.cat(distinct),
            torch.cat(inverse).to(indices.dtype),
        )

    def bad_arguments(self):
        sizes, tables, offsets, ids = features([(5, 2)], tensor([1, 1]))
        return [
            BadInput(
                "hash_size_cumsum must be 1-D and not empty", (sizes[:0], tables, offsets, ids)
            ),
            BadInput("1 bags, which 2 features cannot share", (sizes, tables, offsets[:2], ids)),
            BadInput("indices must be 1-D", (sizes, tables, offsets, ids[None])),
        ]

    def bad_contents(self):
        def case(message, sizes=(0, 5, 9), tables=(0, 1, 2), offsets=(0, 1, 2), ids=(4, 3)):
            return BadInput(message, tuple(map(tensor, (sizes, tables, offsets, ids))))

        return [
            case("hash_size_cumsum[2] is 4, but", sizes=(0, 5, 4)),
            case("hash_size_offsets[2] is 3, but", tables=(0, 1, 3)),
            case("offsets[2] is 3, but it must rise from 0 to len", offsets=(0, 1, 3)),
        ]


@pytest.mark.large
def test_more_than_2_31_ids(device):
    """The second table's ids all lie past position 2^31."""
    size = 2**31 + 3072
    ids = torch.arange(1023, -1, -1, device=device).repeat(size // 1024)
    lists = [0, 1024, 2048], [0, 1, 2], [0, size - 2048, size]
    lengths, _, distinct, inverse = jagged_cumsum.jagged_unique_indices(
        *(tensor(x, device=device) for x in lists), ids
    )
    assert lengths.tolist() == [1024, 1024]
    assert distinct.tolist() == [*range(1024)] * 2
    inverse[-2048:] -= 1024
    assert not inverse.sub_(ids).any()
