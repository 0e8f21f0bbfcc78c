"""The row formats in plain PyTorch, and what the ops' tests share."""

import pytest
import torch
from hypothesis import strategies as st
from torch.nn import functional

from oprack import rowwise_quantize
from oprack.testing import FLOATS, AgainstFbgemm, assert_same_bits

DTYPES = {0: torch.float32, 1: torch.float16, 5: torch.bfloat16}
NAN = torch.nan


def as_bytes(values):
    return values.contiguous().view(torch.uint8)


def from_bytes(data, dtype):
    return (
        data.flatten().clone().view(dtype).view(*data.shape[:-1], data.shape[-1] // dtype.itemsize)
    )


def pack(codes, bits):
    shifts = torch.arange(0, 8, bits)
    groups = codes.long().unflatten(-1, (codes.shape[-1] // len(shifts), len(shifts)))
    return (groups << shifts).sum(-1).byte()


def unpack(data, bits):
    return (data.long()[..., None] >> torch.arange(0, 8, bits)).flatten(-2) % 2**bits


def quantized(x, bits, scale_bytes, encode, not_finite, padding=1):
    """`encode(finite rows)` gives their codes and their scales' bytes."""
    if x.shape[-1] == 0:
        return torch.zeros(*x.shape[:-1], scale_bytes, dtype=torch.uint8)
    finite = x.isfinite().all(-1, keepdim=True)
    codes, scale = encode(x.detach().float().where(finite, 0))
    packed = pack(codes * finite, bits)
    packed = functional.pad(packed, (0, -packed.shape[-1] % padding))
    return torch.cat([packed, scale.where(finite, as_bytes(not_finite))], -1)


def extremes(x):
    """-0 is below 0."""
    low, high = x.aminmax(dim=-1, keepdim=True)
    negative = x.signbit().any(-1, keepdim=True)
    return low.abs().where(~negative, -low.abs()), high


def fused_8bit(x, device):
    epsilon = 1e-20 if device == "cuda" else 1e-8

    def encode(x):
        low, high = extremes(x)
        span = high - low
        divisor = (span + epsilon).where(span > 512 * epsilon, span).clamp(min=2**-120)
        codes = ((x - low) * (torch.tensor(255.0) / divisor)).round().clamp(0, 255)
        return codes, as_bytes(torch.cat([span / torch.full_like(span, 255), low], -1))

    return quantized(x, 8, 8, encode, torch.tensor([NAN, NAN]), 4 if device == "cuda" else 1)


def nbit(x, bits):
    def encode(x):
        low, high = extremes(x)
        bias, most = low.half(), 2**bits - 1
        scale = ((high - bias) / torch.full_like(high, most)).half()
        scale = scale.where(scale != 0, 1)
        codes = ((x - bias) * (1 / scale.float())).round().clamp(0, most)
        return codes, as_bytes(torch.cat([scale, bias], -1))

    return quantized(x, bits, 4, encode, torch.tensor([NAN, NAN]).half())


def rounded_once(a, b):
    """a + b, from fp64 to fp32. An inexact sum is made odd first, so that it is no false tie."""
    total = a + b
    error = (a - (total - (total - a))) + (b - (total - a))
    moves = (error.abs() > 0) & (total.view(torch.int64) % 2 == 0)
    return total.nextafter(error * torch.inf).where(moves, total).float()


def affine_values(rows, bits, scale_dtype, output_dtype=0, scale_is_last=True):
    size = 2 * scale_dtype.itemsize
    rows = rows if scale_is_last else rows.roll(-size, -1)
    scale, bias = from_bytes(rows[..., -size:], scale_dtype).double().split(1, -1)
    return rounded_once(unpack(rows[..., :-size], bits) * scale, bias).to(DTYPES[output_dtype])


def hfp8_values(ebits, bias):
    """Of all 256 codes."""
    steps = 2 ** (7 - ebits)
    pairs = (divmod(code, steps) for code in range(128))
    values = [(m / steps + (e > 0)) * 2.0 ** (max(e, 1) - bias) for e, m in pairs]
    return torch.tensor(values + [-value for value in values], dtype=torch.float64)


def nearest(magnitudes, values, tie_goes_up):
    """The place in the rising `values`. `tie_goes_up` takes the lower of two places."""
    magnitudes = magnitudes.double().contiguous()
    lower = (torch.searchsorted(values, magnitudes, right=True) - 1).clamp(max=len(values) - 2)
    middle = (values[lower] + values[lower + 1]) / 2
    return lower + ((magnitudes > middle) | ((magnitudes == middle) & tie_goes_up(lower)))


def hfp8(x, ebits, bias, max_pos):
    x = x.detach().float()
    magnitudes = x.abs().fmin(torch.tensor(max_pos))
    # Without a mantissa, it is the exponent of fp32 that must be even.
    odd = lambda code: (code + (127 - bias) * ((ebits == 7) & (code > 0))) % 2 == 1  # noqa: E731
    return (nearest(magnitudes, hfp8_values(ebits, bias)[:128], odd) + 128 * x.signbit()).byte()


ROW_TYPES = {True: (4, 15, 0.9375), False: (5, 31, 0.875)}


def fp8_rows(x, forward):
    def encode(x):
        factor = torch.tensor(ROW_TYPES[forward][2]) / (1e-20 + x.abs().amax(-1, keepdim=True))
        return hfp8(x * factor, *ROW_TYPES[forward]), as_bytes(functional.pad(factor, (0, 1)))

    return quantized(x, 8, 8, encode, torch.tensor([NAN, 0]), padding=4)


def fp8_row_values(rows, forward, output_dtype=0):
    values = hfp8_values(*ROW_TYPES[forward][:2]).float()[rows[..., :-8].long()]
    return (values / from_bytes(rows[..., -8:-4], torch.float32)).to(DTYPES[output_dtype])


E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def mx4_groups(x, mode):
    def encode(x):
        mantissa, exponent = x.double().abs().amax(-1, keepdim=True).frexp()
        rises = [2 * mantissa > 2**0.5, False, 2 * mantissa >= 1.75, None, 2 * mantissa > 1][mode]
        power = (exponent + rises - 3).where(mantissa > 0, -127).clamp(-127, 125)
        codes = nearest(x.abs() / 2.0 ** power.double(), E2M1, lambda _: True)
        return codes + 8 * x.signbit(), (power + 127).byte()

    return quantized(x, 4, 1, encode, torch.tensor([255], dtype=torch.uint8))


def mx4_values(rows, output_dtype):
    power = rows[..., -1:].double()
    factor = (2 ** (power - 127)).where(power < 255, NAN)
    return (torch.cat([E2M1, -E2M1])[unpack(rows[..., :-1], 4)] * factor).to(DTYPES[output_dtype])


def awkward_rows():
    rows = torch.randn(12, 16)
    rows[0], rows[1], rows[2] = 0, 3.3, -0.0
    rows[3, 5], rows[4, 0], rows[5, 15] = NAN, torch.inf, -torch.inf
    rows[6] = torch.arange(16) / 2  # Ties.
    return rows * torch.tensor([1] * 7 + [1e-3, 1e-9, 1e-25, 1e-40, 1e4])[:, None]


ROWS = {
    "rows": lambda: torch.randn(70, 32),
    "three-dimensions": lambda: torch.randn(3, 5, 256).half(),
    "one-row": lambda: torch.randn(100).bfloat16(),
    "narrow": lambda: torch.randn(600, 4),
    "wide": lambda: torch.randn(9, 5000),
    "many": lambda: torch.randn(3000, 64).bfloat16(),
    "awkward": awkward_rows,
    "no-rows": lambda: torch.randn(0, 8),
    "no-columns": lambda: torch.randn(3, 0),
}


def draw_rows(draw, multiple=1):
    shape = draw(st.integers(0, 70)), multiple * draw(st.integers(1, 600 // multiple))
    scale, shift = draw(st.sampled_from([1, 0.01, 300])), draw(st.sampled_from([0, 2]))
    return ((torch.randn(shape) + shift) * scale).to(draw(st.sampled_from(FLOATS)))


class RowOp(AgainstFbgemm):
    package = rowwise_quantize
    differentiable = False
    traced_samples = 1
    device = "cpu"

    @pytest.fixture(autouse=True)
    def note_device(self, request):
        if "device" in request.fixturenames:
            self.device = request.getfixturevalue("device")

    def compare(self, actual, expected):
        if actual.is_floating_point():
            assert torch.equal(actual.isnan(), expected.isnan())
            actual, expected = (each.where(~each.isnan(), 0) for each in (actual, expected))
        assert_same_bits(actual, expected)
