"""What `quantize_model` converts, and models that do more with a layer than call it."""

import copy
import logging

import pytest
import torch
from closeness import error
from tiny_models import logits, tiny_model, transformers
from torch import nn
from torch.autograd import forward_ad

from oprack.cutlass_quantize import dequantize_model, quantize_model
from oprack.testing import assert_same_bits

FORMATS = pytest.mark.parametrize("format", ["fp8", "int4"])


def converted(model):
    return {name for name, layer in model.named_modules() if hasattr(layer, "weight_codes")}


def left(model):
    return {name for name, layer in model.named_modules() if type(layer) is nn.Linear}


def test_heads_and_tied_weights_are_left():
    model = quantize_model(tiny_model("llama", tie_word_embeddings=True))
    assert left(model) == {"lm_head"} and model.lm_head.weight is model.model.embed_tokens.weight
    classifier = transformers.AutoModelForSequenceClassification.from_config(
        tiny_model("bert").config
    )
    assert left(quantize_model(classifier)) == {"classifier"}
    plain = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 8), nn.Linear(8, 10))
    plain[2].weight = plain[0].weight
    assert converted(quantize_model(plain)) == {"1"}


def test_routers_are_left_and_gated_projections_are_not():
    moe = nn.ModuleDict({"gate": nn.Linear(8, 8), "experts": nn.ModuleList([nn.Linear(8, 8)])})
    mlp = nn.ModuleDict({"gate": nn.Linear(8, 32), "gate_proj": nn.Linear(8, 4)})
    model = nn.ModuleDict(
        {"moe": moe, "mlp": mlp, "router": nn.Linear(8, 8), "gate": nn.Linear(8, 2)}
    )
    assert left(quantize_model(model)) == {"moe.gate", "router", "gate"}


@pytest.mark.parametrize("frozen", [False, True])
def test_peft_adapters_are_left_and_train(device, frozen):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        target_modules=["q_proj"], modules_to_save=["o_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(tiny_model("llama").to(device), config)
    trained = [each for each in model.parameters() if each.requires_grad]
    expected = logits(model)
    quantize_model(model.requires_grad_(False) if frozen else model)
    assert sum(name.endswith("q_proj.base_layer") for name in converted(model)) == 2
    assert set(trained) <= set(model.parameters()) and 0 < error(logits(model), expected) < 0.1
    if not frozen:
        model(torch.tensor([[1, 2, 3]], device=device)).logits.sum().backward()
        assert all(each.grad.any() for each in trained)


def test_what_trains_in_a_frozen_model_is_left():
    model = nn.Sequential(nn.Linear(64, 64).requires_grad_(False), nn.Linear(64, 4))
    assert converted(quantize_model(model)) == {"0"}


@FORMATS
def test_conv1d(device, format, tmp_path):
    plain = transformers.pytorch_utils.Conv1D(24, 256).to(device)
    layer, x = quantize_model(copy.deepcopy(plain), format), torch.randn(2, 3, 256, device=device)
    assert converted(layer) == {""} and layer.dequantized_weight().shape == (24, 256)
    assert error(layer(x), plain(x)) < 0.15 and error(layer.weight, plain.weight) < 0.15
    assert isinstance(layer, type(plain)) and not isinstance(layer, nn.Linear)
    torch.save(layer, tmp_path / "layer")
    assert_same_bits(torch.load(tmp_path / "layer", weights_only=False)(x), layer(x))
    assert type(dequantize_model(layer)) is type(plain) and error(layer(x), plain(x)) < 0.15


def test_the_log_says_what_happened(caplog):
    with caplog.at_level(logging.INFO, "oprack"):
        quantize_model(tiny_model("gpt2"))
        quantize_model(nn.MultiheadAttention(8, 2))
    first, second = (each for each in caplog.records if each.name.startswith("oprack"))
    assert "8 of 9 layers to fp8; the model went from 0.7 MB to 0.4 MB" in first.message
    assert "Converted: transformer.h.*.attn.c_attn, " in first.message
    assert "Left (an output head): lm_head" in first.message
    assert second.levelname == "WARNING" and "a subclass of nn.Linear): out_proj" in second.message


@FORMATS
@pytest.mark.parametrize("compiled", [False, True])
def test_reading_the_weight_gives_floats(device, format, compiled):
    torch.compiler.reset()
    layer = quantize_model(nn.Linear(64, 8, device=device), format).bfloat16()

    def read(layer, x):
        weight = layer.weight
        x = x.to(weight.device, weight.dtype)
        return (
            nn.functional.linear(x, weight),
            x @ weight.T,
            weight.data[1:].float(),
            torch.cat([weight, x]),
        )

    x = torch.randn(3, 64, device=device, requires_grad=True)
    plain = nn.Linear(64, 8, device=device)
    plain.weight = nn.Parameter(layer.dequantized_weight(torch.bfloat16), requires_grad=False)
    call = torch.compile(read, fullgraph=True, backend="aot_eager") if compiled else read
    ours, theirs = call(layer, x), read(plain, x)
    assert_same_bits(ours, theirs)
    assert_same_bits(*(torch.autograd.grad(each[0].sum(), x) for each in (ours, theirs)))
    with torch.inference_mode():
        assert_same_bits(read(layer, x), theirs)
    assert layer.weight.tolist() == copy.deepcopy(layer.weight).tolist() == plain.weight.tolist()


@FORMATS
@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.mul_(2).add_(1),
        lambda weight: weight.data.copy_(weight * 3),
        lambda weight: weight.__setitem__((0, slice(3)), 1),
        lambda weight: weight.T[5].zero_(),
        lambda weight: weight.split(3)[1].view(-1).neg_(),
        lambda weight: setattr(weight, "data", weight.data.__iadd__(1e-4)),
        lambda weight: torch.ones(8, 64, out=weight),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_changing_the_weight_makes_a_float_layer(format, change, mode):
    layer = quantize_model(nn.Linear(64, 8), format)
    earlier, expected = layer.weight, layer.dequantized_weight()
    with pytest.raises(RuntimeError, match="`filter`"):
        earlier.data_ptr()
    with mode():
        change(layer.weight), change(expected)
    assert type(layer) is nn.Linear and not layer.weight.requires_grad
    assert torch.equal(layer.weight, expected) and torch.equal(earlier, expected)


def test_long_work_shows_progress(monkeypatch, capsys):
    quantize_model(nn.Linear(64, 8))
    assert not capsys.readouterr().err
    monkeypatch.setattr("oprack.cutlass_quantize.convert._WEIGHTS_WORTH_A_PROGRESS_BAR", 500)
    quantize_model(nn.Linear(64, 8))
    assert "100" in capsys.readouterr().err


@FORMATS
@pytest.mark.parametrize("requires_grad", [False, True])
def test_forward_mode_is_refused_by_name(format, requires_grad):
    layer, x = (
        quantize_model(nn.Linear(64, 8), format),
        torch.ones(2, 64, requires_grad=requires_grad),
    )
    refused = pytest.raises(NotImplementedError, match=f"{type(layer).__name__} does not support")
    with forward_ad.dual_level(), refused:
        layer(forward_ad.make_dual(x, x))


@FORMATS
@pytest.mark.parametrize("hooks_first", [False, True])
@pytest.mark.parametrize(
    "how", ["resident", "removed", "cpu", "cpu-with-buffers", "blocks", "disk"]
)
def test_accelerates_hooks(device, format, hooks_first, how, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = tiny_model("llama", tie_word_embeddings=True)
    expected = quantize_model(copy.deepcopy(model).to(device), format)

    def hook():
        if how == "disk":
            places = {"model.layers.1": "disk", "model.layers.0": device, "lm_head": device}
            places |= {f"model.{name}": device for name in ("embed_tokens", "norm", "rotary_emb")}
            accelerate.dispatch_model(model, places, main_device=device, offload_dir=tmp_path)
        elif how in ("resident", "removed"):
            accelerate.hooks.attach_align_device_hook(model, torch.device(device))
            if how == "removed":
                accelerate.hooks.remove_hook_from_submodules(model)
        else:
            accelerate.cpu_offload(
                model,
                torch.device(device),
                offload_buffers=how == "cpu-with-buffers",
                preload_module_classes=["LlamaDecoderLayer"] if how == "blocks" else None,
            )

    steps = [hook, lambda: quantize_model(model, format)]
    for step in steps if hooks_first else steps[::-1]:
        step()
    assert converted(model) == converted(expected)
    for _ in range(2):
        assert_same_bits(logits(model, device), logits(expected))
    if how in ("cpu", "cpu-with-buffers", "disk"):
        with pytest.raises(RuntimeError, match="offloads cannot become a float layer"):
            dequantize_model(model)
