"""`quantize_model` on transformers' language models. `--large` takes all that can be tiny."""

import copy

import pytest
import torch
from closeness import error
from tiny_models import ARCHITECTURES, AUTO, logits, tiny_model

from oprack.cutlass_quantize import QuantizedExperts, quantize_model
from oprack.testing import assert_same_bits

QUICK = {
    "bart", "falcon_mamba", "gpt2", "gpt_neox", "jamba", "llama", "mamba", "mixtral", "nllb-moe",
    "phimoe", "qwen2_moe", "switch_transformers", "t5",
}  # fmt: skip
CASES = [
    pytest.param(kind, name, marks=() if name in QUICK else pytest.mark.large, id=f"{name}-{kind}")
    for kind, name in ARCHITECTURES
]


def layers_of(twin, converted):
    twin.config._is_quantized = True
    for name, layer in converted.named_modules():
        if hasattr(layer, "weight_codes"):
            yield twin.get_submodule(name), layer


def experts_of(twin, converted):
    for name, module in converted.named_modules():
        if isinstance(module, QuantizedExperts):
            yield twin.get_submodule(name), module


def with_products(plain, converted):
    """The float model with the dequantized weights, and the quantized layers' products."""
    twin = copy.deepcopy(plain)
    for own, layer in layers_of(twin, converted):
        assert (layer.weight - own.weight).norm() <= 0.15 * own.weight.norm() + 1e-6
        own.weight = torch.nn.Parameter(layer.weight.clone(), requires_grad=False)
        own.forward = layer.forward
    for own, experts in experts_of(twin, converted):
        for name, weight in experts.dequantized_weights().items():
            assert error(weight, getattr(own, name)) <= 0.15
        own.forward = experts.forward
    return twin


def with_noise(plain, converted):
    """The float model with the dequantized weights, and for FP8 inputs that torch has rounded."""

    def rounded(_, inputs):
        scale = inputs[0].abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
        return (inputs[0] / scale).to(torch.float8_e4m3fn).float() * scale

    twin = copy.deepcopy(plain)
    for own, layer in layers_of(twin, converted):
        own.weight = torch.nn.Parameter(layer.weight.clone(), requires_grad=False)
        if layer.format == "fp8":
            own.register_forward_pre_hook(rounded)
    for own, experts in experts_of(twin, converted):
        own.load_state_dict(experts.dequantized_weights(), strict=False)
    return twin


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "name"), CASES)
def test_it_runs_close_to_its_float_model_and_comes_back(device, kind, name, tmp_path):
    try:
        plain = tiny_model(name, kind).to(device)
        expected = logits(plain)
        assert expected.isfinite().all() and expected.any()
    except Exception as reason:
        if name in QUICK:
            raise
        pytest.skip(f"the float model cannot be built tiny: {type(reason).__name__}")

    for format, everything in [("fp8", False), ("int4", False), ("fp8", True)]:
        model = quantize_model(
            copy.deepcopy(plain), format, (lambda *_: True) if everything else None, 32
        )
        actual = logits(model)
        assert_same_bits(actual, logits(with_products(plain, model)))
        # A random model may be so sensitive, as in its routing, that any such rounding moves it.
        unavoidable = error(logits(with_noise(plain, model)), expected)
        assert error(actual, expected) < max(0.3, 2 * unavoidable)
        if name not in QUICK and not comes_back(plain, kind, expected, tmp_path / "float"):
            continue
        model.save_pretrained(tmp_path / format)
        loaded = AUTO[kind].from_pretrained(tmp_path / format).to(device)
        if name == "rwkv":  # A fresh one scales some weights in place, which makes them floats.
            model.rwkv.layers_are_rescaled = False
            actual = logits(model)
        assert_same_bits(logits(loaded), actual)


def comes_back(plain, kind, expected, folder):
    try:
        plain.save_pretrained(folder)
        return torch.equal(logits(AUTO[kind].from_pretrained(folder).to(plain.device)), expected)
    except Exception:
        return False
