import math

import gemm_cases as cases
import pytest
import torch
from gemm_cases import E4M3, Gemm, integers, scales
from hypothesis import strategies as st

from oprack.cutlass_quantize import (
    f8f8bf16_blockwise,
    f8f8bf16_cublas,
    f8f8bf16_groupwise,
    f8f8bf16_rowwise,
    f8f8bf16_rowwise_batched,
    f8f8bf16_rowwise_grouped_stacked,
    f8f8bf16_rowwise_out,
    quantize_fp8_block,
    quantize_fp8_group,
    quantize_fp8_per_row,
)
from oprack.testing import FLOATS, BadInput, assert_same_bits, to_device


def relative_error(actual, expected):
    return ((actual.cpu().double() - expected).norm() / expected.norm()).item()


def with_output(arguments, position):
    x, w = arguments[:2]
    output = torch.randn(*x.shape[:-1], w.shape[-2]).bfloat16()
    return *arguments[:position], output, *arguments[position:]


class TestRowwiseGemm(Gemm):
    name = "f8f8bf16_rowwise"
    traced_samples = 2
    operands = staticmethod(cases.rowwise_operands)
    exact = staticmethod(cases.rowwise)

    def shapes(self):
        return {
            "bias": ((5,), 24, 64, torch.float32),
            "precise-decode": ((3,), 72, 1040, None, False),
            **super().shapes(),
            "bfloat-bias": ((100,), 200, 528, torch.bfloat16),
            "unaligned-bias": ((33,), 3420, 77, torch.float16),
            "precise": ((257,), 1264, 400, torch.float32, False),
            "wide": ((120,), 5000, 144),
            "one-wave": ((250,), 5000, 144, torch.float32),
            "large": ((1500,), 2056, 256, torch.bfloat16),
            "only-bias": ((4,), 8, 0, torch.float32),
        }

    def draw(self, draw):
        m, n, k = cases.draw_sizes(draw)
        bias = draw(st.sampled_from([None, *FLOATS]))
        return self.operands((m,), n, k, bias, draw(st.booleans()))

    def bad_arguments(self):
        x, w, xs, ws, *_ = self.operands((4,), 8, 16)
        return [
            BadInput(
                "XQ must be float8_e4m3fn or float8_e5m2, but is float32", (x.float(), w, xs, ws)
            ),
            BadInput("WQ must be 2-D, but has shape [16]", (x, w[0], xs, ws)),
            BadInput("XQ of shape [4, 15] and WQ of shape [8, 16]", (x[:, 1:], w, xs, ws)),
            BadInput("x_scale must have 4 elements", (x, w, ws, ws)),
            BadInput("w_scale must have 8 elements", (x, w, xs, xs)),
            BadInput("bias must have 8 elements", (x, w, xs, ws, xs)),
        ]


class TestRowwiseOut(Gemm):
    name = "f8f8bf16_rowwise_out"
    mutated_arguments = (4,)

    def operands(self, *shape):
        return with_output(cases.rowwise_operands(*shape, torch.bfloat16), 4)

    def exact(self, x, w, x_scale, w_scale, output, *rest):
        return cases.rowwise(x, w, x_scale, w_scale, *rest).view(output.shape)

    def bad_arguments(self):
        *given, output, _, _ = self.operands((4,), 8, 16)
        return [
            BadInput("output must be bfloat16, but is float32", (*given, output.float())),
            BadInput("output of shape [8, 4] does not fit XQ of shape [4, 16]", (*given, output.T)),
        ]


class TestBatched(Gemm):
    name = "f8f8bf16_rowwise_batched"
    exact = staticmethod(cases.rowwise)

    def operands(self, b, m, n, k, bias=None, fast=True):
        x, w, bias = integers(b, m, k), integers(b, n, k), bias and torch.randn(b, 1, n).to(bias)
        return x, w, scales(b, m), scales(b, n), bias, fast

    def shapes(self):
        return {
            "bias": (3, 5, 24, 64, torch.float32),
            "precise": (2, 70, 136, 1040, None, False),
            "unaligned": (5, 33, 77, 45, torch.bfloat16),
            "many": (150, 40, 200, 48),
            "one": (1, 300, 264, 144),
            "none": (0, 4, 8, 16),
            "no-depth": (2, 4, 8, 0, torch.float32),
        }

    def draw(self, draw):
        bias, fast = draw(st.sampled_from([None, *FLOATS])), draw(st.booleans())
        return self.operands(draw(st.integers(1, 4)), *cases.draw_sizes(draw), bias, fast)

    def bad_arguments(self):
        x, w, xs, ws, *_ = self.operands(2, 4, 8, 16)[:6]
        return [
            BadInput("XQ must be 3-D, but has shape [4, 16]", (x[0], w, xs, ws)),
            BadInput("must agree in their first dimension", (x, w[:1], xs, ws)),
            BadInput("w_scale must have 16 elements", (x, w, xs, ws[0])),
        ]


class TestBatchedInto(TestBatched):
    mutated_arguments = (6,)

    def operands(self, *shape):
        return with_output(super().operands(*shape), 6)

    def reference(self, *arguments):
        return [super().reference(*arguments[:6]).view(arguments[6].shape)] * 2


class TestGroupedStacked(Gemm):
    name = "f8f8bf16_rowwise_grouped_stacked"
    index_arguments = (4,)
    operands = staticmethod(cases.stacked_operands)
    exact = staticmethod(cases.stacked)

    def shapes(self):
        return {
            "plain": ([3, 0, 21, 1], 72, 144),
            "left-over": ([40, 7], 136, 64, 100),
            "unaligned": ([33, 0, 0, 65], 77, 45, 3),
            "skewed": ([1, 900, 0, 2, 130], 264, 272),
            "many": ([0] * 40 + list(range(30)) + [0, 1] * 550, 16, 32),
            "all-empty": ([0, 0], 8, 16, 5),
            "no-groups": ([], 8, 16, 5),
            "no-rows": ([0, 0], 8, 16),
            "no-depth": ([2, 1], 8, 0),
        }

    def draw(self, draw):
        sizes = draw(st.lists(st.integers(0, 5) | st.integers(0, 300), min_size=1, max_size=6))
        return self.operands(sizes, *cases.draw_sizes(draw)[1:], draw(st.integers(0, 3)))

    def bad_arguments(self):
        *given, sizes = self.operands([3, 1], 8, 16)
        return [
            BadInput("M_sizes must have shape [2], but has shape [1]", (*given, sizes[:1])),
            BadInput("M_sizes must be int32 or int64, but is float32", (*given, sizes.float())),
            BadInput("WQ must be 3-D", (given[0], given[1][0], *given[2:], sizes)),
        ]

    def bad_contents(self):
        *given, _ = self.operands([4, 3, 3], 8, 16)
        wrong = [
            ("M_sizes[1] is -3, but must be from 0 to the 6 rows", [4, -3, 3], [4, 0, 3]),
            ("M_sizes[2] is 4, but must be from 0 to the 3 rows", [4, 3, 4], [4, 3, 3]),
            (f"M_sizes[1] is {2**63 - 1}, but", [4, 2**63 - 1, 0], [4, 6, 0]),
        ]
        return [
            BadInput(text, (*given, torch.tensor(bad)), self.reference(*given, torch.tensor(used)))
            for text, bad, used in wrong
        ]


class TestOneScale(Gemm):
    name = "f8f8bf16"
    exact = staticmethod(cases.scaled)

    def shapes(self):
        return {
            **super().shapes(),
            "precise": ((70,), 72, 400, False),
            "large": ((1500,), 2056, 256),
        }

    def operands(self, leading, n, k, fast=True):
        return integers(*leading, k), integers(n, k), scales(), fast

    def bad_arguments(self):
        x, w, *_ = self.operands((4,), 8, 16)
        return [BadInput("scale must have one element, but has shape [2]", (x, w, scales(2)))]


class TestTensorwise(TestOneScale):
    name = "f8f8bf16_tensorwise"

    def operands(self, *shape):
        x, w, scale, fast = super().operands(*shape)
        return x, w, scale.item(), fast

    def bad_arguments(self):
        x, w, *_ = self.operands((4,), 8, 16)
        return [BadInput("WQ must be float8_e4m3fn or float8_e5m2", (x, w.float(), 1.0))]


class TestCublas(TestOneScale):
    name = "f8f8bf16_cublas"

    def operands(self, leading, n, k, fast=True):
        x, w, scale, fast = super().operands(leading, n, k, fast)
        return x, w, scale if k % 3 else None, scales(1) if k % 5 else None, fast

    def exact(self, x, w, x_scale, w_scale, *_):
        return cases.scaled(
            x, w, math.prod(s.double() for s in (x_scale, w_scale) if s is not None)
        )

    def bad_arguments(self):
        x, w, *_ = self.operands((4,), 8, 16)
        return [
            BadInput("A of shape [4, 15] and B of shape [8, 16]", (x[:, 1:], w)),
            BadInput("Binvs must have one element", (x, w, None, scales(8))),
        ]


class TestCublasInto(TestCublas):
    mutated_arguments = (5,)

    def operands(self, *shape):
        return with_output(super().operands(*shape), 5)

    def reference(self, *arguments):
        return [super().reference(*arguments).view(arguments[5].shape)] * 2


class TestBlockwise(Gemm):
    name = "f8f8bf16_blockwise"
    operands = staticmethod(cases.blockwise_operands)
    exact = staticmethod(cases.blockwise)

    def shapes(self):
        return {
            **super().shapes(),
            "larger-blocks": ((600,), 520, 1040, (256, 256, 256)),
            "many-rows": ((1100,), 136, 300),
            "low-blocks": ((25,), 300, 400, (3, 128, 128)),
            "whole-rows": ((70,), 100, 300, (1, 100, 300)),
            "odd-blocks": ((70,), 100, 300, (5, 7, 48)),
        }

    def bad_arguments(self):
        x, w, xs, ws, *_ = self.operands((4,), 200, 300)
        return [
            BadInput("x_scale must have shape [1, 3], but has shape [3, 1]", (x, w, xs.T, ws)),
            BadInput("w_scale must have shape [2, 3], but has shape [6]", (x, w, xs, ws.view(6))),
            BadInput("block_n must be positive, but is 0", (x, w, xs, ws, 128, 0)),
        ]


class TestGroupwise(Gemm):
    name = "f8f8bf16_groupwise"
    operands = staticmethod(cases.groupwise_operands)
    exact = staticmethod(cases.groupwise)

    def bad_arguments(self):
        x, w, xs, ws = self.operands((4,), 200, 300)
        return [BadInput("x_scale must have shape [3, 4], but has shape [4, 3]", (x, w, xs.T, ws))]


def test_quantizers_feed_their_gemms(device):
    x, w = (
        torch.randn(rows, 700, device=device) * torch.logspace(-1, 1, 700, device=device)
        for rows in (150, 3420)
    )

    def product(gemm, of_x, of_w, *blocks):
        return gemm(of_x[0], of_w[0], of_x[1], of_w[1], *blocks)

    k_first = quantize_fp8_group(x, k_major=False), quantize_fp8_block(w, 128, 128, k_major=False)
    for result in (
        product(f8f8bf16_rowwise, quantize_fp8_per_row(x), quantize_fp8_per_row(w)),
        product(f8f8bf16_blockwise, quantize_fp8_block(x), quantize_fp8_block(w), 256, 256, 256),
        product(f8f8bf16_groupwise, *k_first),
    ):
        assert relative_error(result, (x @ w.T).cpu()) < 0.05


def test_a_given_output_is_returned(device):
    for function, case in (
        (f8f8bf16_rowwise_batched, TestBatchedInto),
        (f8f8bf16_cublas, TestCublasInto),
    ):
        arguments = to_device(next(iter(case().samples().values()))(), device)
        assert function(*arguments) is arguments[-1]
        assert case().op(*arguments) is arguments[-1]


@pytest.mark.parametrize("n", [64, 61])
def test_nothing_beside_an_output_is_written(device, n):
    x, w, x_scale, w_scale, *_ = to_device(cases.rowwise_operands((2, 9), n, 32), device)
    around = torch.full((40, n), 7.0, dtype=torch.bfloat16, device=device)
    f8f8bf16_rowwise_out(x, w, x_scale, w_scale, around[8:26])
    cases.assert_within_an_ulp(around[8:26], cases.rowwise(x, w, x_scale, w_scale).view(18, n))
    assert (around[:8] == 7).all() and (around[26:] == 7).all()


def test_nan_stays_in_its_row_and_its_group(device):
    x, w, *rest = cases.stacked_operands([3, 2, 4], 24, 32)
    x[0, 5], w[1, 0, 7] = torch.nan, torch.nan
    expected = torch.zeros(9, 24, dtype=torch.bool)
    expected[0], expected[3:5, 0] = True, True
    result = f8f8bf16_rowwise_grouped_stacked(*to_device((x, w, *rest), device))
    assert torch.equal(result.isnan().cpu(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 300])
def test_weights_that_the_previous_kernel_wrote_are_seen(m):
    """A GEMM starts, and prefetches, while its predecessor still runs."""
    x, x_scale = quantize_fp8_per_row(torch.randn(m, 2048, device="cuda"))
    sources = torch.randn(20, 4096, 2048, device="cuda")

    def run(after_each):
        for source in sources:
            w, w_scale = quantize_fp8_per_row(source)
            after_each()
            yield f8f8bf16_rowwise(x, w, x_scale, w_scale)

    expected = list(run(torch.cuda.synchronize))
    torch.cuda._sleep(50_000_000)
    assert_same_bits(list(run(lambda: None)), expected)


@pytest.mark.parametrize("m", [16, 300])
def test_accuracy_on_real_values(device, m):
    x, w = ((torch.randn(rows, 8192) * 100).clamp(-448, 448).to(E4M3) for rows in (m, 256))
    arguments = (x, w, torch.rand(m), torch.rand(256))
    rounding = relative_error(cases.rowwise(*arguments).bfloat16(), cases.rowwise(*arguments))
    fast, precise = (
        relative_error(
            f8f8bf16_rowwise(*to_device(arguments, device), None, flag), cases.rowwise(*arguments)
        )
        for flag in (True, False)
    )
    assert precise < 1.05 * rounding
    assert fast < 1e-2


def test_autocast_changes_nothing(device):
    arguments = to_device(cases.rowwise_operands((9,), 40, 512), device)
    with torch.autocast(device, dtype=torch.bfloat16):
        actual = f8f8bf16_rowwise(*arguments)
    assert_same_bits(actual, f8f8bf16_rowwise(*arguments))


def test_e5m2_and_broadcast_operands(device):
    x, w, *rest = to_device(cases.rowwise_operands((6,), 16, 32), device)
    for variant in (x.float().to(torch.float8_e5m2), x[:1].expand(6, 32)):
        expected = cases.rowwise(*to_device((variant, w, *rest), "cpu")).bfloat16()
        torch.testing.assert_close(f8f8bf16_rowwise(variant, w, *rest).cpu(), expected)


@pytest.mark.large
def test_more_than_2_31_elements(device):
    x, w, x_scale, w_scale, *_ = cases.rowwise_operands((1025,), 2**15, 32)
    many = to_device(
        (x.view(torch.uint8).repeat(64, 1).view(E4M3), w, x_scale.repeat(64), w_scale), device
    )
    torch.testing.assert_close(
        f8f8bf16_rowwise(*many)[-1025:].cpu(), cases.rowwise(x, w, x_scale, w_scale).bfloat16()
    )
