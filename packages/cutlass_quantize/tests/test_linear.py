import copy
import io
import math
from pathlib import Path

import pytest
import torch
from closeness import error
from safetensors.torch import load_file, save_file
from torch import nn

from oprack.cutlass_quantize import (
    BlockFp8Linear,
    Fp8Linear,
    Int4Linear,
    Int8Linear,
    dequantize_model,
    quantize_model,
)
from oprack.testing import FLOATS, assert_same_bits

KINDS = {"fp8": Fp8Linear, "block_fp8": BlockFp8Linear, "int8": Int8Linear, "int4": Int4Linear}
# Of the weight, and of the output.
ERRORS = {
    "fp8": (0.03, 0.05),
    "block_fp8": (0.03, 0.05),
    "int8": (0.005, 0.012),
    "int4": (0.07, 0.08),
}
SAVED = Path(__file__).parent / "saved"
pytestmark = pytest.mark.parametrize("format", KINDS)


def small_model(dtype=None):
    return nn.Sequential(nn.Linear(200, 77), nn.ReLU(), nn.Linear(77, 8, bias=False)).to(dtype)


def stored(model):
    return list(model.state_dict().values())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("leading", [(), (5,), (2, 3, 40), (0,)])
def test_it_stands_in_for_the_float_layer(device, format, dtype, leading):
    plain = nn.Linear(333, 3420, device=device, dtype=dtype)
    layer = quantize_model(copy.deepcopy(plain), format)
    x = torch.randn(*leading, 333, device=device, dtype=dtype)
    out, expected = layer(x), plain(x)
    assert (out.shape, out.dtype) == (expected.shape, dtype)
    assert error(layer.dequantized_weight(), plain.weight) < ERRORS[format][0]
    assert out.numel() == 0 or error(out, expected) < ERRORS[format][1]
    with torch.no_grad():
        assert_same_bits(layer(x), out)


def test_the_constructor_matches_a_conversion(device, format):
    torch.manual_seed(1)
    made = KINDS[format](200, 77, device=device)
    torch.manual_seed(1)
    assert_same_bits(
        stored(made), stored(quantize_model(nn.Linear(200, 77, device=device), format))
    )
    assert isinstance(made, nn.Linear)
    assert [name for name, _ in made.named_parameters()] == ["bias"]


def test_a_wrong_width_is_refused(device, format):
    with pytest.raises((RuntimeError, ValueError), match="76"):
        KINDS[format](75, 8, device=device)(torch.ones(2, 76, device=device))


@pytest.mark.parametrize("dtype", FLOATS)
def test_gradients_are_those_of_the_dequantized_layer(device, format, dtype):
    layer = KINDS[format](200, 77, device=device, dtype=dtype)
    x = torch.randn(3, 5, 200, device=device, dtype=dtype, requires_grad=True)
    seed = torch.randn(3, 5, 77, device=device, dtype=dtype)
    of_x, of_bias = torch.autograd.grad(layer(x), [x, layer.bias], seed)
    assert (of_x.dtype, of_bias.dtype) == (dtype, dtype)
    assert error(of_x, seed.float() @ layer.dequantized_weight()) < 2**-7
    assert error(of_bias, seed.float().sum((0, 1))) < 2**-7


def test_an_adapter_trains_through_frozen_layers(device, format):
    model = quantize_model(small_model().to(device), format).requires_grad_(False)
    before = copy.deepcopy(stored(model))
    down, up = nn.Linear(200, 8, device=device), nn.Linear(8, 77, device=device)
    model[0].register_forward_hook(lambda _, inputs, out: out + up(down(inputs[0])))
    x, target = torch.randn(32, 200, device=device), torch.randn(32, 8, device=device)
    optimizer, losses = torch.optim.Adam([*down.parameters(), *up.parameters()], 0.02), []
    for _ in range(100):
        optimizer.zero_grad()
        losses.append(nn.functional.mse_loss(model(x), target))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 10
    assert_same_bits(stored(model), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_compiles_whole_with_its_gradient(device, format, dtype):
    torch.compiler.reset()
    model = quantize_model(small_model(dtype).to(device), format)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for rows in (5, 40):
        x = torch.randn(2, rows, 200, device=device, dtype=dtype, requires_grad=True)
        ours, eager = compiled(x), model(x)
        assert_same_bits(ours, eager)
        gradients = (torch.autograd.grad(out, [x, model[0].bias], eager) for out in (ours, eager))
        assert all(error(*pair) < 2**-7 for pair in zip(*gradients, strict=True))
        with torch.no_grad():
            assert_same_bits(compiled(x), eager)


def test_it_exports(device, format):
    model, file = quantize_model(small_model().to(device), format), io.BytesIO()
    x, rows = torch.randn(9, 200, device=device), {0: torch.export.Dim.DYNAMIC}
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=[rows]), file)
    assert_same_bits(torch.export.load(file).module()(x[:4]), model(x[:4]))


def test_autocast_chooses_the_dtype(device, format):
    layer, x = KINDS[format](200, 77, device=device), torch.randn(4, 200, device=device)
    with torch.autocast(device, dtype=torch.bfloat16):
        out = layer(x)
    assert_same_bits(out, layer(x).bfloat16())


def test_casts_move_the_weights_and_leave_their_format(device, format):
    model = quantize_model(small_model(), format)
    before = copy.deepcopy(list(model.buffers()))
    model.half().to(device, torch.float32).bfloat16()
    assert_same_bits(list(model.buffers()), before)
    assert {buffer.device.type for buffer in model.buffers()} == {device}
    assert model[0].bias.dtype == torch.bfloat16


@pytest.mark.parametrize("how", ["state_dict", "safetensors", "pickle"])
def test_round_trips(device, format, how, tmp_path):
    model, path = quantize_model(small_model().to(device), format), tmp_path / "model"
    with torch.device("meta"):
        loaded = quantize_model(small_model(), format)
    if how == "state_dict":
        torch.save(model.state_dict(), path)
        loaded.to_empty(device=device).load_state_dict(torch.load(path))
    elif how == "safetensors":
        save_file(model.state_dict(), path)
        loaded.load_state_dict(load_file(path, device), assign=True)
    else:
        torch.save(model, path)
        loaded = torch.load(path, weights_only=False)
    x = torch.randn(4, 200, device=device)
    assert_same_bits([stored(loaded), loaded(x)], [stored(model), model(x)])


def test_the_stored_format(format):
    state = KINDS[format](201, 77).state_dict()
    groups = torch.bfloat16, (2, 77)
    expected = {
        "fp8": {
            "weight": (torch.float8_e4m3fn, (77, 201)),
            "weight_scale": (torch.float32, (77, 1)),
        },
        "block_fp8": {
            "weight": (torch.float8_e4m3fn, (77, 201)),
            "weight_scale": (torch.float32, (1, 2)),
            "weight_block_size": (torch.int32, (2,)),
        },
        "int8": {"weight": (torch.int8, (77, 201)), "weight_scale": (torch.float32, (77, 1))},
        "int4": {
            "weight": (torch.int8, (77, 101)),
            "weight_scale": groups,
            "weight_zero": groups,
            "weight_group_size": (torch.int32, ()),
        },
    }[format] | {"bias": (torch.float32, (77,))}
    assert {name: (tensor.dtype, tensor.shape) for name, tensor in state.items()} == expected


def test_files_of_earlier_releases_load(device, format):
    files = sorted(SAVED.glob(f"*-{format}.safetensors"))
    assert files
    for file in files:
        state, layer = load_file(file, device), KINDS[format](201, 8, device=device)
        x, out = state.pop("x"), state.pop("out")
        layer.load_state_dict(state)
        assert error(layer(x), out) < 2**-8


def test_other_checkpoints_are_refused(format):
    model = quantize_model(small_model(), format)
    before = copy.deepcopy(stored(model))
    others = {
        r"0\.weight of .*Linear must be torch\..*, but is torch\.float32": small_model(),
        "must be": quantize_model(small_model(), "int4", group_size=100),
    }
    for message, other in others.items():
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(other.state_dict(), strict=False)
        assert_same_bits(stored(model), before)


def test_the_filter_shared_layers_and_tied_weights(format):
    shared, table, head = nn.Linear(8, 8), nn.Embedding(10, 8), nn.Linear(8, 10)
    head.weight = table.weight
    model = nn.Sequential(table, shared, nn.Sequential(shared, nn.Linear(8, 8)), head)
    asked = []
    assert model is quantize_model(
        model, format, lambda name, _: asked.append(name) or name != "2.1"
    )
    assert asked == ["1", "2.1", "3"]
    assert [type(layer) for layer in (*model[2], head)] == [KINDS[format], nn.Linear, KINDS[format]]
    assert table.weight.dtype == torch.float32
    once = copy.deepcopy(stored(shared))
    quantize_model(model, format)
    assert_same_bits(stored(shared), once)


def test_a_bad_option_changes_nothing(format):
    model = small_model()
    with pytest.raises(ValueError, match=f"format must be one of .*, but is '{format}x'"):
        quantize_model(model, format + "x")
    with pytest.raises(ValueError, match="group_size must be positive"):
        quantize_model(model, "int4", group_size=0)
    assert type(model[0]) is nn.Linear


def test_torchs_own_transformer(device, format):
    block = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    plain = nn.TransformerEncoder(block, 2).to(device).eval()
    model = quantize_model(copy.deepcopy(plain), format)
    x, padding = torch.randn(2, 9, 64, device=device), torch.zeros(2, 9, device=device).bool()
    padding[1, 5:] = True
    with torch.inference_mode():
        ours, theirs = (each(x, src_key_padding_mask=padding)[~padding] for each in (model, plain))
    assert 0 < error(ours, theirs) < 0.05


def test_a_bad_weight_spoils_only_its_output(device, format):
    layer = nn.Linear(64, 4, device=device)
    with torch.no_grad():
        layer.weight[0], layer.weight[1, 3], layer.weight[2, 3] = 0, math.nan, math.inf
    out = quantize_model(layer, format)(torch.ones(64, device=device))
    if format == "block_fp8":  # These rows share their scale.
        assert not out.isfinite().any()
        return
    assert out.isfinite().tolist() == [True, False, False, True]
    torch.testing.assert_close(out[0], layer.bias[0], rtol=2**-8, atol=1e-5)


def test_a_saved_pickle_loads(format):
    (file,) = SAVED.glob(f"*-{format}.pickle")
    layer, x, out = torch.load(file, weights_only=False)
    assert error(layer(x), out) < 2**-8 and "weight" in layer.state_dict()
    assert_same_bits(layer.weight.clone(), layer.dequantized_weight())


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_input_shows_in_its_own_row(device, format, value):
    x = torch.ones(3, 200, device=device)
    x[1, 7], x[2] = value, 0
    assert KINDS[format](200, 8, device=device)(x).isfinite().sum(1).tolist() == [8, 0, 8]


def test_it_is_built_from_ready_codes(device, format):
    layer, x = KINDS[format](201, 77, device=device), torch.randn(4, 201, device=device)
    names = ["weight", "weight_scale", *["weight_zero"] * (format == "int4"), "bias"]
    given, more = [layer.state_dict()[name] for name in names], {"in_features": 201}
    more = more if format == "int4" else {}
    built = KINDS[format].from_codes(*given, **more)
    assert_same_bits([stored(built), built(x)], [stored(layer), layer(x)])
    for i, name in enumerate(["codes", "scale"]):
        for wrong in (given[i].int(), given[i][1:] if i else given[i][None]):
            with pytest.raises(ValueError, match=f"{name} must"):
                KINDS[format].from_codes(*given[:i], wrong, *given[i + 1 :], **more)
    with pytest.raises(ValueError, match="bias must be 77 floats"):
        KINDS[format].from_codes(*given[:-1], given[-1][1:], **more)


def test_dequantizing_gives_float_layers(device, format):
    plain = small_model().to(device)
    model = quantize_model(copy.deepcopy(plain), format)
    weights = [model[i].dequantized_weight() for i in (0, 2)]
    assert dequantize_model(model) is model and type(model[0]) is nn.Linear
    assert list(model.state_dict()) == list(plain.state_dict())
    assert_same_bits([model[i].weight.detach() for i in (0, 2)], weights)
    assert all(each.requires_grad for each in model.parameters())
    frozen = dequantize_model(quantize_model(plain, format).requires_grad_(False), torch.float16)
    assert (frozen[0].weight.requires_grad, frozen[0].weight.dtype) == (False, torch.float16)


@pytest.mark.parametrize("shape", [(200, 77), (256, 300), (300, 256)])
def test_compiled_code_reads_the_same_weight(device, format, shape):
    torch.compiler.reset()
    layer = KINDS[format](*shape, device=device)
    assert_same_bits(torch.compile(lambda: layer.weight * 2, fullgraph=True)(), layer.weight * 2)
