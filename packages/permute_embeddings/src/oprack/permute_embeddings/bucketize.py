"""Sending ids to the ranks that hold their rows.

Ids are int32 or int64, and are read as unsigned. `weights` is [N, ...] of any dtype, and has a
gradient. The new lengths keep the dtype of `lengths`; ids and positions have that of `indices`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._runtime import by_position, call, define_op, fake, gradient, ops

Buckets = tuple[Tensor, Tensor, Tensor | None, Tensor | None]
BlockBuckets = tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]


def block_bucketize_sparse_features(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: Tensor,
    my_size: int,
    weights: Tensor | None = None,
    batch_size_per_feature: Tensor | None = None,
    max_B: int = -1,
    block_bucketize_pos: Sequence[Tensor] | None = None,
    keep_orig_idx: bool = False,
    total_num_blocks: Tensor | None = None,
    keep_orig_idx_per_feature: Tensor | None = None,
) -> BlockBuckets:
    """Split each bag among W = `my_size` ranks that hold blocks of rows, keeping its order.

    With s the feature's block size, an id below s * W goes to rank `id // s` as `id % s`. Any
    other goes to rank `id % W` as `id // W`. Ids are read as unsigned, but -1, which tables take
    for padding, stays -1 unless s is 0.

    Args:
        lengths: of the bags, feature by feature.
        indices: their ids.
        bucketize_pos: whether to return each new id's position in its original bag.
        sequence: whether to return the new position of each of `indices`.
        block_sizes: s, for each feature.
        my_size: W.
        weights: a row for each id.
        batch_size_per_feature: each feature's number of bags, if they differ.
        max_B: a hint, which is ignored.
        block_bucketize_pos: for uneven shards, each feature's W + 1 boundaries. An id between two
            goes to that rank, less the lower one, and any other as above. If s is 0, the rank is
            instead that of `id % G * last boundary // G`, and the new id is `id // G`.
        keep_orig_idx: leave the ids as they are.
        total_num_blocks: each feature's G blocks, k = G / W to a rank; by default W. An id below
            s * G goes to `id // (s * k)` as `id % (s * k)`, others to `id % G // k` as `id // G`.
        keep_orig_idx_per_feature: bools, in place of `keep_orig_idx`.

    Returns flat [W, bags] lengths, the ids in that order, their weights, and the two kinds of
    positions. Each of the last three is None unless asked for.
    """
    return call(
        ops.block_bucketize_sparse_features.default,
        lengths,
        indices,
        bucketize_pos,
        sequence,
        block_sizes,
        my_size,
        weights,
        batch_size_per_feature,
        max_B,
        block_bucketize_pos,
        keep_orig_idx,
        total_num_blocks,
        keep_orig_idx_per_feature,
    )


def block_bucketize_sparse_features_inference(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: Tensor,
    my_size: int,
    weights: Tensor | None = None,
    batch_size_per_feature: Tensor | None = None,
    max_B: int = -1,
    block_bucketize_pos: Sequence[Tensor] | None = None,
    return_bucket_mapping: bool = False,
    keep_orig_idx: bool = False,
    total_num_blocks: Tensor | None = None,
    keep_orig_idx_per_feature: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """`block_bucketize_sparse_features`, with a sixth result: the rank of each of `indices`.

    That is None unless `return_bucket_mapping` is set.
    """
    options = weights, batch_size_per_feature, max_B, block_bucketize_pos, keep_orig_idx
    new_lengths, new_indices, new_weights, positions, places = block_bucketize_sparse_features(
        *(lengths, indices, bucketize_pos, sequence or return_bucket_mapping, block_sizes, my_size),
        *options,
        total_num_blocks,
        keep_orig_idx_per_feature,
    )
    ranks = None
    if return_bucket_mapping and places is not None:
        ends = new_lengths.view(my_size, lengths.numel()).sum(1).cumsum(0)
        ranks = torch.searchsorted(ends, places, right=True).to(indices.dtype)
    return new_lengths, new_indices, new_weights, positions, places if sequence else None, ranks


define_op(
    "block_bucketize_sparse_features_inference(Tensor lengths, Tensor indices, bool bucketize_pos, "
    "bool sequence, Tensor block_sizes, SymInt my_size, Tensor? weights=None, "
    "Tensor? batch_size_per_feature=None, SymInt max_B=-1, Tensor[]? block_bucketize_pos=None, "
    "bool return_bucket_mapping=False, bool keep_orig_idx=False, Tensor? total_num_blocks=None, "
    "Tensor? keep_orig_idx_per_feature=None) -> "
    "(Tensor, Tensor, Tensor?, Tensor?, Tensor?, Tensor?)",
    block_bucketize_sparse_features_inference,
)


def bucketize_sparse_features(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    my_size: int,
    weights: Tensor | None = None,
) -> Buckets:
    """Send each id to rank `id % my_size` as `id // my_size`.

    Returns the first four results of `block_bucketize_sparse_features`.
    """
    op = ops.bucketize_sparse_features.default
    return call(op, lengths, indices, bucketize_pos, my_size, weights)


def _like(tensor: Tensor | None, wanted: bool = True) -> Tensor | None:
    return tensor.new_empty(tensor.shape) if wanted and tensor is not None else None


@fake("bucketize_sparse_features")
def _buckets(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    my_size: int,
    weights: Tensor | None = None,
) -> Buckets:
    new_lengths = lengths.new_empty((my_size * lengths.numel(),))
    return (
        new_lengths,
        indices.new_empty(indices.shape),
        _like(weights),
        _like(indices, bucketize_pos),
    )


@fake("block_bucketize_sparse_features")
def _block_buckets(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: Tensor,
    my_size: int,
    weights: Tensor | None = None,
    *options: Any,
) -> BlockBuckets:
    return *_buckets(lengths, indices, bucketize_pos, my_size, weights), _like(indices, sequence)


def _positions(
    lengths: Tensor, indices: Tensor, sizes: Tensor, ranks: int, *options: Any
) -> Tensor:
    op = ops.block_bucketize_sparse_features.default
    return call(op, lengths, indices, False, True, sizes, ranks, None, *options)[4]


def _save(ctx: Any, positions: Tensor, weights_at: int) -> None:
    ctx.save_for_backward(positions)
    ctx.weights_at = weights_at
    ctx.set_materialize_grads(False)


def _save_block_positions(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    lengths, indices, _, sequence, sizes, ranks, _, *options = inputs
    _save(ctx, output[4] if sequence else _positions(lengths, indices, sizes, ranks, *options), 6)


def _save_positions(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    lengths, indices, _, ranks, _ = inputs
    _save(ctx, _positions(lengths, indices, indices.new_zeros(1), ranks), 4)


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
    grad = grads[2]
    weights = None if grad is None else grad.index_select(0, ctx.saved_tensors[0])
    return by_position(ctx, {ctx.weights_at: weights})


gradient("block_bucketize_sparse_features", _backward, _save_block_positions)
gradient("bucketize_sparse_features", _backward, _save_positions)
