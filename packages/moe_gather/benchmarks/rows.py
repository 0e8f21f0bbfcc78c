"""bf16 tokens, each routed to k of E experts, with the pairs sorted by expert."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from oprack import moe_gather
from oprack.bench import Race, Row, backward_of, find_peer, host_time
from oprack.core.torch_internals import aot_autograd_config
from oprack.moe_gather import combine, dispatch, index_shuffling

Side = Callable[..., Any]
BFLOAT_SUMS = 0.01  # The rivals round after every addition.
FP8 = 0.01  # A last bit in fp32 tips some values to their FP8 neighbours.


@dataclass(frozen=True)
class Shape:
    tokens: int
    width: int
    experts: int
    k: int
    skewed: bool = False  # All tokens pick the same experts.
    refused: bool = False  # By FBGEMM.

    def __str__(self) -> str:
        width = f" D={self.width}" * bool(self.width)
        return f"T={self.tokens}{width} E={self.experts} k={self.k}" + " skewed" * self.skewed

    def bytes_of(self, rows_per_token: float) -> int:
        return int(2 * rows_per_token * self.tokens * self.width)

    def values(self, device: str, rows_per_token: int = 1) -> Tensor:
        rows = self.tokens * rows_per_token
        return torch.randn(rows, self.width, dtype=torch.bfloat16, device=device)

    def scores(self, device: str) -> Tensor:
        """Without ties, which torch.topk breaks as it likes."""
        noise = torch.rand(1 if self.skewed else self.tokens, self.experts, device=device)
        return (noise.argsort(1) / 256).bfloat16().expand(self.tokens, -1).contiguous()

    def gathered(self, device: str) -> tuple[Tensor, ...]:
        scores = self.scores(device)
        _, experts, tokens = index_shuffling(scores, top_k=self.k)
        return self.values(device), tokens, experts, scores


def compiled(function: Side) -> Side:
    torch.compiler.reset()  # After a few shapes, it would fall back to eager.
    aot_autograd_config.donated_buffer = False  # A backward runs many times.
    return torch.compile(function, dynamic=False)


def sides(op: str, shape: Shape, plain: Side | None) -> dict[str, Side | None]:
    """FBGEMM's Triton ops are quickest as Python functions."""
    peer = None if shape.refused else find_peer("fbgemm_gpu.experimental.gen_ai.moe")
    theirs = peer and (getattr(peer, op, None) or getattr(torch.ops.fbgemm, op))
    return {"oprack": getattr(moe_gather, op), "fbgemm": theirs, "torch": plain}


def quantized(rows: Tensor) -> tuple[Tensor, Tensor]:
    multipliers = 448 / rows.abs().amax(1).clamp(min=1e-12)
    return (rows * multipliers[:, None]).to(torch.float8_e4m3fn), 1 / multipliers


def plain_gather(x: Tensor, tokens: Tensor, experts: Tensor, scores: Tensor) -> Tensor:
    return x[tokens] * scores[tokens, experts, None]


def gather(shape: Shape, device: str) -> Race:
    rivals = sides("gather_scale_dense_tokens", shape, compiled(plain_gather))
    return Race(partial(shape.gathered, device), rivals, shape.bytes_of(1 + shape.k))


def gather_quantized(shape: Shape, device: str) -> Race:
    plain = compiled(lambda x, t, e, s: quantized(plain_gather(x.float(), t, e, s.float())))
    rivals = sides("gather_scale_quant_dense_tokens", shape, plain)
    floor = shape.bytes_of(1 + shape.k / 2)
    return Race(partial(shape.gathered, device), rivals, floor, tolerance=FP8)


def gather_plainly(shape: Shape, device: str) -> Race:
    rivals = sides("gather_along_first_dim", shape, lambda x, i: x.index_select(0, i))
    return Race(lambda: shape.gathered(device)[:2], rivals, shape.bytes_of(1 + shape.k))


def changed(position: int, side: Side, arguments: tuple[Any, ...]) -> Tensor:
    target = arguments[position].clone()
    side(*arguments[:position], target, *arguments[position + 1 :])
    return target


def scatter(op: str, shape: Shape, device: str) -> Race:
    def inputs() -> tuple[Tensor, ...]:
        out, tokens, *_ = shape.gathered(device)
        return out, shape.values(device, shape.k), tokens

    rivals = sides(op, shape, lambda out, rows, tokens: out.index_add_(0, tokens, rows))
    floor = shape.bytes_of(2 + shape.k)
    return Race(inputs, rivals, floor, tolerance=BFLOAT_SUMS, results=partial(changed, 0))


def scatter_padded(ranks: int, shape: Shape, device: str) -> Race:
    def inputs() -> tuple[Tensor, ...]:
        counts, _, tokens = index_shuffling(shape.scores(device), top_k=shape.k)
        rows = shape.values(device, ranks * shape.k).view(ranks, -1, shape.width)
        return rows, counts[:-2], tokens, shape.values(device)

    rivals = sides("scatter_add_padded_tokens", shape, None)
    floor = shape.bytes_of(2 + shape.k)
    return Race(inputs, rivals, floor, tolerance=BFLOAT_SUMS, results=partial(changed, 3))


def route(shape: Shape, device: str) -> Race:
    def plain(scores: Tensor, *_: Any) -> tuple[Tensor, ...]:
        experts, pairs = scores.topk(shape.k).indices.flatten().sort(stable=True)
        starts = torch.searchsorted(experts, torch.arange(shape.experts + 1, device=device))
        return starts.diff(), experts, pairs // shape.k

    def results(side: Side, arguments: tuple[Any, ...]) -> tuple[Tensor, ...]:
        counts, experts, tokens = side(*arguments)  # FBGEMM's order within an expert varies.
        return counts[: shape.experts], (experts * shape.tokens + tokens).sort().values

    return Race(
        inputs=lambda: (shape.scores(device), None, None, None, shape.k),
        sides=sides("index_shuffling", shape, plain),
        floor_bytes=shape.tokens * (2 * shape.experts + 8 * shape.k),
        results=results,
    )


def shuffle(op: str, ranks: int, shape: Shape, device: str) -> Race:
    def inputs() -> tuple[Tensor, ...]:
        blocks = torch.randint(ranks * shape.experts, (shape.tokens,), device=device)
        counts = blocks.bincount(minlength=ranks * shape.experts).view(ranks, -1)
        return shape.values(device), counts.int()

    return Race(inputs, sides(op, shape, None), shape.bytes_of(2))


def activation(op: str, shape: Shape, device: str) -> Race:
    fp8 = op == "silu_mul_quant"

    def plain(x0: Tensor, x1: Tensor) -> Any:
        product = silu(x0.float()) * x1
        return quantized(product) if fp8 else product.bfloat16()

    return Race(
        inputs=lambda: (shape.values(device), shape.values(device)),
        sides=sides(op, shape, compiled(plain)),
        floor_bytes=shape.bytes_of(2.5 if fp8 else 3),
        tolerance=FP8 if fp8 else 1e-3,
    )


def choices(shape: Shape, device: str) -> tuple[Tensor, Tensor]:
    weights, ids = shape.scores(device).topk(shape.k)
    return weights.float(), ids * (not shape.skewed)


def dispatching(shape: Shape, device: str) -> Race:
    """Both sides sort the pairs too."""

    def inputs() -> tuple[Any, ...]:
        weights, ids = choices(shape, device)
        return [shape.values(device), weights], ids

    def ours(given: list[Tensor], ids: Tensor) -> Tensor:
        return dispatch(given[0], ids, shape.experts, given[1])[0]

    def plain(given: list[Tensor], ids: Tensor) -> Tensor:
        pairs = ids.flatten().argsort(stable=True)
        return (given[0][pairs // shape.k] * given[1].flatten()[pairs, None]).bfloat16()

    return Race(inputs, {"oprack": ours, "torch": compiled(plain)}, shape.bytes_of(1 + shape.k))


def combining(shape: Shape, device: str) -> Race:
    def inputs() -> tuple[Any, ...]:
        weights, ids = choices(shape, device)
        routed, plan = dispatch(shape.values(device), ids, shape.experts)
        return [routed.normal_(), weights], plan

    def plain(given: list[Tensor], plan: list[Tensor]) -> Tensor:
        return (given[0][plan[0]] * given[1][..., None]).sum(1).bfloat16()

    rivals: dict[str, Side | None] = {
        "oprack": lambda given, plan: combine(given[0], plan, given[1]),
        "torch": compiled(plain),
    }
    return Race(inputs, rivals, shape.bytes_of(1 + shape.k), tolerance=1e-3)


def layer(backend: str, expert_width: int, shape: Shape, device: str) -> Race:
    """A Qwen3-MoE block, router included, forward and backward. PyTorch's side is `backend`."""
    from transformers.models.qwen3_moe import configuration_qwen3_moe, modeling_qwen3_moe

    from oprack.moe_gather import transformers_backend

    transformers_backend.register()
    config = configuration_qwen3_moe.Qwen3MoeConfig(
        hidden_size=shape.width,
        moe_intermediate_size=expert_width,
        num_experts=shape.experts,
        num_experts_per_tok=shape.k,
    )
    with torch.device(device):
        block = modeling_qwen3_moe.Qwen3MoeSparseMoeBlock(config).bfloat16()
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.02)

    def step(name: str, x: Tensor, seed: Tensor) -> tuple[Tensor, ...]:
        config._experts_implementation = name
        out = block(x)
        return out, *torch.autograd.grad(out, (x, *block.parameters()), seed)

    return Race(
        inputs=lambda: (shape.values(device)[None].requires_grad_(), shape.values(device)[None]),
        sides={"oprack": partial(step, "oprack"), "torch": partial(step, backend)},
        floor_bytes=3 * sum(parameter.nbytes for parameter in block.parameters()),
        flops=18 * shape.tokens * shape.k * shape.width * expert_width,
        tolerance=0.02,
        training=True,
    )


def rows(op: str, make: Callable[..., Race], *shapes: Shape, in_mean: bool = False) -> list[Row]:
    return [Row(op, str(s), partial(make, s), s.tokens <= 64, in_mean=in_mean) for s in shapes]


def backward(op: str, make: Callable[..., Race], moved: Callable[[int], int]) -> list[Row]:
    """`moved(k)` is the number of rows a token that the gradient must read or write."""

    def race(shape: Shape, device: str) -> Race:
        forward = make(replace(shape, refused=True), device)  # FBGEMM has no gradients.
        floor = shape.bytes_of(moved(shape.k))
        return replace(backward_of(forward), floor_bytes=floor, tolerance=BFLOAT_SUMS)

    return rows(f"{op} backward", race, TOP_8, GPT_OSS)


GATHER, QUANTIZE = "gather_scale_dense_tokens", "gather_scale_quant_dense_tokens"
SCATTER, FIRST_DIM = "scatter_add_dense_tokens", "scatter_add_along_first_dim"
DECODE, TOP_1, TOP_8 = Shape(64, 5120, 16, 1), Shape(16384, 5120, 128, 1), Shape(4096, 7168, 256, 8)
GPT_OSS, QWEN = Shape(8192, 2880, 32, 4, refused=True), Shape(4096, 2048, 128, 8)
SKEWED, WIDE = replace(TOP_8, skewed=True), Shape(16384, 8192, 1, 1)
ROUTES = [Shape(64, 0, 128, 1), Shape(8192, 0, 128, 1), Shape(8192, 0, 128, 8)]
ROWS = [
    *rows(GATHER, gather, DECODE, TOP_1, TOP_8, in_mean=True),
    *rows(QUANTIZE, gather_quantized, TOP_1, TOP_8, in_mean=True),
    *rows(SCATTER, partial(scatter, SCATTER), TOP_1, TOP_8, in_mean=True),
    *rows("index_shuffling", route, *ROUTES, in_mean=True),
    Row("silu_mul", "T=16384 D=8192", partial(activation, "silu_mul", WIDE)),
    *rows(GATHER, gather, GPT_OSS, SKEWED),
    *rows(QUANTIZE, gather_quantized, GPT_OSS),
    *rows(SCATTER, partial(scatter, SCATTER), DECODE, GPT_OSS, SKEWED),
    *rows("index_shuffling", route, Shape(8192, 0, 256, 8, refused=True)),
    *rows("index_shuffling", route, *(replace(each, skewed=True) for each in ROUTES[1:])),
    *rows("dispatch", dispatching, replace(QWEN, tokens=64), QWEN, GPT_OSS, TOP_8, SKEWED),
    *rows("combine", combining, replace(QWEN, tokens=64), QWEN, GPT_OSS, TOP_8, SKEWED),
    *backward(GATHER, gather, lambda k: 2 + k),
    *backward("dispatch", dispatching, lambda k: 2 + k),
    *backward("combine", combining, lambda k: 1 + 2 * k),
    *rows("gather_along_first_dim", gather_plainly, TOP_1, TOP_8),
    *rows(FIRST_DIM, partial(scatter, FIRST_DIM), TOP_8),
    *rows("scatter_add_padded_tokens EP=2", partial(scatter_padded, 2), TOP_1),
    *rows("combine_shuffling EP=8", partial(shuffle, "combine_shuffling", 8), TOP_1),
    *rows("split_shuffling EP=8", partial(shuffle, "split_shuffling", 8), TOP_1),
    Row(
        "silu_mul_quant",
        "T=16384 D=8192",
        partial(activation, "silu_mul_quant", WIDE),
        in_mean=False,
    ),
    host_time("index_shuffling", str(ROUTES[0]), route, ROUTES[0], cpu=False),
    host_time("gather_along_first_dim", str(DECODE), gather_plainly, DECODE, cpu=False),
    host_time(SCATTER, str(DECODE), scatter, SCATTER, DECODE, cpu=False),
]
if importlib.util.find_spec("transformers"):
    # Its batched_mm would copy 200 GB of weights, and its other backends need downloaded kernels.
    for rival in ("grouped_mm", "eager"):
        ROWS += rows(f"Qwen3-MoE layer step, against {rival}", partial(layer, rival, 768), QWEN)
