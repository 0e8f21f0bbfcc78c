"""Checkpoints in the formats that people publish."""

import copy
import weakref
from functools import partial
from pathlib import Path

import checkpoint_writers as write
import pytest
import torch
from closeness import error
from safetensors.torch import load_file
from tiny_models import logits, tiny_model, transformers

from oprack.cutlass_quantize import Int4Linear, quantize_model, transformers_backend
from oprack.testing import assert_same_bits
from oprack.testing.processes import python_output

Auto = transformers.AutoModelForCausalLM
SAVED = Path(__file__).parent / "saved"
UP = "model.layers.0.mlp.up_proj"


def preset(name):
    return partial(write.compressed_tensors, **{name: ["Linear"]})


# The writer, and the format of the layers.
WRITERS = {
    "block fp8": (write.fp8, "block_fp8"),
    "block fp8, bf16 scales": (partial(write.fp8, scales=torch.bfloat16), "block_fp8"),
    "block fp8, bytes": (partial(write.fp8, scales=torch.uint8, scale_fmt="ue8m0"), "block_fp8"),
    "block fp8, e8m0": (partial(write.fp8, scales=torch.float8_e8m0fnu), "block_fp8"),
    "other blocks": (
        partial(write.fp8, weight_block_size=[64, 32], quant_method="FP8"),
        "block_fp8",
    ),
    "static fp8": (partial(write.fp8, weight_block_size=None, activation_scheme="static"), "fp8"),
    "gptq": (write.gptq, "int4"),
    "gptq, symmetric": (partial(write.gptq, sym=True, scales=torch.bfloat16), "int4"),
    "gptq, desc_act": (partial(write.gptq, desc_act=True, group_size=32), "int4"),
    "gptq, partial desc_act": (partial(write.gptq, desc_act=True, quant_method="GPTQ"), "int4"),
    "gptq, whole rows": (partial(write.gptq, group_size=-1, checkpoint_format="GPTQ_V2"), "int4"),
    "awq": (partial(write.awq, modules_to_not_convert=["o_proj"]), "int4"),
    "awq, capitals": (partial(write.awq, quant_method="AWQ", version="GEMM"), "int4"),
    "FP8_DYNAMIC": (preset("FP8_DYNAMIC"), "fp8"),
    "FP8": (preset("FP8"), "fp8"),
    "FP8_BLOCK": (preset("FP8_BLOCK"), "block_fp8"),
    "W8A8": (preset("W8A8"), "int8"),
    "W4A16": (preset("W4A16"), "int4"),
    "W4A16_ASYM": (preset("W4A16_ASYM"), "int4"),
}


@pytest.fixture(autouse=True)
def registered():
    transformers_backend.register()


def model_for(name, **options):
    """compressed-tensors writes no partial groups."""
    whole = {"hidden_size": 128, "intermediate_size": 384} if name.startswith("W4") else {}
    return write.llama(**whole | options)


def assert_stands_for(model, weights):
    """Within the rounding of a scale and a zero to bf16."""
    assert {name for name, m in model.named_modules() if hasattr(m, "weight_codes")} == set(weights)
    for name, expected in weights.items():
        found = model.get_submodule(name).dequantized_weight().cpu()
        assert ((found - expected).abs() <= 2**-7 * expected.abs().amax(1, keepdim=True)).all()
        assert error(found, expected) < 2**-8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", WRITERS)
def test_it_loads_runs_and_saves(device, name, dtype, tmp_path):
    writer, format = WRITERS[name]
    twin = copy.deepcopy(plain := model_for(name, dtype=dtype))
    weights = writer(plain, tmp_path)
    if dtype == torch.float16:
        write.shard(tmp_path)
    model, report = Auto.from_pretrained(tmp_path, device_map=device, output_loading_info=True)
    assert not any(report.values()) and model.dtype == dtype
    assert model.get_submodule(UP).format == format and len(weights) == 6
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_stands_for(model, weights)
    for layer, weight in weights.items():
        twin.get_submodule(layer).weight.data = weight.to(dtype)
    assert error(logits(model).cpu(), logits(twin)) < (0.06 if "fp8" in format else 0.02)

    model.save_pretrained(tmp_path / "again")
    again = Auto.from_pretrained(tmp_path / "again", device_map=device)
    assert_same_bits(logits(again), logits(model))
    assert error(logits(model.dequantize()).cpu(), logits(twin)) < 0.02


@pytest.mark.parametrize(
    "folder", sorted((SAVED / "published").iterdir()), ids=lambda path: path.name
)
def test_what_the_formats_own_packers_wrote(device, folder):
    """`weights.expected` has what each packer's own reader made of them."""
    expected = {name: each.float() for name, each in load_file(folder / "weights.expected").items()}
    assert_stands_for(Auto.from_pretrained(folder, device_map=device), expected)


@pytest.mark.parametrize("name", ["awq", "gptq, desc_act", "W4A16_ASYM"])
def test_layers_of_several_chunks(device, name, tmp_path):
    weights = WRITERS[name][0](model_for(name, hidden_size=384, intermediate_size=1536), tmp_path)
    assert_stands_for(Auto.from_pretrained(tmp_path, device_map=device), weights)


def test_groups_of_several_schemes(tmp_path):
    targets = {"FP8_DYNAMIC": ["Linear"], "W4A16": ["re:.*mlp.*"], "W8A8": [UP]}
    weights = write.compressed_tensors(model_for("W4"), tmp_path, **targets)
    model = Auto.from_pretrained(tmp_path)
    assert_stands_for(model, weights)
    assert [model.get_submodule(name).format for name in weights] == [
        *["fp8"] * 3,
        "int4",
        "int8",
        "int4",
    ]


def test_conv1d_another_head_and_a_layer_that_the_model_lacks(tmp_path):
    weights = write.gptq(tiny_model("gpt2"), tmp_path, desc_act=True, group_size=32)
    write.edit(
        tmp_path,
        lambda config, state: state.update(
            {k.replace("h.1.", "h.2."): v.clone() for k, v in state.items() if ".h.1." in k}
        ),
    )
    assert_stands_for(Auto.from_pretrained(tmp_path), weights)
    body = {name.removeprefix("transformer."): weight for name, weight in weights.items()}
    assert_stands_for(transformers.AutoModel.from_pretrained(tmp_path), body)


def test_unused_biases_of_zeros_and_a_pickled_file(tmp_path):
    weights = write.gptq(write.llama(), tmp_path)
    write.edit(tmp_path, lambda config, state: state.update({f"{UP}.bias": torch.zeros(328)}))
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    model = Auto.from_pretrained(tmp_path, use_safetensors=False)
    assert_stands_for(model, weights)
    assert model.get_submodule(UP).bias is None


@pytest.mark.parametrize("name", ["block fp8", "gptq, desc_act"])
def test_compiled_and_offloaded(device, name, tmp_path):
    pytest.importorskip("accelerate")
    torch.compiler.reset()
    WRITERS[name][0](write.llama(torch.float32), tmp_path)
    model = Auto.from_pretrained(tmp_path, device_map=device)
    assert (
        error(logits(torch.compile(model, fullgraph=True, backend="aot_eager")), logits(model))
        < 1e-3
    )
    places = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], device
    )
    places["model.layers"] = "disk"
    offloaded = Auto.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "disk")
    assert error(logits(offloaded, device), logits(model)) < 1e-3


def test_an_order_of_inputs_comes_and_goes_with_a_state_dict(device):
    layer, x = Int4Linear(96, 8, device=device, group_size=32), torch.randn(3, 96, device=device)
    before, order = copy.deepcopy(layer), torch.randperm(96, device=device)
    given = layer.weight_codes, layer.weight_scale, layer.weight_zero, layer.bias, 32
    layer.load_state_dict(Int4Linear.from_codes(*given, order=order).state_dict())
    assert_same_bits(layer(x), before(x[:, order]))
    assert_same_bits(layer.dequantized_weight()[:, order], before.dequantized_weight())
    layer.load_state_dict(before.state_dict())
    assert_same_bits(layer(x), before(x))
    with pytest.raises(ValueError, match="order must name each of the 96 inputs once"):
        Int4Linear.from_codes(*given, order=order // 2)


def settings(**changes):
    return lambda config, state: config.update(changes)


def scheme(part, **changes):
    def change(config, state):
        (group,) = config["config_groups"].values()
        group[part] = group[part] | changes if changes else None

    return change


def tensor(name, make):
    return lambda config, state: state.update({name: make(state.get(name))})


def without(name):
    return lambda config, state: state.pop(name)


REFUSED = [
    ("gptq", settings(bits=8), "gptq checkpoints with bits=8"),
    ("gptq", settings(checkpoint_format="marlin"), "checkpoint_format='marlin'"),
    ("gptq", settings(dynamic={"+:.*up_proj": {"bits": 3}}), "bits=3"),
    ("gptq", settings(dynamic={"-:.*up_proj": {}}), "up_proj is quantized, but listed"),
    ("gptq", settings(group_size=64), r"qzeros has shape \[\d, \d+\], not"),
    ("gptq", settings(group_size=100), "qzeros has shape|g_idx that does not make groups of 100"),
    ("gptq", settings(quant_method="awq"), "qweight has shape"),
    ("gptq", without(f"{UP}.scales"), "up_proj.scales is missing"),
    ("gptq", without(f"{UP}.qweight"), "up_proj.qweight is missing"),
    ("gptq", tensor(f"{UP}.qzeros", lambda z: z | 15), "a zero of 0 in format 'gptq'"),
    ("gptq", tensor(f"{UP}.bias", lambda _: torch.ones(328)), "up_proj.bias, but its config"),
    ("gptq", without("model.layers.0.self_attn.q_proj.bias"), "lacks .*q_proj.bias"),
    ("gptq, symmetric", settings(checkpoint_format="gptq_v2"), "zeros in the other convention"),
    ("gptq, desc_act", without(f"{UP}.g_idx"), "g_idx is missing"),
    ("awq", settings(version="GEMV"), "version='gemv'"),
    ("awq", tensor("model.layers.0.mlp.act_fn.scales", lambda _: torch.ones(328)), "act_fn.scales"),
    ("block fp8", settings(fmt="e5m2"), "fmt='e5m2'"),
    ("block fp8", settings(weight_block_size=[64, 64]), "weight_scale_inv has shape"),
    ("block fp8", settings(weight_block_size=[128]), r"weight_block_size=\[128\]"),
    ("block fp8", settings(modules_to_not_convert=[UP]), "up_proj is quantized, but listed"),
    ("block fp8", without(f"{UP}.weight_scale_inv"), "up_proj.weight_scale_inv is missing"),
    ("block fp8", tensor(f"{UP}.weight", torch.Tensor.bfloat16), "weight is torch.bfloat16"),
    (
        "block fp8",
        tensor("model.embed_tokens.weight", lambda w: w.to(torch.float8_e4m3fn)),
        "embed_tokens is no plain linear layer",
    ),
    ("FP8_DYNAMIC", scheme("input_activations"), "input_activations are of another type"),
    ("FP8_DYNAMIC", scheme("weights", strategy="tensor"), "weight_scale has shape"),
    ("FP8_DYNAMIC", settings(ignore=["re:.*up_proj"]), "up_proj is quantized, but listed"),
    ("FP8_DYNAMIC", settings(transform_config={"config_groups": {"u": {}}}), "transform_config"),
    ("FP8_DYNAMIC", settings(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
    ("W8A8", scheme("weights", symmetric=False), "symmetric=False"),
    ("W4A16", scheme("weights", num_bits=8), "num_bits=8"),
    ("W4A16", scheme("weights", symmetric=False), "weight_zero_point is missing"),
    ("W4A16_ASYM", scheme("weights", symmetric=True), "weight_zero_point has no place"),
    ("W4A16", tensor(f"{UP}.weight_shape", lambda shape: shape - 1), "weight_shape is"),
]


@pytest.mark.parametrize(("name", "change", "message"), REFUSED, ids=[case[2] for case in REFUSED])
def test_what_cannot_run_is_refused_by_name(name, change, message, tmp_path):
    WRITERS[name][0](model_for(name), tmp_path)
    write.edit(tmp_path, change)
    with pytest.raises((ValueError, NotImplementedError), match=message):
        Auto.from_pretrained(tmp_path)


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_truncated_shard_is_named(kept, tmp_path):
    write.awq(write.llama(), tmp_path)
    write.shard(tmp_path)
    file = tmp_path / "model-00002-of-00003.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{file.name} is truncated"):
        Auto.from_pretrained(tmp_path)


def test_floats_under_a_quantized_config_are_refused(tmp_path):
    write.llama().save_pretrained(tmp_path)
    write.edit(tmp_path, settings(quant_method="gptq", bits=4))
    with pytest.raises(ValueError, match="none of this model's layers is quantized"):
        Auto.from_pretrained(tmp_path)


@pytest.mark.parametrize("loader", [Auto, transformers.AutoModel, transformers.LlamaForCausalLM])
@pytest.mark.parametrize("writer", [write.fp8, write.awq])
def test_a_quantization_config_of_none_is_the_default(loader, writer, tmp_path):
    writer(write.llama(), tmp_path)
    given = loader.from_pretrained(tmp_path, quantization_config=None).state_dict()
    expected = loader.from_pretrained(tmp_path).state_dict()
    assert list(given) == list(expected)
    assert_same_bits(list(given.values()), list(expected.values()))


def test_no_other_package_is_needed_and_converting_takes_over_no_format(tmp_path):
    preset("W4A16")(model_for("W4"), tmp_path)
    python_output(
        "-c",
        f"""if True:
        import sys, pytest, torch
        sys.modules["compressed_tensors"] = None
        from transformers import AutoModelForCausalLM as Auto, AutoConfig
        from oprack.cutlass_quantize import quantize_model, transformers_backend
        config = AutoConfig.from_pretrained({str(tmp_path)!r})
        del config.quantization_config
        quantize_model(Auto.from_config(config)).save_pretrained("{tmp_path}/ours")
        assert Auto.from_pretrained("{tmp_path}/ours").get_submodule({UP!r}).format == "fp8"
        with pytest.raises(ImportError, match="compressed.tensors"):
            Auto.from_pretrained({str(tmp_path)!r})
        transformers_backend.register()
        assert Auto.from_pretrained({str(tmp_path)!r}).get_submodule({UP!r}).format == "int4"
    """,
    )


def test_transformers_reads_our_8_bit_models_without_us(tmp_path):
    pytest.importorskip("compressed_tensors")
    expected = {}
    for format in ("fp8", "block_fp8", "int8"):
        model = write.llama(hidden_size=128, intermediate_size=256, head_dim=32)
        quantize_model(model, format, lambda name, _: name.endswith("proj") and "o_" not in name)
        model.save_pretrained(tmp_path / format)
        expected[format] = logits(model)
    python_output(
        "-c",
        f"""if True:
        import sys, torch
        from transformers import AutoModelForCausalLM as Auto
        ids = torch.tensor([[5, 9, 200, 17, 44, 3, 101, 60]])
        models = {{f: Auto.from_pretrained(f"{tmp_path}/{{f}}") for f in {list(expected)}}}
        found = {{format: model(ids).logits for format, model in models.items()}}
        assert "oprack.cutlass_quantize" not in sys.modules
        torch.save(found, "{tmp_path}/found.pt")
    """,
        CUDA_VISIBLE_DEVICES="",
    )
    for format, found in torch.load(tmp_path / "found.pt").items():
        assert error(found, expected[format]) < 0.06, format


@pytest.mark.parametrize("format", ["fp8", "block_fp8", "int8", "int4"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
def test_a_float_checkpoint_is_quantized_as_it_loads(device, name, format, tmp_path, monkeypatch):
    tiny_model(name, dtype=torch.bfloat16).save_pretrained(tmp_path, max_shard_size="50KB")
    expected = quantize_model(
        Auto.from_pretrained(tmp_path, device_map=device), format, group_size=32
    )
    held, quantize = [], transformers_backend.quantized_weights

    def watched(layer, floats, **options):
        assert not any(each() is not None for each in held)
        held.extend(weakref.ref(w if w._base is None else w._base) for w in floats.values())
        return quantize(layer, floats, **options)

    monkeypatch.setattr(transformers_backend, "quantized_weights", watched)
    config = transformers_backend.OprackConfig(format, group_size=32)
    model = Auto.from_pretrained(tmp_path, device_map=device, quantization_config=config)
    assert len(held) >= 8
    model.save_pretrained(tmp_path / "again")
    for each in (model, Auto.from_pretrained(tmp_path / "again", device_map=device)):
        assert_same_bits(logits(each), logits(expected))
