import importlib

import pytest
import torch

from oprack.rowwise_quantize import (
    QuantizationContext,
    QuantizedCommCodec,
    SparseType,
    check_errors,
)

# The options, and the largest error as a share of the largest value.
CODECS = {
    "fp32": ({}, 0),
    "fp16": ({"loss_scale": 8.0}, 2**-11),
    "bf16": ({}, 2**-8),
    "fp8": ({}, 2**-4),
    "fp8 rows": ({"row_dim": 16}, 2**-4),
    "fp8 rows backward": ({"row_dim": 6, "is_fwd": False}, 2**-3),
    "int8": ({}, 1 / 255),
    "mx4": ({}, 1 / 4),
    "mx4 of 16": ({"row_dim": 16, "output_dtype": SparseType.BF16}, 1 / 4),
}


def codec_of(name):
    return QuantizedCommCodec(SparseType(name.split()[0]), **CODECS[name][0])


@pytest.mark.parametrize("name", CODECS)
def test_a_message_can_be_split_and_decoded_by_other_ranks(device, name):
    codec, x = codec_of(name), torch.rand(5 * 96, device=device) - 0.5
    sent = codec.encode(x, context := codec.create_context())
    assert sent.dtype == codec.quantized_dtype
    parts = sent.split([codec.calc_quantized_size(count, context) for count in (192, 0, 288)])
    decoded = torch.cat([codec.decode(part, codec.create_context()) for part in parts])
    assert decoded.dtype == CODECS[name][0].get("output_dtype", SparseType.FP32).as_dtype()
    assert (decoded - x).abs().max() <= 0.5 * CODECS[name][1]


@pytest.mark.parametrize("name", CODECS)
def test_a_codec_compiles(device, name):
    codec, x = codec_of(name), torch.rand(96, device=device) - 0.5

    def both(x):
        context = codec.create_context()
        return codec.decode(codec.encode(x, context), context)

    torch.compiler.reset()
    assert torch.equal(torch.compile(both, fullgraph=True, backend="aot_eager")(x), both(x))


def test_int8_rows_of_any_size(device):
    codec, context = codec_of("int8"), QuantizationContext(row_dim=6)
    x = 5 + torch.rand(60, device=device)
    sent = codec.encode(x, context)
    assert len(sent) == codec.calc_quantized_size(60, context) == 10 * context.row_dim_quant == 160
    assert (codec.decode(sent, context) - x).abs().max() <= 0.51 / 255


@pytest.mark.parametrize("is_fwd", [True, False])
def test_int8_without_a_context_can_be_summed(device, is_fwd):
    codec = QuantizedCommCodec(SparseType.INT8, is_fwd=is_fwd)
    a, b = torch.rand(2, 3, 5, device=device) * (1 if is_fwd else 1e-12)
    torch.testing.assert_close(
        codec.decode(codec.encode(a) + codec.encode(b)), a + b, rtol=0.01, atol=0
    )


def test_the_loss_scale_keeps_small_gradients(device):
    codec = QuantizedCommCodec(SparseType.FP16, loss_scale=2.0**20)
    x = torch.tensor([2.0**-30, -1, torch.nan], device=device)
    expected = torch.tensor([2.0**-30, -65504 / 2**20, torch.nan], device=device)
    torch.testing.assert_close(
        codec.decode(codec.encode(x)), expected, rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("name", ["fp8 rows", "int8", "mx4"])
@pytest.mark.parametrize("overflow", [torch.nan, torch.inf])
def test_an_overflow_reaches_the_receiver(device, name, overflow):
    codec, x = codec_of(name), torch.ones(64, device=device)
    x[40] = overflow
    context = codec.create_context()
    decoded = codec.decode(codec.encode(x, context), context)
    assert decoded[40].isnan() and decoded[:32].isfinite().all()


def test_padding(monkeypatch):
    def padded(name, x=torch.ones(2, 20)):  # noqa: B008
        context = (codec := codec_of(name)).create_context()
        return *codec.padded_size(x, [40, 20], 1, context), context.padded_dim_sum_per_rank

    assert padded("mx4") == (32, 12, [64, 32])
    assert padded("mx4", torch.ones(7)) == (7, 0, None)
    assert padded("fp8 rows") == (20, 0, None)
    monkeypatch.setenv("TORCHREC_ENABLE_FP8_ROWWISE_PADDING", "1")
    assert padded("fp8 rows") == (32, 12, [48, 32])
    assert padded("int8") == padded("fp8") == (20, 0, None)


def test_what_cannot_be_done_is_said():
    codec = codec_of("int8")
    with pytest.raises(ValueError, match="INT8 sends rows of 32 elements, but a message has 48"):
        codec.calc_quantized_size(48, codec.create_context())
    with pytest.raises(NotImplementedError, match="comm_precision=INT4 is not supported"):
        QuantizedCommCodec(SparseType.INT4)
    with pytest.warns(UserWarning, match="INT8 takes no loss_scale"):
        QuantizedCommCodec(SparseType.INT8, 2.0)


@pytest.mark.parametrize("place", [5, 100_000])
@pytest.mark.parametrize("value", [1.25, -3.0, torch.inf, torch.nan])
def test_fp8_without_a_scale_refuses_what_it_would_clamp(device, place, value):
    codec, x = codec_of("fp8"), torch.linspace(-1, 1, 100_001, device=device)
    assert (codec.decode(codec.encode(x)) - x).abs().max() <= 2**-4
    check_errors()
    x[place] = value
    with pytest.raises(RuntimeError, match=f"given {value:g}; in TorchRec, set fp8_quantize_dim"):
        codec.encode(x)
        check_errors()


@pytest.mark.fbgemm
@pytest.mark.parametrize("name", ["fp32", "bf16", "fp8", "int8", "mx4"])
def test_fbgemm_sends_the_same_bytes(name):
    library = importlib.import_module("fbgemm_gpu.quantize_comm")
    x, sides = torch.randn(30, 64) / 8, []
    for codec in (codec_of(name), library.QuantizedCommCodec(library.SparseType(name))):
        sent = codec.encode(x, context := codec.create_context())
        size = torch.tensor(codec.calc_quantized_size(x.numel(), context))
        sides.append([sent, size, codec.decode(sent, context)])
    torch.testing.assert_close(*sides, rtol=0, atol=0)
