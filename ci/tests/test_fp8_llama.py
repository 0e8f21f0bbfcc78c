"""Unmodified transformers, with FbgemmFp8Config, on oprack. It insists on an sm_90 GPU."""

from pathlib import Path

import pytest
import torch
import transformers
from clients import python

pytestmark = pytest.mark.gpu
LAYERS = 4


def distance(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Layers of the size of Llama 3.2 1B's, with random weights."""
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("transformers needs sm_90 for FP8")
    config = transformers.LlamaConfig(
        vocab_size=1000,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=LAYERS,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("llama")
    with torch.device("cuda"):
        transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder / "bf16")
    return folder


def quantize(folder, on_oprack):
    worker, output = Path(__file__).with_name("fp8_llama_worker.py"), folder / f"{on_oprack}.pt"
    python(worker, folder / "bf16", output, on_oprack=on_oprack)
    results = torch.load(output)
    assert results["on oprack"] == on_oprack
    return results


@pytest.fixture(scope="module")
def ours(folder):
    return quantize(folder, on_oprack=True)


def test_quantizes_runs_saves_and_reloads(ours):
    dtypes = [values.dtype for values in ours["weights"].values()]
    assert dtypes.count(torch.float8_e4m3fn) == 7 * LAYERS
    # Rounding both operands to e4m3 costs each product 4%, and there are 7 in a layer.
    assert 0 < distance(ours["fp8"], ours["bf16"]) < 0.04 * (7 * LAYERS) ** 0.5
    assert torch.equal(ours["fp8, reloaded"], ours["fp8"])


@pytest.mark.fbgemm
def test_matches_fbgemm(folder, ours):
    theirs = quantize(folder, on_oprack=False)
    for name, values in ours["weights"].items():
        assert distance(values.float(), theirs["weights"][name].float()) < 0.002, name
    apart, error = distance(ours["fp8"], theirs["fp8"]), distance(theirs["fp8"], theirs["bf16"])
    our_error = distance(ours["fp8"], ours["bf16"])
    print(f"from FBGEMM's logits {apart:.4f}; from bf16's {our_error:.4f}, FBGEMM {error:.4f}")
    assert apart < error
    assert our_error < 1.02 * error
