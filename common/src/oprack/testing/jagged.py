"""Inputs, a reference and one more test, for ops on lengths, offsets and indices."""

import contextlib
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from hypothesis import strategies
from torch import Tensor

from oprack.bench import offsets_of as offsets_of

from .conformance import Arguments
from .oracle import AgainstFbgemm
from .tensors import FLOATS, INDICES, tensors_in, to_device

Draw = Callable[..., Any]
SPREADS = ("even", "sparse", "skewed")


def random_lengths(count: int, most: int, spread: str = "even") -> Tensor:
    """Up to `most` each; if "sparse", most are 0, and if "skewed", one has half the total."""
    lengths = torch.randint(most + 1, (count,))
    if spread == "sparse":
        lengths *= torch.rand(count) < 0.02
    if spread == "skewed" and count > 0:
        lengths[count // 3] = lengths.sum()
    return lengths


def random_values(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=torch.float64).to(dtype)
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype)


def random_picks(count: int, limit: int, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.randint(max(limit, 1), (count if limit else 0,), dtype=dtype)


def draw_index_dtype(draw: Draw) -> torch.dtype:
    return draw(strategies.sampled_from(INDICES))


def draw_lengths(draw: Draw, count: int) -> Tensor:
    most = draw(strategies.sampled_from([1, 0, 5, 40]))
    lengths = random_lengths(count, most, draw(strategies.sampled_from(SPREADS)))
    return lengths.to(draw_index_dtype(draw))


def draw_values(draw: Draw, *leading: int) -> Tensor:
    row = draw(strategies.sampled_from([(), (1,), (3,), (8,), (20,), (2, 6), (0,)]))
    dtypes = (*FLOATS, *INDICES, torch.float64, torch.uint8)
    return random_values((*leading, *row), draw(strategies.sampled_from(dtypes)))


def take_rows(source: Tensor, rows: Tensor) -> Tensor:
    """`source[rows]`, with gradients that add up in fp64."""
    wide = source.double() if source.is_floating_point() else source
    return wide[rows.long()].to(source.dtype)


def segment_rows(offsets: Tensor, picks: Tensor) -> Tensor:
    """The rows of the picked segments, end to end."""
    bounds = offsets.tolist()
    runs = [torch.arange(bounds[i], bounds[i + 1]) for i in picks.tolist()]
    return torch.cat([torch.arange(0), *runs])


class SparseOp(AgainstFbgemm):
    """An op whose `index_arguments` steer its memory accesses."""

    def test_survives_damaged_indices(self, plain: Arguments, device: str) -> None:
        """Run under compute-sanitizer, this shows that every access stays in bounds."""
        rng = random.Random(0)
        refusals = []
        for _ in range(40):
            arguments = self.with_grad(to_device(plain, device))
            targets = tensors_in([arguments[i] for i in self.index_arguments])
            for target in rng.choices(targets, k=rng.randint(1, 3)):
                info, at = torch.iinfo(target.dtype), rng.randrange(target.numel())
                damage = rng.choice([-1, 0, rng.randrange(300), 10**6, info.min, info.max])
                target[torch.unravel_index(torch.tensor(at), target.shape)] = damage
            try:
                for result in self.call(*arguments):
                    if result.requires_grad:
                        result.backward(torch.ones_like(result), retain_graph=True)
                self.package.check_errors()
            except RuntimeError as error:
                refusals.append(str(error))
                with contextlib.suppress(RuntimeError):  # Kernels that were still queued.
                    self.package.check_errors()
        assert refusals
        assert all(message.startswith((self.name, "_")) for message in refusals), refusals
        self.check(plain, to_device(plain, device))
