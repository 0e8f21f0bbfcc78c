"""An experts layer, from tokens and a router's choices to the combined output.

It races SGLang's kernel if that package is installed, and needs transformers and moe_gather.
"""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import sglang_experts
import torch
from torch import Tensor
from transformers import Qwen3MoeConfig
from transformers.integrations.moe import grouped_mm_experts_forward
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from oprack import cutlass_quantize as ours
from oprack.bench import timing
from oprack.bench.report import describe_run, experts_tables
from oprack.moe_gather.transformers_backend import _unfused_forward, experts_forward, register

Sets = Sequence[tuple[Tensor, ...]]
Times = dict[str, float]
TOKENS = 1, 16, 256, 4096


@dataclass(frozen=True)
class Shape:
    experts: int
    top_k: int
    width: int
    inner: int

    def __str__(self) -> str:
        return f"E={self.experts} k={self.top_k} H={self.width} I={self.inner}"

    def module(self) -> Any:
        config = Qwen3MoeConfig(
            hidden_size=self.width, moe_intermediate_size=self.inner, num_experts=self.experts
        )
        with torch.device("cuda"):
            module = Qwen3MoeExperts(config).bfloat16()  # type: ignore[no-untyped-call]
        for weight in module.parameters():
            torch.nn.init.normal_(weight, std=0.02)
        return module

    def inputs(self, tokens: int, skewed: bool = False) -> Sets:
        """With `skewed`, an expert's share of the choices falls as one over its rank."""
        shares = 1 / torch.arange(1.0, self.experts + 1, device="cuda") ** int(skewed)

        def one() -> tuple[Tensor, ...]:
            ids = shares[torch.randperm(self.experts)].expand(tokens, -1).multinomial(self.top_k)
            return torch.randn(tokens, self.width).bfloat16(), ids, torch.rand(ids.shape).softmax(1)

        with torch.device("cuda"):
            return [one() for _ in range(timing.GRAPH_CALLS)]


SHAPES = Shape(128, 8, 2048, 768), Shape(8, 2, 4096, 14336)


def in_format(module: Any, format: str) -> dict[str, Any]:
    """The weights' arguments for `fused_experts`."""
    given: dict[str, Any] = {"block_size": (128, 128)} if format == "block FP8" else {}
    for name in ("gate_up", "down"):
        weight = getattr(module, f"{name}_proj").detach()
        experts, rows = len(weight), weight.flatten(0, 1)
        if format == "INT4":
            q, *groups = ours.int4_row_quantize_zp(rows)
            scale, zero = (
                g.unflatten(1, (experts, -1)).transpose(0, 1).bfloat16().contiguous()
                for g in groups
            )
            given |= {f"{name}_scale": scale, f"{name}_zero": zero}
            rows = ours.pack_int4(q)
        elif format != "bf16":
            blocks = format == "block FP8"
            rows, scale = (
                ours.quantize_fp8_block(rows, 128, 128)
                if blocks
                else ours.quantize_fp8_per_row(rows)
            )
            given[f"{name}_scale"] = scale.unflatten(0, (experts, -1))
        given[f"{name}_proj"] = rows.unflatten(0, (experts, -1))
    return given


def race(sides: dict[str, Callable[..., Any]], sets: Sets, rounds: int, timer: Any) -> Times:
    for side in sides.values():
        side(*sets[0])
    return timing.medians({name: timer(side, sets) for name, side in sides.items()}, rounds)


def agree(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    if not (actual.float() - expected.float()).norm() <= tolerance * expected.float().norm():
        raise RuntimeError("the sides disagree")


def best_sglang(shape: Shape, given: dict[str, Any], sets: Sets) -> Callable[..., Tensor]:
    tiles = sglang_experts.tiles(shape.experts, shape.inner, len(sets[0][0]), "block_size" in given)
    layers = [
        sglang_experts.layer(tile, [ids for _, ids, _ in sets], shape.experts) for tile in tiles
    ]
    sides: dict[str, Any] = {str(i): partial(each, **given) for i, each in enumerate(layers)}
    times = race(sides, sets, 1, timing.graph_timer)
    return sides[min(times, key=times.__getitem__)]


@torch.no_grad()
def forward(shape: Shape, module: Any, rounds: int, rate: float) -> Iterator[tuple[str, Times]]:
    formats = {name: in_format(module, name) for name in ("bf16", "FP8", "block FP8", "INT4")}
    for tokens, skewed in [(each, False) for each in TOKENS] + [
        (each, True) for each in TOKENS[2:]
    ]:
        sets = shape.inputs(tokens, skewed)
        sides: dict[str, Any] = {
            name: partial(ours.fused_experts, **given) for name, given in formats.items()
        }
        expected = grouped_mm_experts_forward(module, *sets[0])
        for name, tolerance in zip(formats, (0.01, 0.08, 0.08, 0.25), strict=True):
            agree(sides[name](*sets[0]), expected, tolerance)
        for name in ("bf16", "block FP8") if sglang_experts.folder() else ():
            sides[f"SGLang {name}"] = rival = best_sglang(shape, formats[name], sets)
            agree(rival(*sets[0]), sides[name](*sets[0]), 0.02)
        hit = sum(len(ids.unique()) for _, ids, _ in sets) / len(sets)
        floor = {"bf16 floor": hit * 6 * shape.width * shape.inner / rate}
        yield (
            f"{shape} T={tokens}" + " skewed" * skewed,
            race(sides, sets, rounds, timing.graph_timer) | floor,
        )


def training(shape: Shape, module: Any, rounds: int) -> dict[str, Times]:
    sets = [(x.requires_grad_(), ids, w.requires_grad_()) for x, ids, w in shape.inputs(4096)[:4]]

    def step(backend: Any, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        out = backend(module, x, ids, weights)
        return torch.autograd.grad(out, (x, weights, *module.parameters()), x.detach())

    def kept(backend: Any) -> float:
        before = torch.cuda.memory_allocated()
        out = backend(module, *sets[0])
        return (torch.cuda.memory_allocated() - before - out.nbytes) / 1e6

    backends = {"fused": experts_forward, "unfused": _unfused_forward}
    sides: dict[str, Any] = {name: partial(step, backend) for name, backend in backends.items()}
    for pair in zip(*(side(*sets[0]) for side in sides.values()), strict=True):
        agree(*pair, 0.02)  # type: ignore[call-arg]
    return {
        "µs": race(sides, sets, rounds, timing.queued_timer),
        "MB kept": {name: kept(backend) for name, backend in backends.items()},
        "MB at most": {
            name: timing.peak_bytes(side, sets[0]) / 1e6 for name, side in sides.items()
        },
    }


@torch.no_grad()
def eager(shape: Shape, module: Any, rounds: int) -> Times:
    backends = {"oprack": experts_forward, "grouped_mm": grouped_mm_experts_forward}
    sides: dict[str, Any] = {name: partial(backend, module) for name, backend in backends.items()}
    return race(sides, shape.inputs(1), rounds, partial(timing.eager_timer, device="cuda"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default="experts.json")
    parser.add_argument("--rounds", type=int, default=7, help="samples per side (default 7)")
    options = parser.parse_args()
    timing.require_gpu()
    register()
    torch.manual_seed(0)
    rate = timing.copy_rate("cuda")
    record: dict[str, Any] = describe_run() | {
        "copy_rate_tb_per_s": rate / 1e6,
        "forward": {},
        "training": {},
        "eager": {},
    }
    for shape in SHAPES:
        module = shape.module()
        record["forward"] |= dict(forward(shape, module, options.rounds, rate))
        record["training"][str(shape)] = training(shape, module, options.rounds)
        record["eager"][str(shape)] = eager(shape, module, options.rounds)
        options.json.write_text(json.dumps(record, indent=1))
    print(experts_tables(record))


if __name__ == "__main__":
    main()
