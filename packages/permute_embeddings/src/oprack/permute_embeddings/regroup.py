"""Regrouping pooled embeddings by feature name."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ._runtime import define_op, fake, ops, refuse_forward_mode
from .permute import permute_multi_embedding

Names = Sequence[Sequence[str]]
Widths = Sequence[Sequence[int]]


def _plan(op: str, keys: Names, lengths: Widths, groups: Names) -> tuple[list[int], list[int]]:
    """Return the flat `permutes` table and the output widths."""
    if [len(names) for names in keys] != [len(widths) for widths in lengths]:
        raise ValueError(f"{op}: lengths must give one width per key, but is {lengths} for {keys}")
    places: dict[str, tuple[int, int, int]] = {}
    for tensor, (names, widths) in enumerate(zip(keys, lengths, strict=True)):
        column = 0
        for name, width in zip(names, widths, strict=True):
            if width < 0:
                raise ValueError(f"{op}: lengths gives {name!r} the negative width {width}")
            if column + width >= 2**31:
                raise ValueError(f"{op}: lengths[{tensor}] adds up to more than int32 holds")
            if name not in places:
                places[name] = (tensor, column, width)
            column += width

    table: list[int] = []
    out_lengths = []
    uses: dict[str, list[int]] = {}
    for output, group in enumerate(groups):
        out_column = 0
        for name in group:
            if name not in places:
                raise IndexError(f"{op}: groups[{output}] names {name!r}, which is not in keys")
            tensor, column, width = places[name]
            uses.setdefault(name, []).append(len(table) // 6)
            table += [tensor, output, column, out_column, width, 0]
            out_column += width
        out_lengths.append(out_column)

    # FBGEMM's links: +next for the first use of a repeated key, then -next, and last -P.
    for rows in uses.values():
        if len(rows) > 1:
            for row, following in zip(rows, [*rows[1:], len(table) // 6], strict=True):
                table[row * 6 + 5] = following if row == rows[0] else -following
    return table, out_lengths


def _arguments(
    op: str, embs: Tensor, keys: Names, lengths: Widths, groups: Names
) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    table, out_lengths = _plan(op, keys, lengths, groups)
    like = embs.detach()
    return (
        ops._int32_constant.default(like, table).view(len(table) // 6, 6),
        ops._int32_constant.default(like, [sum(widths) for widths in lengths]),
        ops._int32_constant.default(like, out_lengths),
        out_lengths,
    )


def kt_regroup_arguments(
    embs: Tensor, keys: Names, lengths: Widths, groups: Names
) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    """Plan a regrouping: the last four arguments of `permute_multi_embedding`.

    Args:
        embs: any tensor; only its device is used.
        keys: the feature names in each input, left to right. Of equal names, the first counts.
        lengths: the widths of those features.
        groups: the feature names in each output. A name may be used many times, or never.

    Returns int32 `permutes`, `in_shapes` and `out_shapes`, and the list `out_lengths`.
    """
    return _arguments("kt_regroup_arguments", embs, keys, lengths, groups)


def regroup_keyed_tensor(
    pooled_embs: Sequence[Tensor], keys: Names, lengths: Widths, groups: Names
) -> list[Tensor]:
    """`kt_regroup_arguments` and `permute_multi_embedding` in one call, planning each time."""
    op = "regroup_keyed_tensor"
    refuse_forward_mode(op, pooled_embs)
    if not pooled_embs or len(pooled_embs) != len(lengths):
        raise ValueError(
            f"{op}: pooled_embs has {len(pooled_embs)} tensors for {len(lengths)} lengths"
        )
    for i, (embs, widths) in enumerate(zip(pooled_embs, lengths, strict=True)):
        if embs.dim() != 2 or embs.shape[1] != sum(widths):
            raise ValueError(
                f"{op}: pooled_embs[{i}] has shape {list(embs.shape)}, "
                f"but lengths[{i}] adds up to {sum(widths)}"
            )
    plan = _arguments(op, pooled_embs[0], keys, lengths, groups)
    return permute_multi_embedding(pooled_embs, *plan)


class Regroup(torch.nn.Module):
    """Regroups pooled embeddings by feature name, with a plan that is made once.

    It takes the arguments of `kt_regroup_arguments`, and is called with the list of [B, W_i]
    tensors. The plan follows the module to any device, and is not part of its `state_dict`.
    """

    permutes: Tensor
    in_shapes: Tensor
    out_shapes: Tensor

    def __init__(
        self, keys: Names, lengths: Widths, groups: Names, device: torch.device | str | None = None
    ) -> None:
        super().__init__()
        self._table, self.out_lengths = _plan("Regroup", keys, lengths, groups)
        self.in_lengths = [sum(widths) for widths in lengths]
        self._place_plan(device)

    def _place_plan(self, device: torch.device | str | None) -> None:
        def place(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        self.register_buffer("permutes", place(self._table).view(-1, 6), persistent=False)
        self.register_buffer("in_shapes", place(self.in_lengths), persistent=False)
        self.register_buffer("out_shapes", place(self.out_lengths), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Regroup":
        # `to_empty` and `type` would spoil the plan, and no `state_dict` would restore it.
        plan = self.permutes, self.in_shapes, self.out_shapes
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if self.permutes.device == plan[0].device:
            self.permutes, self.in_shapes, self.out_shapes = plan
        else:
            self._place_plan(self.permutes.device)
        return self

    def forward(self, pooled_embs: Sequence[Tensor]) -> list[Tensor]:
        """Return a tensor for each group."""
        plan = self.permutes, self.in_shapes, self.out_shapes, self.out_lengths
        return permute_multi_embedding(pooled_embs, *plan)

    def extra_repr(self) -> str:
        return f"{self.in_lengths} -> {self.out_lengths}"


@fake("_int32_constant")
def _constant(like: Tensor, values: list[int]) -> Tensor:
    return like.new_empty((len(values),), dtype=torch.int32)


# The stable ABI leaks each `str` that it passes, so these two are written in Python.
define_op(
    "kt_regroup_arguments(Tensor embs, str[][] keys, int[][] lengths, str[][] groups)"
    " -> (Tensor, Tensor, Tensor, int[])",
    kt_regroup_arguments,
)
define_op(
    "regroup_keyed_tensor(Tensor[] pooled_embs, str[][] keys, int[][] lengths, str[][] groups)"
    " -> Tensor[]",
    regroup_keyed_tensor,
)
