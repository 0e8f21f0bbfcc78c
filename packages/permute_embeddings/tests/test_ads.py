import itertools

import torch
from hypothesis import strategies as st
from torch import tensor

from oprack import permute_embeddings
from oprack.testing import BadInput
from oprack.testing.jagged import SparseOp, offsets_of, random_values


def entries(batch_offsets, features, places, broadcast):
    """For each place in the output, its entry of the input, or None."""
    counts, numbers, by_feature = batch_offsets.diff().tolist(), itertools.count(), {}
    for count, feature in itertools.product(counts, range(features)):
        own = [next(numbers)] * count if broadcast else list(itertools.islice(numbers, count))
        by_feature.setdefault(feature, []).extend(own)
    return [at for own in by_feature.values() for at in own + [None] * (places - len(own))]


def requests(count, features, broadcast=False, spare=0, most=6):
    batch_offsets = offsets_of(torch.randint(int(count < 10), 5, (count,), dtype=torch.int32))
    ads = int(batch_offsets[-1])
    lengths = torch.randint(most + 1, (features * (count if broadcast else ads),))
    return lengths, batch_offsets, ads, broadcast, ads + spare if spare else 0


REQUESTS = {
    "plain": (4, 3),
    "broadcast": (40, 5, True),
    "padded": (7, 2, False, 9),
    "padded-broadcast": (7, 2, True, 3),
    "many": (900, 30),
    "empty-bags": (3, 2, False, 0, 0),
}


def draw_requests(draw):
    return requests(draw(st.integers(1, 30)), draw(st.integers(1, 6)), draw(st.booleans()))


class TestLengths(SparseOp):
    package = permute_embeddings
    name = "reorder_batched_ad_lengths"
    differentiable = False
    index_arguments = (1,)
    traced_samples = 1

    def samples(self):
        return {
            **{name: lambda given=given: requests(*given) for name, given in REQUESTS.items()},
            "no-requests": lambda: requests(0, 0),
        }

    draw = staticmethod(draw_requests)

    def reference(self, lengths, batch_offsets, ads, broadcast, padded):
        each = len(batch_offsets) - 1 if broadcast else ads
        order = entries(batch_offsets, len(lengths) // max(each, 1), max(ads, padded), broadcast)
        places = tensor([-1 if at is None else at for at in order], dtype=torch.int64)
        return torch.cat([lengths, lengths.new_zeros(1)])[places]

    def bad_arguments(self):
        lengths, offsets = torch.arange(6), tensor([0, 2, 3])
        return [
            BadInput("describes 5 bags, but each feature has 3", (lengths[1:], offsets, 3)),
            BadInput(
                "max_batch_size is 2, below num_ads_in_batch", (lengths, offsets, 3, False, 2)
            ),
        ]

    def bad_contents(self):
        arguments = torch.arange(1, 7), tensor([0, 2, 2]), 3
        return [
            BadInput("batch_offsets[2] is 2; they must rise", arguments, tensor([1, 2, 0, 3, 4, 0]))
        ]


def bags(lengths, batch_offsets, ads, broadcast, padded, dtype=torch.int64, sized=True):
    new = TestLengths().reference(lengths, batch_offsets, ads, broadcast, padded)
    values, size = random_values((int(lengths.sum()),), dtype), int(new.sum()) if sized else -1
    return (
        offsets_of(lengths),
        values,
        offsets_of(new),
        batch_offsets,
        padded or ads,
        broadcast,
        size,
    )


class TestIndices(SparseOp):
    package = permute_embeddings
    name = "reorder_batched_ad_indices"
    differentiable = False
    index_arguments = (0, 2, 3)
    traced_samples = 1

    def samples(self):
        return {
            **{
                name: lambda given=given: bags(*requests(*given))
                for name, given in REQUESTS.items()
            },
            "weights": lambda: bags(*requests(5, 3), torch.float16),
            "no-size": lambda: bags(*requests(5, 3, True), sized=False),
        }

    def draw(self, draw):
        return bags(
            *draw_requests(draw), draw(st.sampled_from([torch.int32, torch.int64, torch.float32]))
        )

    def waits(self, *arguments):
        return arguments[5] and arguments[6] < 0

    def reference(self, old, values, new, batch_offsets, ads, broadcast, size):
        order = entries(batch_offsets, (len(new) - 1) // ads, ads, broadcast)
        moved = torch.cat(
            [values[:0], *(values[old[at] : old[at + 1]] for at in order if at is not None)]
        )
        count = len(values) if not broadcast else size if size >= 0 else len(moved)
        return torch.cat([moved, moved.new_zeros(count - len(moved))])

    def bad_arguments(self):
        old, values, new, *rest = bags(*requests(4, 3))
        return [BadInput("reordered_cat_ad_offsets describes", (old, values, new[1:], *rest))]

    def bad_contents(self):
        arguments = tensor([0, 2]), tensor([7, 8]), tensor([0, 1]), tensor([0, 1]), 1, False, -1
        return [
            BadInput(
                "reordered_cat_ad_offsets give bag 0 the range [0, 1)", arguments, tensor([7, 0])
            )
        ]
