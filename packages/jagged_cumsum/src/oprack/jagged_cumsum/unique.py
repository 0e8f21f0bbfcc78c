"""Dropping repeated ids before a lookup."""

from torch import Tensor

from ._runtime import fake, ops, rows_like


def jagged_unique_indices(
    hash_size_cumsum: Tensor, hash_size_offsets: Tensor, offsets: Tensor, indices: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Find each table's distinct ids. The call waits for the GPU, to learn how many there are.

    Args:
        hash_size_cumsum: the complete sum of the features' row counts. Features that share a
            table count its rows once between them.
        hash_size_offsets: table g serves the features from entry g up to entry g + 1.
        offsets: of the bags, feature by feature; every feature has as many.
        indices: the ids. One that its table lacks is kept like any other, for the tables to treat
            by their bounds mode; on a GPU, any such id but -1 costs a second, slower sort.

    Returns new lengths and offsets, the distinct ids, sorted within each table, and for each of
    `indices` its position among those. A table's U ids are spread over its n bags, U // n to
    each, and one more to the first U % n.
    """
    return ops.jagged_unique_indices.default(hash_size_cumsum, hash_size_offsets, offsets, indices)


@fake("jagged_unique_indices")
def _results(
    hash_size_cumsum: Tensor, hash_size_offsets: Tensor, offsets: Tensor, indices: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    count = offsets.numel()
    return (
        rows_like(offsets, count - 1),
        rows_like(offsets, count),
        rows_like(indices, None),
        rows_like(indices, indices.numel()),
    )
