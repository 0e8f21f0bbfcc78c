"""Saving and loading converted transformers models."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from closeness import error
from safetensors.torch import load_file, save_file
from tiny_models import logits, tiny_model, transformers

from oprack.cutlass_quantize import Fp8Linear, Int4Linear, quantize_model, transformers_backend
from oprack.testing import assert_same_bits

FORMATS = pytest.mark.parametrize("format", ["fp8", "block_fp8", "int8", "int4"])
SAVED = Path(__file__).parent / "saved"
Auto = transformers.AutoModelForCausalLM


def assert_same_model(actual, expected):
    ours, theirs = actual.state_dict(), expected.state_dict()
    assert list(ours) == list(theirs)
    assert_same_bits(
        [list(ours.values()), logits(actual)], [list(theirs.values()), logits(expected)]
    )


@FORMATS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shard", ["1GB", "9KB"])
def test_it_comes_back_and_saves_again(device, format, dtype, shard, tmp_path):
    model = tiny_model("llama", dtype=dtype, attention_bias=True, tie_word_embeddings=True)
    loaded = quantize_model(model.to(device), format, group_size=48)
    for _ in range(2):
        loaded.save_pretrained(tmp_path, max_shard_size=shard)
        assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (shard == "9KB")
        loaded = Auto.from_pretrained(tmp_path, device_map=device)
        assert_same_model(loaded, model)
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


def test_mixed_formats_a_converted_tied_head_and_another_head(tmp_path):
    model = tiny_model("llama", tie_word_embeddings=True)
    quantize_model(model, "int4", lambda name, _: "mlp" in name, 32)
    quantize_model(model, "fp8", lambda *_: True)
    model.save_pretrained(tmp_path)
    loaded = Auto.from_pretrained(tmp_path)
    for each in (model, loaded):
        each.tie_weights()
    assert_same_model(loaded, model)
    body = transformers.AutoModel.from_pretrained(tmp_path)
    assert_same_bits(list(body.state_dict().values()), list(model.model.state_dict().values()))
    model.model.save_pretrained(tmp_path / "body")
    assert type(Auto.from_pretrained(tmp_path / "body").model.layers[0].mlp.up_proj) is Int4Linear


@FORMATS
def test_layers_that_a_model_keeps_in_fp32(format, tmp_path):
    tiny_model("t5", "seq2seq").save_pretrained(tmp_path / "float")
    load = transformers.AutoModelForSeq2SeqLM.from_pretrained
    model = quantize_model(load(tmp_path / "float", dtype=torch.float16), format)
    model.save_pretrained(tmp_path / format)
    assert_same_model(load(tmp_path / format), model)


def test_a_float_model_of_the_same_config_stays_a_float_model(tmp_path):
    plain = tiny_model("llama")
    quantize_model(Auto.from_config(plain.config)).save_pretrained(tmp_path / "quantized")
    plain.save_pretrained(tmp_path / "float")
    assert "quant" not in (tmp_path / "float" / "config.json").read_text()


def test_another_process_needs_the_backend_and_never_loads_floats(tmp_path):
    for format in ("fp8", "int4"):
        model = quantize_model(tiny_model("gpt2"), format)
        model.save_pretrained(tmp_path / format)
        torch.save(logits(model), tmp_path / f"{format}.pt")
    code = """if True:
        import pytest, torch
        from transformers import AutoModelForCausalLM as Auto
        for format in ("fp8", "int4"):
            with pytest.raises(RuntimeError, match="mismatch"):
                Auto.from_pretrained(format)
        from oprack.cutlass_quantize import transformers_backend
        transformers_backend.register()
        transformers_backend.register()
        for format in ("fp8", "int4"):
            model = Auto.from_pretrained(format)
            logits = model(torch.tensor([[5, 9, 200, 17, 44, 3, 101, 60]])).logits
            assert torch.equal(logits, torch.load(f"{format}.pt"))
    """
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "Unknown quantization type, got oprack" in result.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config, state: config.update(format_version=3), "format 3.*upgrade"),
        (lambda config, state: config["groups"][0].update(format="int3"), "int3"),
        (
            lambda config, state: config["groups"][0].update(group_size=100),
            "group_size must be 100",
        ),
        (lambda config, state: config["groups"][0].update(format="fp8"), "mismatch"),
        (lambda config, state: config["groups"][0]["modules"].pop(), "mismatch"),
        (
            lambda config, state: state.pop("model.layers.1.mlp.up_proj.weight_zero"),
            "lacks model.layers.1.mlp.up_proj.weight_zero",
        ),
    ],
)
def test_a_damaged_checkpoint_is_refused(change, message, tmp_path):
    model = tiny_model("llama", intermediate_size=64)
    quantize_model(model, "int4").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    state = {key: value.clone() for key, value in load_file(tmp_path / "model.safetensors").items()}
    change(config["quantization_config"], state)
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises((ValueError, RuntimeError), match=message):
        Auto.from_pretrained(tmp_path)


@FORMATS
@pytest.mark.parametrize("source", ["state_dict", "file", "shards", "to_empty"])
def test_loading_on_the_meta_device(device, format, source, tmp_path):
    """Like SmolLM2, this model has a tied head and computes its rotary frequencies."""
    model = tiny_model("llama", tie_word_embeddings=True, dtype=torch.bfloat16).to(device)
    with torch.device("meta"):
        loaded = quantize_model(Auto.from_config(model.config), format).eval()
    quantize_model(model, format).save_pretrained(
        tmp_path, max_shard_size="9KB" if source == "shards" else "1GB"
    )
    if source == "state_dict":
        loaded.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    elif source == "to_empty":
        loaded.to_empty(device=device).load_state_dict(model.state_dict())
    else:
        for file in tmp_path.glob("*.safetensors"):
            state = {key: value.clone() for key, value in load_file(file, device).items()}
            loaded.load_state_dict(state, strict=source == "file", assign=True)
    assert_same_model(loaded, model)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


def test_a_saved_checkpoint_loads(device):
    transformers_backend.register()
    model = Auto.from_pretrained(SAVED / "pretrained-1").to(device)
    assert {Fp8Linear, Int4Linear} <= set(map(type, model.modules()))
    assert (
        error(logits(model).cpu(), load_file(SAVED / "logits.safetensors")["pretrained-1"]) < 0.02
    )


def test_a_saved_checkpoint_of_every_format_loads(device):
    transformers_backend.register()
    model = Auto.from_pretrained(SAVED / "pretrained-2", device_map=device)
    formats = {each.format for each in model.modules() if hasattr(each, "weight_codes")}
    assert len(formats) == 4 and "model.layers.0.mlp.down_proj.weight_order" in model.state_dict()
    assert error(logits(model).cpu(), load_file(SAVED / "pretrained-2.logits")["logits"]) < 0.02


def test_a_model_that_0_2_0_saved_opens_with_a_filter(device):
    """That release converted every `nn.Linear`, and saved no `quantization_config`."""
    folder = SAVED / "0.2.0-llama"
    config = transformers.AutoConfig.from_pretrained(folder)
    state = load_file(folder / "model.safetensors", device)
    with torch.device("meta"):
        usual = quantize_model(Auto.from_config(config))
        model = quantize_model(Auto.from_config(config), filter=lambda *_: True).eval()
    with pytest.raises(RuntimeError, match=r"lm_head\.weight is quantized.*`filter`"):
        usual.load_state_dict(state, strict=False, assign=True)
    model.load_state_dict(state, assign=True)
    assert error(logits(model).cpu(), load_file(SAVED / "logits.safetensors")["0.2.0-llama"]) < 0.02
