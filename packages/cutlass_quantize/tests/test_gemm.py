import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import strategies as st

from oprack import cutlass_quantize
from oprack.cutlass_quantize import _native, f8f8bf16_rowwise
from oprack.testing import FLOATS, BadInput, Conformance, assert_same_bits, to_device

E4M3 = torch.float8_e4m3fn


def operands(leading, n, k, bias=None, fast=True):
    """Small integers: their sums are exact in any accumulator, so results can be held to an ulp."""
    x, w = (torch.randint(-2, 3, (*shape, k)).to(E4M3) for shape in (leading, (n,)))
    scales = torch.rand(math.prod(leading)) + 0.5, torch.rand(n, 1) + 0.5
    return x, w, *scales, bias and torch.randn(n).to(bias), fast


def exact(x, w, x_scale, w_scale, bias=None, use_fast_accum=True):
    product = x.double() @ w.double().T * x_scale.view(*x.shape[:-1], 1) * w_scale.flatten()
    return product if bias is None else product + bias


def reference(*arguments):
    return exact(*arguments).bfloat16()


def relative_error(actual, expected):
    return ((actual.cpu().double() - expected).norm() / expected.norm()).item()


class TestRowwiseGemm(Conformance):
    package = cutlass_quantize
    name = "f8f8bf16_rowwise"
    differentiable = False
    reference = staticmethod(reference)

    def samples(self):
        shapes = {
            "bias": ((5,), 24, 64, torch.float32),
            "3-D": ((2, 10), 136, 272),
            "1-D": ((), 64, 32),
            "bfloat-bias": ((100,), 200, 528, torch.bfloat16),
            "unaligned": ((33,), 3420, 77, torch.float32),
            "one-channel": ((19,), 1, 1),
            "precise-decode": ((3,), 72, 1040, None, False),
            "precise": ((257,), 1264, 400, torch.float32, False),
            "medium": ((255,), 520, 144),
            "wide": ((120,), 5000, 144),
            "one-wave": ((250,), 5000, 144, torch.float32),
            "large": ((1500,), 2056, 256, torch.float32),
            "no-tokens": ((0,), 8, 16),
            "no-channels": ((4,), 0, 16),
            "no-depth": ((4,), 8, 0, torch.float32),
        }
        return {name: lambda shape=shape: operands(*shape) for name, shape in shapes.items()}

    def draw(self, draw):
        m = draw(st.integers(1, 70) | st.integers(1, 700))
        n, k = (draw(st.integers(1, 600)) for _ in range(2))
        return operands((m,), n, k, draw(st.sampled_from([None, *FLOATS])), draw(st.booleans()))

    def compare(self, actual, expected):
        torch.testing.assert_close(actual, expected, rtol=2**-7, atol=1e-5)

    def bad_arguments(self):
        x, w, xs, ws, *_ = operands((4,), 8, 16)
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


@pytest.mark.parametrize("m", [16, 300])
def test_accuracy_on_real_values(device, m):
    x, w = ((torch.randn(rows, 8192) * 100).clamp(-448, 448).to(E4M3) for rows in (m, 256))
    arguments = (x, w, torch.rand(m), torch.rand(256))
    rounding = relative_error(reference(*arguments), exact(*arguments))
    fast, precise = (
        relative_error(
            f8f8bf16_rowwise(*to_device(arguments, device), None, flag), exact(*arguments)
        )
        for flag in (True, False)
    )
    assert precise < 1.05 * rounding
    assert fast < 1e-2


def test_autocast_changes_nothing(device):
    arguments = to_device(operands((9,), 40, 512), device)
    with torch.autocast(device, dtype=torch.bfloat16):
        actual = f8f8bf16_rowwise(*arguments)
    assert_same_bits(actual, f8f8bf16_rowwise(*arguments))


@pytest.mark.filterwarnings("ignore:.*slow dequantize")
def test_e5m2_and_broadcast_operands(device):
    x, w, *rest = to_device(operands((6,), 16, 32), device)
    for variant in (x.float().to(torch.float8_e5m2), x[:1].expand(6, 32)):
        expected = reference(*to_device((variant, w, *rest), "cpu"))
        torch.testing.assert_close(f8f8bf16_rowwise(variant, w, *rest).cpu(), expected)


@pytest.mark.gpu
def test_fallback_for_other_gpus_is_right_and_warns_once():
    code = "from oprack.cutlass_quantize import self_test; self_test('cuda'); self_test('cuda')"
    env = {**os.environ, "OPRACK_FORCE_GEMM_FALLBACK": "1"}
    command = [sys.executable, "-W", "always", "-c", code]
    printed = subprocess.check_output(command, env=env, text=True, stderr=subprocess.STDOUT)
    assert printed.count("slow dequantize and matmul path") == 1


@pytest.mark.large
def test_more_than_2_31_elements(device):
    x, w, x_scale, w_scale, *_ = operands((1025,), 2**15, 32)
    many = to_device(
        (x.view(torch.uint8).repeat(64, 1).view(E4M3), w, x_scale.repeat(64), w_scale), device
    )
    torch.testing.assert_close(
        f8f8bf16_rowwise(*many)[-1025:].cpu(), reference(x, w, x_scale, w_scale)
    )


def test_samples_reach_every_tile():
    """The planner is asked about an H100, so that the GPU tests leave no compiled tile out."""

    def tile(x, w, x_scale, w_scale, bias, fast):
        return _native.plan_gemm(x_scale.numel(), len(w), fast)

    samples = [make() for make in TestRowwiseGemm().samples().values()]
    reached = {tile(*sample) for sample in samples if sample[0].numel() and sample[1].numel()}
    files = (Path(__file__).parents[1] / "csrc" / "gemm_tiles").iterdir()
    assert reached == {file.stem.removeprefix("gemm_").removesuffix("_sm90a") for file in files}
