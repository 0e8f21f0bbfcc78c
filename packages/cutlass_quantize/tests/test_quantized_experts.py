"""The experts of transformers' models: converting, loading, training over and saving them."""

import copy
import io
import json
import logging
import re
from functools import partial
from pathlib import Path

import checkpoint_writers as write
import pytest
import torch
from closeness import error
from safetensors.torch import load_file
from tiny_models import logits, tiny_model, transformers
from torch import nn

from oprack.cutlass_quantize import (
    QuantizedExperts,
    dequantize_model,
    quantize_model,
    transformers_backend,
)
from oprack.cutlass_quantize.transformers_experts import activation_of
from oprack.testing import assert_same_bits
from oprack.testing.processes import python_output

Auto = transformers.AutoModelForCausalLM
SAVED = Path(__file__).parent / "saved"
FORMATS = "fp8", "block_fp8", "int8", "int4"


@pytest.fixture(autouse=True)
def registered():
    transformers_backend.register()


def moe(name="qwen3_moe", inner=128, **options):
    sizes = {"hidden_size": 256, "moe_intermediate_size": inner, "intermediate_size": inner}
    layers = {} if name.startswith(("deepseek", "gpt_oss", "llama4")) else {"num_hidden_layers": 1}
    model = tiny_model(name, dtype=torch.bfloat16, **sizes | layers | options)
    for key, bias in model.named_parameters():
        if key.endswith("proj_bias"):
            bias.detach().normal_(std=0.2)
    return model


def experts_of(model):
    return [module for module in model.modules() if "has_gate" in vars(module)][-1]


def routed(experts, device):
    count, generator = 4, torch.Generator().manual_seed(0)
    weights, ids = torch.rand(20, count, generator=generator).topk(2)
    x = torch.randn(20, experts.config.hidden_size, generator=generator).bfloat16()
    return x.to(device).requires_grad_(), ids.to(device), weights.to(device).requires_grad_()


def assert_same_model(actual, expected):
    ours, theirs = actual.state_dict(), expected.state_dict()
    assert ours.keys() == theirs.keys()
    assert_same_bits([*map(ours.get, theirs), logits(actual)], [*theirs.values(), logits(expected)])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("name", "inner"), [("qwen3_moe", 128), ("mixtral", 200), ("gpt_oss", 192)]
)
def test_converted_experts_stand_for_the_float_ones(device, name, inner, format):
    plain = experts_of(moe(name, inner)).to(device)
    experts = quantize_model(copy.deepcopy(plain), format, group_size=32)
    assert type(experts) is QuantizedExperts and experts.format == format
    size, plain_size = (sum(t.nbytes for t in m.state_dict().values()) for m in (experts, plain))
    assert size < (0.33 if format == "int4" else 0.53) * plain_size
    twin = dequantize_model(copy.deepcopy(experts))
    assert type(twin) is type(plain) and twin.state_dict().keys() == plain.state_dict().keys()
    for key, weight in plain.state_dict().items():
        assert error(twin.state_dict()[key], weight) < (0.1 if format == "int4" else 0.03)

    x, ids, weights = routed(plain, device)
    results = []
    for module in (experts, twin):
        out = module(x, ids, weights)
        biases = [each for key, each in module.named_parameters() if "bias" in key]
        results.append([out, *torch.autograd.grad(out, [x, weights, *biases], x.detach())])
    for ours, theirs in zip(*results, strict=True):
        assert error(ours, theirs) < (0.06 if "fp8" in format else 0.025)
    torch.save(experts, file := io.BytesIO())
    again = torch.load(io.BytesIO(file.getvalue()), weights_only=False).float()
    assert_same_bits(again(x, ids, weights), results[0][0])


def every_experts_class():
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        text = file.read_text()
        for name in re.findall(r"@use_experts_implementation.*\nclass (\w+)", text):
            if "def _apply_gate" in text:
                yield pytest.param(file, name, id=name)


@pytest.mark.parametrize(("file", "name"), list(every_experts_class()))
def test_each_gate_of_a_model_s_own_is_recognized(file, name):
    module = pytest.importorskip(f"transformers.models.{file.parent.name}.{file.stem}")
    settings = {"swiglu_limit": 3.0, "swiglu_alpha": 1.5, "mlp_gate_softcap": 2.0}
    settings |= {"mlp_up_softcap": 4.0, "hidden_act": "silu", "_experts_implementation": "eager"}

    class Config:
        def __getattr__(self, key):
            return [3.0, 3.0] if "limits" in key or "list" in key else settings.get(key, 8)

    cls = getattr(module, name)
    try:
        experts = cls(Config())
    except TypeError:
        experts = cls(Config(), 1)
    found = activation_of(experts)
    assert (found is None) == getattr(experts, "has_post_expert_norm", False)


def test_a_gate_that_the_op_lacks_is_left_in_floats(caplog):
    model = moe()
    experts_of(model)._apply_gate = lambda both: both.chunk(2, -1)[0].tanh() * both.chunk(2, -1)[1]
    with caplog.at_level(logging.INFO):
        quantize_model(model)
    assert (
        "Left (an activation or a norm that fused_experts lacks): model.layers.*.mlp.experts"
        in caplog.text
    )


def test_a_filter_sees_experts_as_a_linear_layer():
    seen = {}
    model = quantize_model(moe(), filter=lambda name, layer: seen.setdefault(name, layer) is None)
    layer = seen["model.layers.0.mlp.experts"]
    assert (layer.in_features, layer.out_features) == (256, 256) and isinstance(layer, nn.Linear)
    assert type(experts_of(model)) is not QuantizedExperts


def test_a_state_dict_brings_its_own_experts(device):
    """Earlier releases left experts in floats."""
    plain = moe()
    old = quantize_model(copy.deepcopy(plain), filter=lambda name, _: "attn" in name).to(device)
    new = quantize_model(copy.deepcopy(plain)).to(device)
    for saved in (old, new):
        with torch.device("meta"):
            model = quantize_model(Auto.from_config(plain.config, dtype=torch.bfloat16).eval())
        model.load_state_dict(saved.state_dict(), assign=True)
        assert_same_model(model, saved)
    with pytest.raises(RuntimeError, match=r"experts\.down_proj is quantized in the checkpoint"):
        old.load_state_dict(new.state_dict())


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("name", "inner"), [("qwen3_moe", 128), ("mixtral", 200), ("gpt_oss", 64)])
def test_converting_while_loading_and_saving_are_exact(device, name, inner, format, tmp_path):
    (plain := moe(name, inner)).save_pretrained(tmp_path / "float")
    config = transformers_backend.OprackConfig(format)
    model = Auto.from_pretrained(tmp_path / "float", quantization_config=config, device_map=device)
    assert_same_model(model, quantize_model(plain.to(device), format))
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    again, report = Auto.from_pretrained(tmp_path, device_map=device, output_loading_info=True)
    assert not any(report.values())
    assert_same_model(again, model)
    method = json.loads((tmp_path / "config.json").read_text())["quantization_config"][
        "quant_method"
    ]
    own = name == "gpt_oss" or format == "int4" or (format, inner) == ("block_fp8", 200)
    assert (method == "oprack") == own


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral"])
def test_transformers_reads_saved_fp8_experts_without_oprack(name, tmp_path):
    model = quantize_model(moe(name), "block_fp8")
    model.save_pretrained(tmp_path)
    assert any(
        re.search(r"experts\.3\.(w2|down_proj)\.weight_scale_inv", key)
        for key in load_file(tmp_path / "model.safetensors")
    )
    torch.save(experts_of(model).dequantized_weights(torch.bfloat16), tmp_path / "expected.pt")
    python_output(
        "-c",
        f"""if True:
        import torch, transformers as t
        config = t.FineGrainedFP8Config(dequantize=True)
        model = t.AutoModelForCausalLM.from_pretrained("{tmp_path}", quantization_config=config)
        found = model.model.layers[0].mlp.experts.state_dict()
        expected = torch.load("{tmp_path}/expected.pt")
        torch.testing.assert_close(dict(found), expected, check_dtype=False, rtol=0.01, atol=0)
        """,
        CUDA_VISIBLE_DEVICES="",
    )


def stacked(weights, layer):
    """What a writer's single matrices stand for, as the module has it."""

    def all_of(*parts):
        found = [
            v
            for k, v in weights.items()
            if re.search(rf"\.{layer}\..*experts\.\d\.({'|'.join(parts)})$", k)
        ]
        assert len(found) == 4
        return torch.stack(found)

    first = torch.cat([all_of("gate_proj", "w1"), all_of("up_proj", "w3")], 1)
    return {"gate_up_proj": first, "down_proj": all_of("down_proj", "w2")}


def assert_stands_for(model, weights):
    expected = stacked(weights, model.config.num_hidden_layers - 1)
    for name, found in experts_of(model).dequantized_weights().items():
        assert error(found.cpu(), expected[name]) < 2**-8
    twin = dequantize_model(copy.deepcopy(experts := experts_of(model)))
    inputs = routed(experts, model.device)
    assert error(experts(*inputs), twin(*inputs)) < 0.06


def by_the_library(preset):
    def writer(model, folder):
        """Its tools see a linear layer for each projection of each expert."""
        block = model.model.layers[0].mlp
        pairs = zip(block.experts.gate_up_proj, block.experts.down_proj, strict=True)
        block.experts = nn.ModuleList()
        for first, down in pairs:
            block.experts.append(expert := nn.Module())
            for name, weight in zip(("gate", "up", "down"), (*first.chunk(2), down), strict=True):
                expert.add_module(
                    f"{name}_proj", layer := nn.Linear(*weight.shape[::-1], bias=False)
                )
                layer.weight = nn.Parameter(weight.detach().clone())
        return write.compressed_tensors(model, folder, **{preset: ["Linear"]})

    return writer


PUBLISHED = {
    "Qwen3-MoE": ("qwen3_moe", 128, write.fp8),
    "DeepSeek-V3": ("deepseek_v3", 256, partial(write.fp8, scales=torch.bfloat16)),
    "partial blocks": ("mixtral", 200, write.fp8),
    "fp8 by tensor": ("mixtral", 64, partial(write.fp8, weight_block_size=None)),
    "gptq": ("qwen3_moe", 200, write.gptq),
    "gptq, desc_act": ("mixtral", 96, partial(write.gptq, desc_act=True, group_size=32)),
    "gptq, whole rows": ("qwen3_moe", 96, partial(write.gptq, group_size=-1)),
    "awq": ("mixtral", 128, write.awq),
    **{
        preset: ("qwen3_moe", 128, by_the_library(preset))
        for preset in ("FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W4A16", "W4A16_ASYM")
    },
}


@pytest.mark.parametrize("case", PUBLISHED)
def test_published_experts_load_and_save(device, case, tmp_path):
    name, inner, writer = PUBLISHED[case]
    weights = writer(moe(name, inner), tmp_path)
    write.shard(tmp_path)
    model, report = Auto.from_pretrained(tmp_path, device_map=device, output_loading_info=True)
    assert not any(report.values())
    assert_stands_for(model, weights)
    model.save_pretrained(tmp_path / "again")
    assert_same_model(Auto.from_pretrained(tmp_path / "again", device_map=device), model)
    base = transformers.AutoModel.from_pretrained(tmp_path, device_map=device)
    assert_same_bits(list(experts_of(base).buffers()), list(experts_of(model).buffers()))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("inner", [192, 64])
def test_stacked_experts_load(device, inner, transposed, tmp_path):
    """Of 192 or 64 gates, some share a block with ups."""
    plain, expected = moe("qwen3_moe", inner), {}
    write.fp8(plain, tmp_path)

    def stack(_, state):
        for key in [key for key in state if ".experts." in key]:
            del state[key]
        for name, weight in experts_of(plain).state_dict().items():
            scale = torch.rand(4, -(-weight.shape[1] // 128), -(-weight.shape[2] // 128)) / 100
            codes = (weight * 100).to(torch.float8_e4m3fn)
            each = scale.repeat_interleave(128, 1).repeat_interleave(128, 2)
            expected[name] = codes.float() * each[:, : weight.shape[1], : weight.shape[2]]
            for suffix, values in [("", codes), ("_scale_inv", scale)]:
                state[f"model.layers.0.mlp.experts.{name}{suffix}"] = (
                    values.mT if transposed else values
                )

    write.edit(tmp_path, stack)
    model = Auto.from_pretrained(tmp_path, device_map=device)
    torch.testing.assert_close(
        experts_of(model).dequantized_weights(), expected, check_device=False
    )
    model.save_pretrained(tmp_path / "again")
    assert_same_model(Auto.from_pretrained(tmp_path / "again", device_map=device), model)


def test_a_layer_that_the_model_lacks_and_float_experts_are_passed_over(tmp_path):
    """DeepSeek-V3 has one more layer, for drafting tokens. Some files leave a layer in floats."""
    plain = moe(num_hidden_layers=3)
    weights = write.fp8(plain, tmp_path)

    def change(_, state):
        for key in [key for key in state if ".0.mlp.experts." in key]:
            state[key.replace("layers.0", "layers.3")] = state.pop(key)
            if key.endswith("weight"):
                state[key] = weights[key.removesuffix(".weight")].bfloat16()

    write.edit(tmp_path, change)
    model = Auto.from_pretrained(tmp_path)
    assert_stands_for(model, weights)
    first = model.model.layers[0].mlp.experts
    assert_same_bits(first.gate_up_proj.detach(), stacked(weights, 0)["gate_up_proj"].bfloat16())


KEY = "model.layers.0.mlp.experts.2.up_proj."


@pytest.mark.parametrize(
    ("writer", "change", "message"),
    [
        (
            write.fp8,
            lambda s: s.pop(KEY + "weight_scale_inv"),
            "up_proj.weight_scale_inv is missing",
        ),
        (
            write.fp8,
            lambda s: [s.pop(k) for k in list(s) if KEY in k],
            "2.up_proj is missing or not",
        ),
        (
            write.fp8,
            lambda s: s.update({k.replace(".2.", ".4."): s[k].clone() for k in s if KEY in k}),
            "4.up_proj has no place",
        ),
        (write.awq, lambda s: s.update({KEY + "bias": torch.ones(128)}), "has biases for"),
        (
            partial(write.gptq, desc_act=True),
            lambda s: s.update({KEY + "g_idx": s[KEY + "g_idx"].flip(0)}),
            "another g_idx",
        ),
    ],
    ids=["scale", "matrix", "expert", "bias", "order"],
)
def test_a_damaged_checkpoint_is_refused_by_name(writer, change, message, tmp_path):
    writer(moe(), tmp_path)
    write.edit(tmp_path, lambda _, state: change(state))
    with pytest.raises((ValueError, NotImplementedError), match=re.escape(message)):
        Auto.from_pretrained(tmp_path)


def test_llama_4_keeps_float_experts_and_quantized_ones_are_refused(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        quantize_model(moe("llama4_text"))
    assert "Left (experts that take no backend)" in caplog.text

    def change(_, state):
        key = "model.layers.0.feed_forward.experts.0.up_proj.weight"
        state |= {key: torch.ones(128, 256).to(torch.float8_e4m3fn), key + "_scale": torch.ones(1)}

    write.fp8(moe("llama4_text"), tmp_path)
    write.edit(tmp_path, change)
    with pytest.raises(NotImplementedError, match="quantized experts that are stored as"):
        Auto.from_pretrained(tmp_path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["block_fp8", "int4"])
@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], "all-linear"], ids=["attention", "all"])
def test_lora_trains_over_them(device, format, targets):
    peft = pytest.importorskip("peft")
    model = quantize_model(moe().to(device), format)
    before = [each.clone() for each in experts_of(model).buffers()]
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-2)
    ids, losses = torch.randint(300, (2, 16), device=device), []
    for _ in range(10):
        losses.append(model(input_ids=ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.9 * losses[0]
    assert_same_bits(list(experts_of(model.merge_and_unload()).buffers()), before)


@pytest.mark.parametrize("format", ["block_fp8", "int4"])
def test_they_compile_without_graph_breaks(device, format):
    experts = quantize_model(experts_of(moe("gpt_oss", 64)).to(device), format)
    x, ids, weights = routed(experts, device)
    results = []
    for call in (experts, torch.compile(experts, fullgraph=True, backend="aot_eager")):
        out = call(x, ids, weights)
        results.append([out, *torch.autograd.grad(out, [x, weights], x.detach())])
    assert_same_bits(*results)


def test_a_saved_checkpoint_with_experts_of_every_format_loads(device):
    model = Auto.from_pretrained(SAVED / "pretrained-2-experts", device_map=device)
    assert {m.format for m in model.modules() if type(m) is QuantizedExperts} == set(FORMATS)
    expected = load_file(SAVED / "pretrained-2-experts.logits")["logits"]
    assert error(logits(model).cpu(), expected) < 0.02
