"""LoRA over quantized layers, by each of PEFT's and transformers' ways."""

import copy

import checkpoint_writers as write
import pytest
import torch
from closeness import error
from tiny_models import logits, tiny_model, transformers

from oprack.cutlass_quantize import dequantize_model, quantize_model, transformers_backend
from oprack.testing import assert_same_bits

peft = pytest.importorskip("peft")
Auto = transformers.AutoModelForCausalLM
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


@pytest.fixture(params=["fp8", "block_fp8", "int8", "int4", "gptq", "gpt2"])
def model(request, device, tmp_path):
    if request.param == "gptq":
        transformers_backend.register()
        write.gptq(tiny_model("llama"), tmp_path / "base", desc_act=True, group_size=32)
        return Auto.from_pretrained(tmp_path / "base", device_map=device)
    name, format = ("gpt2", "int4") if request.param == "gpt2" else ("llama", request.param)
    return quantize_model(tiny_model(name).to(device), format)


def lora(**options):
    return peft.LoraConfig(r=4, target_modules="all-linear", lora_alpha=16, **options)


def train(model):
    ids = torch.tensor([[5, 9, 200, 17, 44, 3, 101, 60]], device=model.device)
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    assert trained and all("lora" in name for name in trained)
    optimizer, losses = torch.optim.Adam(trained.values(), 3e-3), []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(model(input_ids=ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.3


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_train_and_merge(model, use_dora, safe_merge, tmp_path):
    floats, before = dequantize_model(copy.deepcopy(model)), logits(model)
    tuned = peft.get_peft_model(model, lora(use_dora=use_dora))
    train(tuned)
    after = logits(tuned)
    tuned.save_pretrained(tmp_path / "adapter")
    on_floats = peft.PeftModel.from_pretrained(floats, tmp_path / "adapter")
    assert error(logits(on_floats), after) < 0.15 * error(before, after)

    merged = tuned.merge_and_unload(safe_merge=safe_merge)
    assert error(logits(merged), logits(on_floats)) < 1e-4
    merged.save_pretrained(tmp_path / "merged")
    assert "quant" not in (tmp_path / "merged" / "config.json").read_text()
    assert error(logits(Auto.from_pretrained(tmp_path / "merged")), logits(merged).cpu()) < 1e-4


def test_add_adapter_and_load_adapter(model, tmp_path):
    other, before = copy.deepcopy(model), logits(model)
    model.add_adapter(lora())
    train(model)
    model.save_pretrained(tmp_path / "adapter")
    other.load_adapter(tmp_path / "adapter")
    assert_same_bits(logits(other), logits(model))
    other.disable_adapters()
    assert_same_bits(logits(other), before)


def test_only_the_layers_with_an_adapter_become_floats(device, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(quantize_model(tiny_model("llama").to(device)), config)
    merged = model.merge_and_unload()
    attention = merged.model.layers[0].self_attn
    assert (type(attention.q_proj), attention.k_proj.format) == (torch.nn.Linear, "fp8")
    merged.save_pretrained(tmp_path)
    assert_same_bits(logits(Auto.from_pretrained(tmp_path, device_map=device)), logits(merged))
