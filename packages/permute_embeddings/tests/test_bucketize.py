import bisect
import functools

import pytest
import torch
from hypothesis import strategies as st
from torch import tensor

from oprack import permute_embeddings
from oprack.permute_embeddings import block_bucketize_sparse_features, bucketize_sparse_features
from oprack.testing import BadInput, assert_same_bits
from oprack.testing.jagged import (
    SparseOp,
    draw_index_dtype,
    draw_lengths,
    draw_values,
    offsets_of,
    random_lengths,
    random_values,
)
from oprack.testing.tensors import map_tensors

OPTIONS = {
    "weights": None,
    "batch_size_per_feature": None,
    "max_B": -1,
    "block_bucketize_pos": None,
    "keep_orig_idx": False,
    "total_num_blocks": None,
    "keep_orig_idx_per_feature": None,
}


@functools.cache
def shard(value, size, ranks, blocks, boundaries):
    if boundaries is None:
        share = blocks // ranks
        if value < size * blocks:
            return divmod(value, size * share)
        return value % blocks // share, value // blocks
    place = value if size else value % blocks * boundaries[-1] // blocks
    if not boundaries[0] <= place < boundaries[-1]:
        return value % ranks, value // ranks
    rank = bisect.bisect_right(boundaries, place) - 1
    return rank, value - boundaries[rank] if size else value // blocks


def block_reference(lengths, indices, with_places, sequence, block_sizes, ranks, *options):
    weights, batches, _, boundaries, keep, blocks, keeps = options
    block_sizes, batches, blocks, keeps, boundaries = map_tensors(
        torch.flatten, [block_sizes, batches, blocks, keeps, boundaries]
    )
    features, bags, span = len(block_sizes), lengths.numel(), 256**indices.itemsize
    batches = tensor([bags // max(features, 1)] * features) if batches is None else batches
    rules = [
        (
            int(block_sizes[f]),
            ranks,
            ranks if blocks is None else int(blocks[f]),
            None if boundaries is None else tuple(boundaries[f].tolist()),
        )
        for f in range(features)
    ]
    keeps = [keep] * features if keeps is None else keeps.tolist()
    bag_of = torch.arange(bags).repeat_interleave(lengths.flatten().long())
    feature_of = torch.arange(features).repeat_interleave(batches.long())[bag_of]
    ranks_of, new_ids = [], []
    for value, f in zip(indices.tolist(), feature_of.tolist(), strict=True):
        rank, new_id = shard(value % span, *rules[f])
        ranks_of.append(rank)
        kept = keeps[f] or (value == -1 and rules[f][0] > 0)
        new_ids.append(value if kept else new_id - span * (new_id >= span // 2))
    buckets = tensor(ranks_of).long() * bags + bag_of
    order = buckets.argsort(stable=True)
    places = torch.arange(len(indices)) - offsets_of(lengths)[bag_of]
    return (
        buckets.bincount(minlength=ranks * bags).to(lengths.dtype),
        tensor(new_ids, dtype=indices.dtype)[order],
        None if weights is None else weights[order],
        places[order].to(indices.dtype) if with_places else None,
        order.argsort().to(indices.dtype) if sequence else None,
    )


def random_ids(count, top, dtype):
    """Most are below `top`; some are anywhere in the dtype."""
    near = torch.randint(top, (count,), dtype=dtype)
    return near.where(torch.rand(count) < 0.9, random_values((count,), dtype))


def sharded(lengths, sizes, ranks, dtype=torch.int64, flags=(True, True), **options):
    ids = random_ids(int(lengths.sum()), 1200, dtype)
    if callable(options.get("weights")):
        options["weights"] = options["weights"](len(ids))
    return lengths, ids, *flags, tensor(sizes, dtype=dtype), ranks, *(OPTIONS | options).values()


def uneven(features, ranks):
    return [offsets_of(random_lengths(ranks, 1500 // ranks)) for _ in range(features)]


def every_option():
    return sharded(
        random_lengths(90, 20),
        [100, 0, 7],
        4,
        weights=torch.randn,
        batch_size_per_feature=tensor([50, 10, 30]),
        max_B=50,
        block_bucketize_pos=uneven(3, 4),
        total_num_blocks=tensor([4, 12, 8]),
        keep_orig_idx_per_feature=tensor([False, False, True]),
    )


class TestBlockBucketize(SparseOp):
    package = permute_embeddings
    name = "block_bucketize_sparse_features"
    index_arguments = (0, 1, 4, 7, 9, 11)
    reference = staticmethod(block_reference)

    def samples(self):
        bags, pooled = random_lengths, (False, False)
        return {
            "every-option": every_option,
            "pooled": lambda: sharded(bags(60, 9).int(), [300, 50], 3, torch.int32, pooled),
            "weighted-pooled": lambda: sharded(
                bags(60, 9), [300], 3, flags=pooled, weights=torch.randn
            ),
            "weight-rows": lambda: sharded(
                bags(60, 9), [9], 2, weights=lambda n: torch.randn(n, 3).half()
            ),
            "blocks": lambda: sharded(
                bags(300, 9), [50, 0, 3], 2, total_num_blocks=tensor([8, 6, 2])
            ),
            "huge-blocks": lambda: sharded(
                bags(300, 9), [2**62, 2**61, 2**63 - 1], 2, total_num_blocks=tensor([2, 6, 2])
            ),
            "kept": lambda: sharded(bags(20, 9), [100], 8, keep_orig_idx=True),
            "skewed": lambda: sharded(bags(2000, 30, "skewed").int(), [100, 150], 8),
            "long-bags": lambda: sharded(bags(12, 5000), [100, 150], 5),
            "mostly-empty": lambda: sharded(bags(200_000, 1, "sparse"), [100, 150], 2),
            "many-ranks": lambda: sharded(bags(40, 300), [2, 0], 600),
            "one-rank": lambda: sharded(bags(40, 9), [500], 1),
            "no-ids": lambda: sharded(bags(6, 0), [5, 5], 3, weights=torch.randn),
            "no-features": lambda: sharded(bags(0, 0), [], 3),
        }

    def draw(self, draw):
        features, ranks = draw(st.integers(1, 4)), draw(st.integers(1, 9) | st.just(300))
        dtype, options = draw_index_dtype(draw), {"keep_orig_idx": draw(st.booleans())}

        def each(strategy):
            return draw(st.lists(strategy, min_size=features, max_size=features))

        bags = features * draw(st.integers(0, 40))
        if draw(st.booleans()):
            batches = tensor(each(st.integers(0, 40)))
            bags, options["batch_size_per_feature"] = int(batches.sum()), batches
        if draw(st.booleans()):
            options["weights"] = lambda count: draw_values(draw, count)
        if draw(st.booleans()):
            options["block_bucketize_pos"] = uneven(features, ranks)
        if draw(st.booleans()):
            options["total_num_blocks"] = tensor(each(st.integers(1, 4))) * ranks
        if draw(st.booleans()):
            options["keep_orig_idx_per_feature"] = tensor(each(st.booleans()))
        sizes = each(st.sampled_from([100, 0, 1, 7, 1000]))
        flags = draw(st.tuples(st.booleans(), st.booleans()))
        return sharded(draw_lengths(draw, bags), sizes, ranks, dtype, flags, **options)

    def for_fbgemm(self, lengths, indices, *rest):
        *plain, weights, batches, max_B, boundaries, keep, blocks, keeps = rest
        return (
            lengths,
            indices,
            *plain,
            None if weights is None else torch.randn(len(indices)),
            None if batches is None else batches.to(lengths.dtype),
            max_B,
            boundaries and [each.to(indices.dtype) for each in boundaries],
            keep,
            None if blocks is None else blocks.to(indices.dtype),
            keeps,
        )

    def bad_arguments(self):
        def case(message, lengths=(1, 1), ranks=2, **options):
            return BadInput(message, sharded(tensor(lengths), [3, 3], ranks, **options))

        pair, three = tensor([0, 1]), tensor([0, 1, 2])
        return [
            case("my_size must be from 1 to 2^31 - 1, but is 0", ranks=0),
            case("lengths has 3 bags, which 2 features cannot share", lengths=(1, 1, 1)),
            case("weights has shape [3], but indices has 2 rows", weights=three),
            case("batch_size_per_feature has shape [3], but", batch_size_per_feature=three),
            case("total_num_blocks has shape [3], but", total_num_blocks=three),
            case("block_bucketize_pos holds 1 tensors, but", block_bucketize_pos=[three]),
            case("block_bucketize_pos[1] has shape [2], but", block_bucketize_pos=[three, pair]),
            case("keep_orig_idx_per_feature must be bool", keep_orig_idx_per_feature=pair),
            case("keep_orig_idx_per_feature has shape [3]", keep_orig_idx_per_feature=three.bool()),
        ]

    def bad_contents(self):
        def case(message, result, lengths=(1, 2), size=4, **options):
            start = (tensor(lengths), tensor([5, 1, 6]), False, True, tensor([size]), 2)
            arguments = (*start, *(OPTIONS | options).values())
            return BadInput(message, arguments, tuple(map(tensor, result)))

        usual = [0, 1, 1, 1], [1, 1, 2], [1, 0, 2]
        cyclic = [0, 1, 1, 1], [3, 2, 0], [1, 2, 0]
        return [
            case("lengths add up to 2, but", ([0, 1, 1, 0], [1, 1, 0], [1, 0, 0]), (1, 1)),
            case("lengths add up to 4, but indices has 3 ids", usual, (1, 3)),
            case("lengths[0] is -1, but", ([0, 1, 0, 2], *usual[1:]), (-1, 3)),
            case("block_sizes[0] is -4: negative", cyclic, size=-4),
            case(
                "block_sizes[0] is 4611686018427387904:",
                ([1, 1, 0, 1], [1, 0, 1], [0, 1, 2]),
                size=2**62,
                total_num_blocks=tensor([4]),
            ),
            case("total_num_blocks[0] is 3, no", usual, total_num_blocks=tensor([3])),
            case("batch_size_per_feature adds up to 1,", usual, batch_size_per_feature=tensor([1])),
            case(
                "block_bucketize_pos[0][2] is 0,", cyclic, block_bucketize_pos=[tensor([0, 4, 0])]
            ),
        ]


def cyclic(lengths, ranks, dtype, with_places, weights=None):
    ids = random_ids(int(lengths.sum()), 1200, dtype)
    return lengths, ids, with_places, ranks, weights and weights(len(ids))


class TestBucketize(SparseOp):
    package = permute_embeddings
    name = "bucketize_sparse_features"
    index_arguments = (0, 1)
    traced_samples = 1

    def samples(self):
        return {
            "weighted": lambda: cyclic(random_lengths(90, 20), 3, torch.int64, True, torch.randn),
            "plain": lambda: cyclic(random_lengths(900, 20).view(3, 300), 8, torch.int32, False),
            "no-bags": lambda: cyclic(random_lengths(0, 0), 2, torch.int64, True),
        }

    def draw(self, draw):
        lengths, ranks = draw_lengths(draw, draw(st.integers(0, 200))), draw(st.integers(1, 40))
        weights = functools.partial(draw_values, draw) if draw(st.booleans()) else None
        return cyclic(lengths, ranks, draw_index_dtype(draw), draw(st.booleans()), weights)

    def for_fbgemm(self, lengths, indices, with_places, ranks, weights):
        weights = None if weights is None else torch.randn(len(indices))
        return lengths.to(indices.dtype), indices, with_places, ranks, weights

    def reference(self, lengths, indices, with_places, ranks, weights):
        options = (OPTIONS | {"weights": weights}).values()
        return block_reference(lengths, indices, with_places, False, tensor([0]), ranks, *options)

    def bad_arguments(self):
        ones = tensor([1])
        return [
            BadInput("my_size must be from 1 to 2^31 - 1, but is -1", (ones, ones, False, -1)),
            BadInput("indices must be 1-D", (ones, ones[None], False, 2)),
            BadInput("indices must be int32 or int64", (ones, ones.float(), False, 2)),
        ]

    def bad_contents(self):
        arguments = (tensor([1]), tensor([5, 4]), False, 2, tensor([7.0, 8]))
        result = tensor([0, 1]), tensor([2, 0]), tensor([7.0, 0])
        return [BadInput("lengths add up to 1, but indices has 2 ids", arguments, result)]


def test_worked_example(device):
    lengths, ids, sizes = (tensor(x, device=device) for x in ([2, 2], [5, 2, 7, 40], [3]))
    results = block_bucketize_sparse_features(lengths, ids, True, True, sizes, 3)
    assert [x if x is None else x.tolist() for x in results] == [
        [1, 0, 1, 1, 0, 1],
        [2, 2, 13, 1],
        None,
        [1, 0, 1, 0],
        [1, 0, 3, 2],
    ]


@pytest.mark.large
def test_more_than_2_31_elements(device):
    ids = torch.arange(1024, dtype=torch.int32, device=device).repeat(2**21 + 1)
    lengths = tensor([2**31, 1024], device=device)
    new_lengths, new_ids, _, _ = bucketize_sparse_features(lengths, ids, False, 2)
    assert new_lengths.tolist() == [2**30, 512] * 2
    assert (new_ids.view(-1, 512) == ids[:512]).all()


@pytest.mark.parametrize("blocks", [2**32, 2**32 + 4, 2**40, 2**62])
@pytest.mark.parametrize("end", [2**32 - 4, 2**39, 2**63 - 4])
def test_very_many_blocks_spread_evenly_over_the_boundaries(device, blocks, end):
    """The ids lie in the middle of each quarter of the blocks."""
    ids = [blocks // 8 * eighth for eighth in (7, 1, 5, 3)]
    boundaries = [end // 4 * rank for rank in range(5)]
    lengths, ids, sizes, boundaries, total = (
        tensor(x, device=device) for x in ([4], ids, [0], boundaries, [blocks])
    )
    options = {"block_bucketize_pos": [boundaries], "total_num_blocks": total}
    results = block_bucketize_sparse_features(lengths, ids, False, True, sizes, 4, **options)
    assert results[0].tolist() == [1, 1, 1, 1]
    assert results[4].tolist() == [3, 0, 2, 1]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_padding_stays_padding(device, dtype):
    lengths, ids, sizes = (tensor(x, dtype=dtype, device=device) for x in ([3], [7, -1, 2], [5]))
    new_ids = block_bucketize_sparse_features(lengths, ids, False, False, sizes, 2)[1]
    assert new_ids.tolist() == [2, 2, -1]


@pytest.mark.parametrize("sequence", [False, True])
def test_the_inference_op_also_gives_each_ids_rank(device, sequence):
    lengths, ids = tensor([3, 0, 2], device=device), tensor([9, 0, 4, 13, 8], device=device).int()
    arguments = lengths, ids, True, sequence, tensor([4], device=device), 3, ids.float()
    op = torch.ops.oprack.block_bucketize_sparse_features_inference
    compiled = torch.compile(op.default, fullgraph=True, backend="aot_eager")
    for call in (op, compiled):
        *usual, ranks = call(*arguments, return_bucket_mapping=True)
        assert_same_bits(usual, torch.ops.oprack.block_bucketize_sparse_features(*arguments))
        assert_same_bits(ranks, tensor([2, 0, 1, 1, 2]).int())
    assert op(*arguments)[5] is None
