"""Operands and a reference for `fused_experts`.

Operands are small integers and scales powers of two, so the first projection is exact.
"""

import inspect
import math

import torch
from gemm_cases import E4M3, integers, powers_of_two, spread
from torch.nn import functional

from oprack.cutlass_quantize import (
    fused_experts,
    pack_int4,
    quantize_fp8_group,
    quantize_fp8_per_row,
)

FORMATS = "bf16", "fp8", "block_fp8", "int8", "int4"
BF16 = torch.bfloat16
SIGNATURE = inspect.signature(fused_experts)


def named(arguments):
    bound = SIGNATURE.bind(*arguments)
    bound.apply_defaults()
    return bound.arguments


def changed(arguments, **changes):
    return tuple((named(arguments) | changes).values())


def projection(format, experts, n, k, size, ordered):
    """Its results are about as large as its inputs."""
    small = 2.0 ** -math.ceil(math.log2(max(k, 1)) / 2)
    if format == "bf16":
        return {"proj": integers(experts, n, k, dtype=torch.bfloat16) * small}
    if format == "int4":
        groups = experts, -(-k // size), n
        return {
            "proj": pack_int4(torch.randint(-8, 8, (experts, n, k), dtype=torch.int8)),
            "scale": powers_of_two(*groups).bfloat16() * small / 4,
            "zero": integers(*groups, dtype=torch.bfloat16) * small / 4,
            "order": torch.rand(experts, k).argsort(1).int() if ordered else None,
        }
    blocks = (-(-n // size[0]), -(-k // size[1])) if format == "block_fp8" else (n,)
    codes = integers(experts, n, k, dtype=torch.int8 if format == "int8" else E4M3)
    return {"proj": codes, "scale": powers_of_two(experts, *blocks) * small}


def operands(
    format, tokens=9, top_k=2, experts=4, width=128, inner=64, *,
    size=None, bias=False, ordered=False, skipped=0, ids=None, **options,
):  # fmt: skip
    size = size or {"block_fp8": (128, 128), "int4": 32}.get(format)
    options |= {"block_size": size} if format == "block_fp8" else {"group_size": size}
    outputs = inner * (2 if options.get("gated", True) else 1)
    for name, n, k in [("gate_up", outputs, width), ("down", width, inner)]:
        own = projection(format, experts, n, k, size, ordered)
        own |= {"bias": integers(experts, n, dtype=torch.bfloat16) / 4} if bias else {}
        options |= {f"{name}_{key}": value for key, value in own.items()}
    if ids is None:
        ids = torch.randint(experts + skipped, (tokens, top_k))
    x = integers(*ids.shape[:-1], width, dtype=torch.bfloat16)
    if format != "bf16":  # Whose scales are then powers of two.
        x[..., :: size[1] if format == "block_fp8" else max(width, 1)] = 3.5
    bound = SIGNATURE.bind(x, ids, torch.rand(ids.shape), **options)
    bound.apply_defaults()
    return bound.args


def as_if(values, rounded):
    """`rounded`, with the gradient of `values`."""
    return values + (rounded.double() - values).detach().nan_to_num(0, 0, 0)


def in_bf16(values):
    return as_if(values, values.float().bfloat16())


def weights_of(given, name, inputs):
    """In fp64, [E, N, K]."""
    codes, scale, zero, order = (
        given[f"{name}_{key}"] for key in ("proj", "scale", "zero", "order")
    )
    shape = *codes.shape[:2], inputs
    if scale is None:
        return in_bf16(codes.double())
    scale = scale.detach()
    if zero is not None:
        q = torch.stack([codes << 4 >> 4, codes >> 4], -1).flatten(2)[..., :inputs].double()
        group = torch.arange(inputs) // (given["group_size"] or max(inputs // scale.shape[1], 1))
        weights = in_bf16(q * scale.double()[:, group].mT + zero.detach().double()[:, group].mT)
        if order is None:
            return weights
        return torch.zeros_like(weights).scatter_add(
            2, order.long()[:, None].expand(shape), weights
        )
    if given["block_size"] is None:
        return codes.double() * scale.view(*shape[:2], 1)
    each = [spread(one, *given["block_size"], shape[1:]) for one in scale]
    return codes.double() * (torch.stack(each) if each else 0)


def rounded_input(x, given, name, dtype):
    codes, values = given[f"{name}_proj"], x.detach().to(dtype)
    if codes.itemsize > 1 or given[f"{name}_zero"] is not None or x.numel() == 0:
        return in_bf16(x)
    if codes.dtype == torch.int8:
        scale = values.float().abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
        return as_if(x, (values * (1 / scale)).round() * scale.double())
    if given["block_size"] is None:
        q, scale = quantize_fp8_per_row(values)
        return as_if(x, q.double() * scale[:, None])
    q, scale = quantize_fp8_group(values, given["block_size"][1])
    return as_if(x, q.double() * spread(scale, 1, given["block_size"][1], x.shape))


def activated(results, given):
    gate, up = results.tensor_split(2, 1) if given["gated"] else (results, None)
    name, gate_limit, up_limit = given["activation"], given["gate_limit"], given["up_limit"]

    def limited(x, limit, low=None):
        if limit is None:
            return x
        return limit * (x / limit).tanh() if name == "softcapped_silu" else x.clamp(low, limit)

    def sigmoid(x):
        return (given["alpha"] * x).sigmoid()

    held = limited(gate, gate_limit)
    f = {
        "silu": lambda: held * sigmoid(held),
        "gelu": lambda: functional.gelu(held),
        "gelu_tanh": lambda: functional.gelu(held, approximate="tanh"),
        "relu": held.relu,
        "relu2": lambda: held.relu().square(),
        "clamped_silu": lambda: limited(gate * sigmoid(gate), gate_limit),
        "softcapped_silu": lambda: held * sigmoid(gate),
    }[name]()
    return (
        f
        if up is None
        else f * (limited(up, up_limit, up_limit and -up_limit) + given["up_offset"])
    )


def reference(*arguments):
    given = named(arguments)
    x, ids, weights, gate_up = arguments[:4]
    tokens, width, top_k = math.prod(x.shape[:-1]), x.shape[-1], ids.shape[-1]
    inner = gate_up.shape[1] // (2 if given["gated"] else 1)
    first, second = weights_of(given, "gate_up", width), weights_of(given, "down", inner)
    rows = rounded_input(x.double().reshape(tokens, width), given, "gate_up", x.dtype)
    ids, weights = ids.reshape(tokens, top_k), weights.double().reshape(tokens, top_k)

    def project(values, name, stacked, expert):
        bias = given[f"{name}_bias"]
        return in_bf16(values @ stacked[expert].T + (0 if bias is None else bias[expert].double()))

    # Whatever has a gradient gets one, if only of zeros.
    out = torch.zeros_like(rows)
    for each in (rows, weights, first, second, given["gate_up_bias"], given["down_bias"]):
        out = out if each is None else out + each[..., :0].sum()
    for expert in range(len(first)):
        token, slot = (ids == expert).nonzero().T
        hidden = in_bf16(activated(project(rows[token], "gate_up", first, expert), given))
        results = project(rounded_input(hidden, given, "down", BF16), "down", second, expert)
        # A routing weight gets the gradient that it has if the activation is not quantized.
        weight, plain = weights[token, slot, None], project(hidden, "down", second, expert)
        nothing = (weight - weight.detach()).nan_to_num(0) * plain.detach().nan_to_num(0, 0, 0)
        out = out.index_add(0, token, results * weight.detach() + nothing)
    return out.view(x.shape).bfloat16()


def assert_near(actual, expected):
    """A rounding that falls the other way moves a result by a share of its neighbours' size."""
    most = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual.cpu(), expected, rtol=0.01, atol=0.01 * most)
