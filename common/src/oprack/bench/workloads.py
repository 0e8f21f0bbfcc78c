"""Pieces that the packages' rows share."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .race import tensors_in
from .rows import Race, Row, find_peer


def sides_of(
    package: ModuleType, op: str, alone: bool = False, module: str = "fbgemm_gpu"
) -> dict[str, Callable[..., Any] | None]:
    """Our function and FBGEMM's op of one name, which `module` loads; or ours `alone`."""
    peer = None if alone else find_peer(module)
    return {"oprack": getattr(package, op), "fbgemm": peer and getattr(torch.ops.fbgemm, op)}


def extra(op: str, shape: str, make: Callable[..., Race], *arguments: Any) -> Row:
    """A row outside the mean, whose race is `make(*arguments, device)`."""
    return Row(op, shape, partial(make, *arguments), in_mean=False)


def jagged_lengths(count: int, most: int, skewed: bool, device: str) -> Tensor:
    """Uniform in 0 to `most`. If `skewed`, one segment has half of that same total."""
    lengths = torch.randint(most + 1, (count,), device=device)
    if skewed:
        moved = lengths // 2 + lengths % 2 * (torch.arange(count, device=device) % 2)
        lengths -= moved
        lengths[count // 3] += moved.sum()
    return lengths


def id_sampler(rows: int, count: int, exponent: float, device: str) -> Callable[[], Tensor]:
    """Ids of a Zipf law, with the popular ones scattered over the table."""
    cumulative = (torch.arange(1, rows + 1, device=device).double() ** -exponent).cumsum(0)
    scatter = torch.randperm(rows, device=device, dtype=torch.int32)

    def sample() -> Tensor:
        points = torch.rand(count, dtype=torch.float64, device=device) * cumulative[-1]
        return scatter[torch.searchsorted(cumulative, points).clamp(max=rows - 1)]

    return sample


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0)).to(lengths.dtype)


def backward_of(forward: Race) -> Race:
    """Race the gradient of the first argument alone, through autograd."""

    def inputs() -> tuple[Any, ...]:
        arguments = forward.inputs()
        leaves = [tensor.requires_grad_() for tensor in tensors_in(arguments[0])]
        results = {
            name: [tensor for tensor in tensors_in(side(*arguments)) if tensor.requires_grad]
            for name, side in forward.sides.items()
            if side is not None
        }
        return results, leaves, [torch.randn_like(result) for result in results["oprack"]]

    def gradient(name: str) -> Callable[..., Any]:
        return lambda results, leaves, seeds: torch.autograd.grad(
            results[name], leaves, seeds, retain_graph=True
        )

    sides = {name: side and gradient(name) for name, side in forward.sides.items()}
    return Race(inputs, sides, forward.floor_bytes, tolerance=forward.tolerance, queued=True)


def host_time(op: str, shape: str, make: Callable[..., Race], *given: Any, cpu: bool = True) -> Row:
    """A call on small input. Ours goes through `torch.ops`, as callers of FBGEMM's name do."""

    def race(device: str) -> Race:
        plain = make(*given, device)
        sides = {"oprack": getattr(torch.ops.oprack, op), "fbgemm": plain.sides["fbgemm"]}
        return replace(plain, sides=sides, waits=True)

    return Row(f"host time, {op}", shape, race, small=cpu, in_mean=False)


def with_gradient(row: Row) -> Row:
    """The row's call, and then the gradient of its first argument."""

    def step(side: Callable[..., Any], arguments: Any, leaves: Any, seeds: Any) -> Any:
        results = [tensor for tensor in tensors_in(side(*arguments)) if tensor.requires_grad]
        return torch.autograd.grad(results, leaves, seeds)

    def race(device: str) -> Race:
        forward = row.make(device)

        def inputs() -> tuple[Any, ...]:
            arguments, ours = forward.inputs(), forward.sides["oprack"]
            assert ours is not None
            leaves = [tensor.requires_grad_() for tensor in tensors_in(arguments[0])]
            results = [tensor for tensor in tensors_in(ours(*arguments)) if tensor.requires_grad]
            return arguments, leaves, [torch.randn_like(result) for result in results]

        sides = {name: side and partial(step, side) for name, side in forward.sides.items()}
        return replace(forward, inputs=inputs, sides={**sides}, floor_bytes=2 * forward.floor_bytes)

    return replace(row, op=f"{row.op} and its gradient", make=race)
