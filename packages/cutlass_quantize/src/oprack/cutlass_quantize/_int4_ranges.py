"""Chooses the range of each INT4 group, from the weights alone."""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._chunks import row_chunks
from .int4 import _LEAST_RANGE, _as_int4, _by_group, _groups, pack_int4

# The shares of a group's range that a candidate cuts from its two ends. The first cuts nothing.
_CUTS = [(0.0, 0.0), *itertools.product((-0.01, 0.01, 0.03, 0.05, 0.07), repeat=2)]
_MOST_IMPORTANCE = 100


def _importance(weight: Tensor) -> Tensor:
    """What an error costs in each column: training gives small weights to inputs that are large."""
    sums = weight.new_zeros(weight.shape[1], dtype=torch.float64)
    for rows in row_chunks(weight):
        sums += weight[rows].float().square().sum(0, dtype=torch.float64)
    energy = sums.float()
    return (
        (energy.nanmedian() / energy).nan_to_num(1).clamp(max=_MOST_IMPORTANCE).bfloat16().float()
    )


def _fit_rows(weight: Tensor, importance: Tensor, group_size: int) -> tuple[Tensor, Tensor, Tensor]:
    groups = _groups("quantize_model", weight, group_size, partial_group=True)
    importance = pad(importance, (0, -len(importance) % group_size)).view(-1, group_size)
    low, high = groups.aminmax(dim=2, keepdim=True)
    span = (high - low).clamp(min=_LEAST_RANGE)
    best: list[Tensor] = []
    for below, above in _CUTS:
        scale = (span * ((1 - below - above) / 15)).bfloat16().float()
        zero = (low + below * span + 8 * scale).bfloat16().float()
        centred = groups - zero
        errors = (centred / scale).round_().clamp_(-8, 7).mul_(scale).sub_(centred).square_()
        # In fp64 the order of the sum decides no comparison, so all devices choose alike.
        tried = [errors.mul_(importance).sum(2, keepdim=True, dtype=torch.float64), scale, zero]
        better = tried[0] < (best or tried)[0]
        best = [
            torch.where(better, new, old) for new, old in zip(tried, best or tried, strict=True)
        ]
    _, scale, zero = best
    q = _as_int4(((groups - zero) / scale).round_(), weight)
    return pack_int4(q), _by_group(scale), _by_group(zero)


def fit_int4(weight: Tensor, group_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return packed codes, scales and zeros, from the candidate range with the least error."""
    if group_size < 1:
        raise ValueError(f"group_size must be positive, but is {group_size}")
    outputs, inputs = weight.shape
    codes = weight.new_empty(outputs, -(-inputs // 2), dtype=torch.int8)
    scale, zero = (
        weight.new_empty(-(-inputs // group_size), outputs, dtype=torch.bfloat16) for _ in range(2)
    )
    if chunks := row_chunks(weight):
        importance = _importance(weight)
    for rows in chunks:
        codes[rows], scale[:, rows], zero[:, rows] = _fit_rows(weight[rows], importance, group_size)
    return codes, scale, zero
