"""Batching the requests of a ranker, each of which has its own number of ads."""

from torch import Tensor

from ._runtime import call, fake, no_gradient, ops, rows_like


def reorder_batched_ad_lengths(
    cat_ad_lengths: Tensor,
    batch_offsets: Tensor,
    num_ads_in_batch: int,
    broadcast_lengths: bool = False,
    max_batch_size: int = 0,
) -> Tensor:
    """Reorder flat lengths from [request][feature][ad] to [feature][request][ad].

    Args:
        batch_offsets: where each request's ads start, and then `num_ads_in_batch`.
        broadcast_lengths: the input has one length for each request and feature, which all of the
            request's ads get.
        max_batch_size: if positive, each feature is padded with zeros to this many ads.
    """
    op = ops.reorder_batched_ad_lengths.default
    return call(
        op, cat_ad_lengths, batch_offsets, num_ads_in_batch, broadcast_lengths, max_batch_size
    )


def reorder_batched_ad_indices(
    cat_ad_offsets: Tensor,
    cat_ad_indices: Tensor,
    reordered_cat_ad_offsets: Tensor,
    batch_offsets: Tensor,
    num_ads_in_batch: int,
    broadcast_indices: bool = False,
    num_indices_after_broadcast: int = -1,
) -> Tensor:
    """Move the bags, of any dtype, as `reorder_batched_ad_lengths` moves their lengths.

    Args:
        cat_ad_offsets, reordered_cat_ad_offsets: the offsets of the old and of the new lengths.
        num_ads_in_batch: with padded lengths, their `max_batch_size`.
        num_indices_after_broadcast: the result's size when broadcasting. Without it, such a call
            waits for the GPU.
    """
    offsets = reordered_cat_ad_offsets, batch_offsets
    options = num_ads_in_batch, broadcast_indices, num_indices_after_broadcast
    op = ops.reorder_batched_ad_indices.default
    return call(op, cat_ad_offsets, cat_ad_indices, *offsets, *options)


@fake("reorder_batched_ad_lengths")
def _lengths(
    lengths: Tensor, batch_offsets: Tensor, ads: int, broadcast: bool = False, padded: int = 0
) -> Tensor:
    each = batch_offsets.shape[0] - 1 if broadcast else ads
    features = lengths.shape[0] // each if each else 0
    return lengths.new_empty(features * (padded if padded > 0 else ads))


@fake("reorder_batched_ad_indices")
def _indices(
    old_offsets: Tensor,
    indices: Tensor,
    new_offsets: Tensor,
    batch_offsets: Tensor,
    ads: int,
    broadcast: bool = False,
    size: int = -1,
) -> Tensor:
    if not broadcast:
        return indices.new_empty(indices.shape)
    return rows_like(indices, size if size >= 0 else None)


no_gradient("reorder_batched_ad_lengths", "it prepares requests for serving")
no_gradient("reorder_batched_ad_indices", "it prepares requests for serving")
