"""Operands and references for the GEMMs.

Operands are small integers. Their sums are exact in any accumulator and any order, so results can
be held to an ulp.
"""

import math

import torch
from hypothesis import strategies as st

from oprack import cutlass_quantize
from oprack.testing import Conformance

E4M3 = torch.float8_e4m3fn


def integers(*shape, dtype=E4M3):
    return torch.randint(-2, 3, shape, dtype=torch.int8).to(dtype)


def scales(*shape):
    return torch.rand(shape) + 0.5


def powers_of_two(*shape):
    return 2.0 ** torch.randint(-1, 2, shape)


def draw_sizes(draw):
    m = draw(st.integers(1, 70) | st.integers(1, 700))
    return m, *(draw(st.integers(1, 600)) for _ in range(2))


def rowwise_operands(leading, n, k, bias=None, fast=True):
    x, w = integers(*leading, k), integers(n, k)
    return x, w, scales(math.prod(leading)), scales(n, 1), bias and torch.randn(n).to(bias), fast


def rowwise(x, w, x_scale, w_scale, bias=None, use_fast_accum=True):
    """In fp64. `w` may be a batch."""
    by_channel = (len(w), 1, w.shape[1]) if w.dim() == 3 else (len(w),)
    product = x.double() @ w.double().mT * x_scale.view(*x.shape[:-1], 1) * w_scale.view(by_channel)
    return product if bias is None else product + bias.view(by_channel)


def stacked_operands(sizes, n, k, left_over=0):
    m, groups = sum(sizes) + left_over, len(sizes)
    sizes = torch.tensor(sizes, dtype=torch.int64)
    return integers(m, k), integers(groups, n, k), scales(m), scales(groups, n), sizes


def stacked(x, w, x_scale, w_scale, sizes):
    out, start = x_scale.new_zeros((len(x), w.shape[1]), dtype=torch.float64), 0
    x_scale, w_scale = x_scale.flatten(), w_scale.view(w.shape[:2])
    for group, size in enumerate(sizes.flatten().tolist()):
        rows = slice(start, start := start + size)
        out[rows] = rowwise(x[rows], w[group], x_scale[rows], w_scale[group])
    return out


def blockwise_operands(leading, n, k, blocks=(128, 128, 128)):
    down, across, along = (
        math.ceil(size / block)
        for size, block in zip((math.prod(leading), n, k), blocks, strict=True)
    )
    x, w = integers(*leading, k), integers(n, k)
    return x, w, powers_of_two(down, along), powers_of_two(across, along), *blocks


def spread(blocks, height, width, shape):
    """A value for each element of a matrix of `shape`, from one for each block."""
    rows, columns = (torch.arange(size, device=blocks.device) for size in shape)
    return blocks.double()[rows // height][:, columns // width]


def blockwise(x, w, x_scale, w_scale, block_m=128, block_n=128, block_k=128):
    shape = math.prod(x.shape[:-1]), x.shape[-1]
    x = x.double() * spread(x_scale, block_m, block_k, shape).view(x.shape)
    return x @ (w.double() * spread(w_scale, block_n, block_k, w.shape)).T


def groupwise_operands(leading, n, k):
    x, w, x_scale, w_scale, *_ = blockwise_operands(leading, n, k, (1, 128, 128))
    return x, w, x_scale.T.contiguous(), w_scale.T.contiguous()


def groupwise(x, w, x_scale, w_scale):
    return blockwise(x, w, x_scale.T, w_scale.T, 1)


def int4_weights(n, k, group_size, dtype=torch.bfloat16):
    groups = math.ceil(k / group_size)
    packed = torch.randint(-128, 128, (n, (k + 1) // 2), dtype=torch.int8)
    return packed, powers_of_two(groups, n).to(dtype), integers(groups, n, dtype=dtype)


def dequantized(packed, scale, zero, k, group_size=None):
    """In fp32, rounded once."""
    nibbles = torch.stack([packed.long() % 16, packed.long() // 16 % 16], dim=2).flatten(1)[:, :k]
    q = torch.where(nibbles < 8, nibbles, nibbles - 16)
    size = group_size or max(k // max(len(scale), 1), 1)
    return (q * spread(scale.T, 1, size, q.shape) + spread(zero.T, 1, size, q.shape)).float()


def bf16_int4_operands(leading, n, k, group_size=128, dtype=torch.bfloat16, bias=None):
    x, weights = integers(*leading, k, dtype=dtype), int4_weights(n, k, group_size, dtype)
    return x, *weights, bias and torch.randn(n).to(bias), group_size if k % group_size else None


def bf16_int4(x, packed, scale, zero, bias=None, group_size=None):
    w = dequantized(packed, scale, zero, x.shape[-1], group_size).bfloat16()
    product = x.bfloat16().double().view(math.prod(x.shape[:-1]), x.shape[-1]) @ w.double().T
    return product if bias is None else product + bias.flatten()


def fp8_int4_operands(leading, n, k, group_size=128, dtype=torch.bfloat16):
    packed, *groups = int4_weights(n, k, group_size, dtype)
    x, x_scale = integers(*leading, k), scales(math.prod(leading))
    return x, packed, x_scale, *groups, group_size if k % group_size else None


def fp8_int4(x, packed, x_scale, scale, zero, group_size=None):
    w = dequantized(packed, scale, zero, x.shape[-1], group_size).clamp(-448, 448).to(E4M3)
    return x.double().view(x_scale.numel(), x.shape[-1]) @ w.double().T * x_scale.view(-1, 1)


def int8_operands(leading, n, k):
    x, w = (torch.randint(-128, 128, (*shape, k), dtype=torch.int8) for shape in (leading, (n,)))
    return x, w, 0.01


def scaled(x, w, scale, *_):
    return x.double() @ w.double().T * torch.as_tensor(scale).to(x.device).view(())


def assert_within_an_ulp(actual, expected):
    torch.testing.assert_close(actual, expected.bfloat16(), rtol=2**-7, atol=1e-5)


class Gemm(Conformance):
    """`shapes` are arguments of `operands`, and `exact` is the result in fp64."""

    package = cutlass_quantize
    differentiable = False
    traced_samples = 1
    compare = staticmethod(assert_within_an_ulp)

    def shapes(self):
        return {
            "plain": ((5,), 24, 256),
            "3-D": ((2, 10), 136, 384),
            "1-D": ((), 64, 128),
            "unaligned": ((33,), 3420, 77),
            "one-channel": ((19,), 1, 1),
            "medium": ((255,), 520, 1040),
            "no-tokens": ((0,), 8, 128),
            "no-channels": ((4,), 0, 128),
            "no-depth": ((4,), 8, 0),
        }

    def samples(self):
        return {name: lambda s=shape: self.operands(*s) for name, shape in self.shapes().items()}

    def draw(self, draw):
        m, n, k = draw_sizes(draw)
        return self.operands((m,), n, k)

    def reference(self, *arguments):
        return self.exact(*arguments).bfloat16()

    def compare_accepted(self, arguments, actual, expected):
        """A result that has a term near fp32's limit depends on the order of the arithmetic."""
        left_out = self.depends_on_a_huge_value(arguments, expected)
        sides = (
            [*map(torch.masked_fill, side, left_out, [0] * len(side))]
            for side in (actual, expected)
        )
        super().compare_accepted(arguments, *sides)
