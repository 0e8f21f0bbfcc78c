import math

import pytest
import torch
from hypothesis import strategies as st

from oprack import cutlass_quantize
from oprack.cutlass_quantize import (
    _native,
    quantize_fp8_block,
    quantize_fp8_group,
    quantize_fp8_per_col,
    quantize_fp8_per_row,
    quantize_fp8_per_tensor,
)
from oprack.testing import FLOATS, BadInput, Conformance, assert_same_bits

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def rows(shape, dtype=torch.bfloat16):
    """Rows whose sizes differ by orders of magnitude."""
    return (torch.randn(shape) * 10 ** torch.empty((*shape[:-1], 1)).uniform_(-7, 3)).to(dtype)


def cast(x, dtype=E4M3):
    return x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def as_matrix(x):
    return x.float().reshape(math.prod(x.shape[:-1]), x.shape[-1])


def magnitudes(x):
    return x.float().abs().nan_to_num(0, math.inf)


def scale_of_rows(x, scale_ub, dtype=E4M3):
    most = torch.tensor(torch.finfo(dtype).max)
    amax = torch.nn.functional.pad(magnitudes(x), (0, 1)).amax(1)
    if scale_ub is not None:
        amax = torch.minimum(amax, scale_ub.float().view(()))
    return torch.maximum(amax / most, 1 / (512 * most))


def reference(input, bs=None, scale_ub=None, output_dtype=None):
    x, dtype = as_matrix(input), output_dtype or E4M3
    scale = scale_of_rows(x, scale_ub, dtype)
    return [cast(x / scale[:, None], dtype).view(input.shape), scale]


def per_tensor(input, bs=None, scale_ub=None):
    counted = as_matrix(torch.atleast_1d(input))[:bs]
    scale = scale_of_rows(counted.reshape(1, -1), scale_ub).view(())
    return [cast(input.float() / scale), scale]


def per_column(input, bs=None, scale_ub=None):
    scale = scale_of_rows(as_matrix(input)[:bs].T, scale_ub)
    return [cast(input.float() / scale), scale]


def per_block(input, height=256, width=256, scale_ub=None, k_major=True):
    x = as_matrix(input)
    height, width = min(height, len(x) + 1), min(width, x.shape[1] + 1)
    down, across = math.ceil(len(x) / height), math.ceil(x.shape[1] / width)
    padded = torch.nn.functional.pad(x, (0, -x.shape[1] % width, 0, -len(x) % height))
    amax = magnitudes(padded.view(down, height, across, width)).amax((1, 3))
    factor = torch.tensor(448.0) / amax.clamp(
        max=math.inf if scale_ub is None else scale_ub.item()
    ).clamp(1e-12)
    each = factor.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(x), : x.shape[1]]
    return cast(x * each).view(input.shape), 1 / (factor if k_major else factor.T)


def draw_rows(draw):
    width = draw(st.integers(1, 200) | st.integers(1, 1500).map(lambda n: 8 * n))
    return rows((draw(st.integers(1, 150)), width), draw(st.sampled_from(FLOATS)))


def draw_cap(draw):
    return draw(st.none() | st.floats(0.01, 100).map(lambda value: torch.tensor([value])))


class Quantizer(Conformance):
    package = cutlass_quantize
    differentiable = False
    traced_samples = 1
    compare = staticmethod(assert_same_bits)
    cap_position = 2

    def bad_contents(self):
        arguments = list(next(iter(self.samples().values()))())
        arguments[self.cap_position] = None
        uncapped = self.reference(*arguments)
        arguments[self.cap_position] = torch.tensor([-1.5])
        return [BadInput("scale_ub is -1.5, but must be positive", tuple(arguments), uncapped)]


class TestQuantizePerRow(Quantizer):
    name = "quantize_fp8_per_row"
    traced_samples = 2
    reference = staticmethod(reference)

    def samples(self):
        return {
            "capped": lambda: (rows((9, 64)), None, torch.tensor([1.5])),
            "3-D": lambda: (rows((2, 3, 1024)),),
            "e5m2": lambda: (rows((5, 512)), None, None, E5M2),
            "with-bs": lambda: (rows((4, 32)), torch.tensor([2])),
            "half": lambda: (rows((200, 8192), torch.float16),),
            "float": lambda: (rows((300, 2052), torch.float32),),
            "odd-width": lambda: (rows((7, 4099)),),
            "wide": lambda: (rows((3, 28672)),),
            "wider-than-registers": lambda: (rows((2, 100_000)),),
            "1-D": lambda: (rows((5,)),),
            "no-rows": lambda: (rows((0, 16)),),
            "no-columns": lambda: (rows((3, 0)),),
        }

    def draw(self, draw):
        return draw_rows(draw), None, draw_cap(draw), draw(st.sampled_from([None, E4M3, E5M2]))

    def bad_arguments(self):
        x = rows((2, 8))
        return [
            BadInput("input must be float32, float16 or bfloat16, but is int32", (x.int(),)),
            BadInput("input must have at least one dimension", (x[0, 0],)),
            BadInput("scale_ub must have one element, but has shape [8]", (x, None, x[0])),
            BadInput("or float8_e5m2, but is int8", (x, None, None, torch.int8)),
            BadInput("stochastic_rounding=True is not supported", (x, None, None, None, True)),
        ]


class TestQuantizePerTensor(Quantizer):
    name = "quantize_fp8_per_tensor"
    index_arguments = (1,)
    reference = staticmethod(per_tensor)

    def samples(self):
        return {
            "capped": lambda: (rows((9, 64)), torch.tensor([7]), torch.tensor([1.5])),
            "3-D": lambda: (rows((4, 3, 1024)), torch.tensor(2)),
            "half": lambda: (rows((900, 8192), torch.float16),),
            "float": lambda: (rows((300, 2052), torch.float32),),
            "odd-width": lambda: (rows((7, 4099)), torch.tensor([3])),
            "none-counted": lambda: (rows((4, 32)), torch.tensor([0])),
            "1-D": lambda: (rows((5,)),),
            "no-rows": lambda: (rows((0, 16)),),
            "no-columns": lambda: (rows((3, 0)),),
        }

    def draw(self, draw):
        x = draw_rows(draw)
        return x, draw(st.none() | st.integers(0, len(x)).map(torch.tensor)), draw_cap(draw)

    def bad_arguments(self):
        x, counts = rows((2, 8)), torch.tensor([1, 1])
        return [
            BadInput("input must be float32, float16 or bfloat16, but is int32", (x.int(),)),
            BadInput("bs must have one element, but has shape [2]", (x, counts)),
            BadInput("bs must be int32 or int64, but is bfloat16", (x, x[0, 0])),
        ]

    def bad_contents(self):
        x = rows((3, 8))
        return super().bad_contents() + [
            BadInput(
                f"bs is {bs}, but must be from 0 to 3", (x, torch.tensor(bs)), self.reference(x)
            )
            for bs in (-1, 4)
        ]


class TestQuantizePerColumn(TestQuantizePerTensor):
    name = "quantize_fp8_per_col"
    reference = staticmethod(per_column)


class TestPerTensorScale(TestQuantizePerTensor):
    name = "get_fp8_per_tensor_scale"

    def reference(self, input, bs=None, scale_ub=None):
        if not input.numel():
            return torch.empty(0)
        return per_tensor(torch.atleast_1d(input)[:bs], None, scale_ub)[1].view(1)


class TestFixedScale(Quantizer):
    name = "quantize_fp8_per_tensor_fixed_scale"

    def reference(self, input, scale, bs=None):
        return cast(input.float() / scale.float().view(()) if input.numel() else input)

    def samples(self):
        return {
            "plain": lambda: (rows((9, 64)), torch.tensor([0.03])),
            "odd-size": lambda: (rows((3, 7, 411), torch.float32), torch.tensor(3.0).half()),
            "large": lambda: (rows((300, 8192), torch.float16), torch.tensor(1e-3)),
            "empty": lambda: (rows((0, 16)), torch.empty(0)),
        }

    def draw(self, draw):
        return draw_rows(draw), torch.tensor([draw(st.floats(1e-9, 1e3))])

    def bad_arguments(self):
        x = rows((2, 8))
        return [
            BadInput("scale must have one element, but has shape [8]", (x, x[0])),
            BadInput("stochatic_rounding=True is not supported", (x, x[0, 0], None, True)),
        ]

    def bad_contents(self):
        x = torch.ones(2, 8)
        return [
            BadInput(f"scale is {scale}, but must be", (x, torch.tensor(float(scale))), cast(x * 0))
            for scale in ("0", "nan")
        ]


class TestQuantizeBlocks(Quantizer):
    name = "quantize_fp8_block"
    cap_position = 3
    reference = staticmethod(per_block)

    def samples(self):
        return {
            "capped": lambda: (rows((9, 64)), 4, 32, torch.tensor([1.5])),
            "defaults": lambda: (rows((600, 520)),),
            "k-first": lambda: (rows((3, 100, 384), torch.float16), 128, 128, None, False),
            "odd-blocks": lambda: (rows((50, 77), torch.float32), 7, 5),
            "width-96": lambda: (rows((50, 200)), 16, 96),
            "beyond-registers": lambda: (rows((700, 512)), 600, 512),
            "1-D": lambda: (rows((5,)),),
            "no-rows": lambda: (rows((0, 16)),),
            "no-columns": lambda: (rows((3, 0)),),
        }

    def draw(self, draw):
        blocks = (draw(st.sampled_from([1, 32, 128]) | st.integers(1, 300)) for _ in range(2))
        return draw_rows(draw), *blocks, draw_cap(draw), draw(st.booleans())

    def bad_arguments(self):
        x = rows((2, 8))
        return [
            BadInput("x must be float32, float16 or bfloat16, but is int32", (x.int(),)),
            BadInput("block_k must be positive, but is 0", (x, 1, 0)),
        ]


class TestQuantizeGroups(Quantizer):
    name = "quantize_fp8_group"

    def reference(self, x, group_size=128, scale_ub=None, m_sizes=None, k_major=True):
        return per_block(x, 1, group_size, scale_ub, k_major)

    def samples(self):
        return {
            "k-first": lambda: (rows((9, 300)), 128, torch.tensor([1.5]), None, False),
            "defaults": lambda: (rows((2, 100, 7168)),),
            "small-groups": lambda: (rows((5, 64), torch.float32), 8),
            "no-rows": lambda: (rows((0, 16)),),
        }

    def draw(self, draw):
        size = draw(st.sampled_from([32, 128]) | st.integers(1, 300))
        return draw_rows(draw), size, draw_cap(draw), None, draw(st.booleans())

    def bad_arguments(self):
        x = rows((2, 8))
        return [
            BadInput("group_size must be positive, but is -1", (x, -1)),
            BadInput("m_sizes is not supported", (x, 128, None, torch.tensor([2]))),
        ]


def test_stochastic_rounding_is_refused_by_name():
    with pytest.raises(RuntimeError, match="stochastic_rounding=True is not supported"):
        quantize_fp8_per_tensor(rows((2, 8)), stochastic_rounding=True)


def test_output_device(device):
    x = rows((4, 256))
    for function in (quantize_fp8_block, quantize_fp8_group):
        moved = function(x.to(device), use_triton=False, output_device="cpu")
        assert [tensor.device.type for tensor in moved] == ["cpu", "cpu"]
        assert_same_bits(moved, function(x))
        assert all(tensor.is_meta for tensor in function(x.to(device), output_device="meta"))


# Each gives one scale to a vector of 8.
ONE_SCALE = {
    "row": quantize_fp8_per_row,
    "tensor": quantize_fp8_per_tensor,
    "column": lambda x, **cap: quantize_fp8_per_col(x[:, None], **cap),
    "block": quantize_fp8_block,
    "group": quantize_fp8_group,
}


@pytest.mark.parametrize("kind", ONE_SCALE)
@pytest.mark.parametrize(
    ("values", "cap", "expected", "amax"),
    [
        ([0, 0, 0], None, [0, 0, 0], None),
        ([math.nan, 2, -1], None, [math.nan, 448, -224], 2),
        ([math.inf, -math.inf, 1], None, [math.nan, math.nan, 0], math.inf),
        ([math.inf, -math.inf, 1], 4, [448, -448, 112], 4),
        ([2.0**30, 1, -1], None, [448, 0, 0], 2.0**30),
        ([2.0**30, 1, -1], 4, [448, 112, -112], 4),
    ],
    ids=["zeros", "nan", "infinity", "capped-infinity", "outlier", "capped-outlier"],
)
def test_special_values(device, kind, values, cap, expected, amax):
    x = torch.tensor(values + [0] * 5, dtype=torch.bfloat16, device=device)
    q, scale = ONE_SCALE[kind](x, scale_ub=cap and torch.tensor([float(cap)], device=device))
    assert q.float().flatten().tolist() == pytest.approx(expected + [0] * 5, nan_ok=True)
    least = 1e-12 if kind in ("block", "group") else 1 / 512
    assert scale.item() == pytest.approx((amax or least) / 448, rel=1e-6, abs=0)


@pytest.mark.parametrize("fp8", [E4M3, E5M2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_finite_16_bit_value_rounds_as_a_division_does(device, dtype, fp8):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    values = values.nan_to_num(0, 0, 0)
    limits = torch.cat([torch.arange(128, 256) / 64, 10 ** torch.linspace(-9, 38, 40)])
    x = torch.where(values.abs() <= limits[:, None], values, 0)
    actual = quantize_fp8_per_row(x.to(device), output_dtype=fp8)
    assert_same_bits(actual, reference(x, output_dtype=fp8))


def test_zero_rows_nan_and_infinity(device):
    x = torch.zeros(3, 8, dtype=torch.bfloat16, device=device)
    x[1, :2] = torch.tensor([torch.nan, 2])
    x[2, :3] = torch.tensor([torch.inf, -torch.inf, 1])
    q, scale = quantize_fp8_per_row(x, scale_ub=torch.tensor([4.0], device=device))
    expected = torch.tensor([[0, 0, 0], [torch.nan, 448, 0], [448, -448, 112]])
    torch.testing.assert_close(q.float().cpu()[:, :3], expected, equal_nan=True)
    assert_same_bits(scale, torch.tensor([1 / 512, 2, 4]) / torch.tensor(448.0))

    q, scale = quantize_fp8_per_row(x[2])
    assert scale.item() == math.inf
    assert q.float().isnan().tolist() == [True, True] + [False] * 6


@pytest.mark.parametrize("count", [1, 10_000])
@pytest.mark.parametrize("vectors", [0, 1, 33, 128, 1024, 4096, 10**6])
def test_plan_holds_the_row_in_registers_where_a_block_can(count, vectors):
    plan = _native.plan_quantize(count, vectors)
    assert plan["threads"] <= 1024
    assert plan["threads"] % plan["threads_per_row"] == 0
    assert plan["threads_per_row"] * plan["held"] >= min(vectors, 4096)


@pytest.mark.large
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (quantize_fp8_per_row, reference),
        (quantize_fp8_per_tensor, per_tensor),
        (quantize_fp8_per_col, per_column),
        (quantize_fp8_block, per_block),
    ],
)
def test_more_than_2_31_elements(device, function, expected):
    x = torch.zeros(2**18 + 1024, 2**13, dtype=torch.bfloat16, device=device)
    x[-1024:] = last = rows((1024, 2**13))
    (q, scale), (last_q, last_scale) = function(x), expected(last)
    assert_same_bits(q[-1024:], last_q)
    assert_same_bits(scale.flatten()[-last_scale.numel() :], last_scale.flatten())
