"""Tokens a second of `generate`, with a static cache, on a model of Llama 3 8B's layer sizes."""

import argparse
import copy
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from oprack.bench.report import describe_run, markdown
from oprack.cutlass_quantize import Int4Linear, quantize_model

SIZES: dict[str, Any] = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128_256}
BATCHES, PROMPT, TOKENS, ROUNDS = (1, 16), 32, 64, 3
PEER = "transformers' block FP8"


def with_shuffled_inputs(model: Any) -> Any:
    """As a GPTQ checkpoint with `desc_act` loads."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Int4Linear):
            order = torch.randperm(layer.in_features, device=model.device)
            stored = layer.weight_codes, layer.weight_scale, layer.weight_zero
            model.set_submodule(name, Int4Linear.from_codes(*stored, order=order))
    return model


def models(plain: Any) -> Iterator[tuple[str, Any]]:
    """Every published format comes to one of these."""
    yield "bf16", plain
    yield "fp8", quantize_model(copy.deepcopy(plain), "fp8")
    yield "int8", quantize_model(copy.deepcopy(plain), "int8")
    yield "int4", (model := quantize_model(copy.deepcopy(plain), "int4"))
    yield "int4, desc_act", with_shuffled_inputs(model)
    yield "block_fp8", (model := quantize_model(copy.deepcopy(plain), "block_fp8"))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        config = json.loads((file := Path(folder, "config.json")).read_text())
        del config["quantization_config"]["saved_by"]
        file.write_text(json.dumps(config))
        try:
            model = AutoModelForCausalLM.from_pretrained(folder, device_map=plain.device)
            tokens_per_second(model, 1, compiles=False)
        except Exception as error:  # It downloads its kernels, and fails in many ways without.
            print(f"{PEER} does not run here: {error}")
        else:
            yield PEER, model


def tokens_per_second(model: Any, batch: int, compiles: bool) -> float:
    """Without the prompt's time."""
    prompt = torch.randint(1000, (batch, PROMPT), device=model.device)

    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            do_sample=False,
            pad_token_id=0,
            cache_implementation="static",
            disable_compile=not compiles,
        ).cpu()
        return time.perf_counter() - start

    torch.compiler.reset()
    times = [seconds(TOKENS + 1) - seconds(1) for _ in range(2 + ROUNDS)]
    return batch * TOKENS / statistics.median(times[2:])


def plot(record: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rates = dict(record["tokens a second"])
    plain, figure = rates.pop("bf16"), Figure(figsize=(11, 3), layout="constrained")
    for axes, case in zip(figure.subplots(1, len(plain), sharey=True), plain, strict=True):
        axes.barh(list(rates), [each[case] / plain[case] for each in rates.values()])
        axes.axvline(1, color="black")
        axes.set(title=case, xlabel="Speed over bf16")
    figure.suptitle(record["device"])
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--json", type=Path, default="decoding.json", help="a chart goes beside it")
    options = parser.parse_args()
    config = LlamaConfig(**SIZES, num_hidden_layers=options.layers, num_key_value_heads=8)
    with torch.device("cuda"):
        plain = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()  # type: ignore[no-untyped-call]
    cases = {
        f"{way}, batch {batch}": (batch, way == "compiled")
        for way in ("compiled", "eager")
        for batch in BATCHES
    }
    rates: dict[str, dict[str, float]] = {}
    record = describe_run() | {"layers": options.layers, "tokens a second": rates}
    for name, model in models(plain):
        rates[name] = {case: tokens_per_second(model, *given) for case, given in cases.items()}
        options.json.write_text(json.dumps(record, indent=1))
        vars(model).pop("_compiled_call", None)  # A copy would keep calling this model.
    rows = [
        [name, *(f"{each[case]:.0f} ({each[case] / rates['bf16'][case]:.2f}x)" for case in cases)]
        for name, each in rates.items()
    ]
    print(markdown(["Tokens a second", *cases], rows, 1))
    plot(record, options.json.with_suffix(".svg"))


if __name__ == "__main__":
    main()
