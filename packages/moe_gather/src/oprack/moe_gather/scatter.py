"""Adding rows to their tokens, in place.

Each destination row is summed in fp32 (fp64 for fp64), in a fixed order, and rounded once. Rows
that nothing is added to keep their bits.
"""

from torch import Tensor

from ._runtime import in_place, ops

_ADVICE = "use combine, or Tensor.index_add"
_dense = in_place(ops.scatter_add_dense_tokens.default, 0, _ADVICE)
_padded = in_place(ops.scatter_add_padded_tokens.default, 3, _ADVICE)
_first_dim = in_place(ops.scatter_add_along_first_dim.default, 0, _ADVICE)


def scatter_add_dense_tokens(
    out_tokens: Tensor,
    in_tokens: Tensor,
    token_indices: Tensor,
    valid_token_count: Tensor | None = None,
) -> None:
    """`out_tokens[token_indices[i]] += in_tokens[i]`; repeated indices accumulate.

    Args:
        out_tokens: [T, D], of a float dtype.
        in_tokens: [a, D], of the same dtype.
        token_indices: [a], int32 or int64.
        valid_token_count: one integer on the same device. Rows from that one on are skipped, and
            their indices may hold anything.
    """
    _dense(out_tokens, in_tokens, token_indices, valid_token_count)


def scatter_add_padded_tokens(
    in_tokens: Tensor, token_counts: Tensor, token_indices: Tensor, out_tokens: Tensor
) -> None:
    """`out_tokens[token_indices[j]] += in_tokens[r, j]`, where rank `r` has the expert of pair `j`.

    Args:
        in_tokens: [EP, a, D]. Each rank has a row for every pair, but fills only its own.
        token_counts: [E]. Expert `e` has the next `token_counts[e]` pairs, and lives on rank
            `e // (E // EP)`. Pairs past their sum are skipped.
        token_indices: [a], int32 or int64.
        out_tokens: [T, D], with the float dtype of `in_tokens`.
    """
    _padded(in_tokens, token_counts, token_indices, out_tokens)


def scatter_add_along_first_dim(Dst: Tensor, Src: Tensor, Index: Tensor) -> None:
    """`Dst[Index[i]] += Src[i]` for 2-D float tensors; repeated indices accumulate."""
    _first_dim(Dst, Src, Index)
