"""docs/examples/quantize_llm.py, and the model conversion that it shows."""

import copy
import re
import sys
from functools import partial

import pytest
import quantize_llm
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from oprack.testing import assert_same_bits


def run_example(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["quantize_llm.py", *map(str, arguments)])
    quantize_llm.main()


def printed_by_example(monkeypatch, capsys, *arguments):
    """Downloads the model, 270 MB, unless it is cached."""
    run_example(monkeypatch, *arguments)
    return capsys.readouterr().out


@pytest.mark.large
def test_the_pretrained_model_keeps_its_perplexity(monkeypatch, capsys):
    """A CPU without bf16 instructions needs a quarter of an hour for it."""
    printed = printed_by_example(monkeypatch, capsys)
    bf16, fp8, int4 = map(float, re.findall(r"perplexity (\S+)", printed))
    assert int(re.search(r"(\d+) tokens", printed)[1]) >= 10_000
    assert fp8 == pytest.approx(bf16, rel=0.05)
    (plain,) = map(float, re.findall(r"would give (\S+)", printed))
    assert int4 - bf16 < 2 / 3 * (plain - bf16)
    twins = [float(value) for value in re.findall(r"twin (\S+)", printed)]
    assert [fp8, int4] == pytest.approx(twins, rel=0.01)


def test_the_example_prints_the_sizes(monkeypatch, capsys):
    printed = printed_by_example(monkeypatch, capsys, "--tokens", 4)
    sizes = [float(value) for value in re.findall(r"(\S+) MB", printed)]
    assert sizes == pytest.approx([269, 163, 114], abs=1)


def test_the_pretrained_model_keeps_its_perplexity_on_one_window():
    """Between the layers it computes in fp32, which every CPU does quickly."""
    text = quantize_llm.read_text(None)[:20_000]
    ids = AutoTokenizer.from_pretrained(quantize_llm.MODEL)(text)["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(quantize_llm.MODEL, dtype=torch.float32)
    score = partial(quantize_llm.perplexity, tokens=torch.tensor(ids[: quantize_llm.WINDOW + 1]))
    floats, int4 = score(model), score(quantize_llm.converted(model, "int4"))
    assert score(quantize_llm.converted(model, "fp8")) == pytest.approx(floats, rel=0.05)
    assert int4 == pytest.approx(score(quantize_llm.twin(model, "int4")), rel=0.01)
    assert int4 - floats < 2 / 3 * (score(quantize_llm.twin(model, "int4", False)) - floats)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"caf\xe9", "not UTF-8 text"),
        ("text".encode("utf-16-le"), "not UTF-8 text"),
        (b"", "the text has 0 tokens"),
        (b"\xef\xbb\xbfOne two three\r\n", "the text has 4 tokens"),
    ],
)
def test_other_files_get_a_clear_error(monkeypatch, tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run_example(monkeypatch, tmp_path / "text")


def test_a_folder_without_a_model_gets_a_clear_error(monkeypatch, tmp_path):
    with pytest.raises(SystemExit, match="cannot load"):
        run_example(monkeypatch, "--model", tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("format", quantize_llm.FORMATS)
@pytest.mark.parametrize("tokens", [1, 50, 1024])
@torch.no_grad()
def test_both_devices_agree_layer_by_layer(format, tokens):
    """On the layer shapes of the default model, with random weights, so as to need no network."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 1000}
    config = LlamaConfig(**sizes, num_hidden_layers=3, num_attention_heads=9, num_key_value_heads=3)
    model = LlamaForCausalLM(config).bfloat16().eval()
    on_cpu = quantize_llm.converted(model, format)
    on_gpu = quantize_llm.converted(copy.deepcopy(model).cuda(), format)
    assert_same_bits(*(list(each.state_dict().values()) for each in (on_gpu, on_cpu)))

    errors = {}
    for name in quantize_llm.linear_names(model):

        def compare(_, inputs, out, name=name):
            theirs = on_gpu.get_submodule(name)(inputs[0].cuda()).float().cpu()
            errors[name] = ((theirs - out).norm() / out.float().norm()).item()

        on_cpu.get_submodule(name).register_forward_hook(compare)
    on_cpu(torch.randint(1000, (1, tokens)))
    assert len(errors) == 21
    assert max(errors.values()) < 2**-8, errors
