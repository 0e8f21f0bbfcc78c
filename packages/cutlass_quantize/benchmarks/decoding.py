"""Tokens a second of `generate`, with a static cache, on a model of Llama 3 8B's layer sizes."""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, CompileConfig, LlamaConfig, StaticCache

from oprack.bench import timing
from oprack.bench.report import decoding_table, describe_run
from oprack.bench.workers import Worker
from oprack.cutlass_quantize import Int4Linear, quantize_model

SIZES: dict[str, Any] = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128_256}
PROMPT, BATCHES, TOKENS = 32, (1, 16), {"compiled": 64, "eager": 16}
CASES = {f"{way}, batch {batch}": (way, batch) for way in TOKENS for batch in BATCHES}
SHUFFLED, PEER = "int4, desc_act", "transformers' block FP8"
# Every published format comes to one of these.
MODELS = "bf16", "fp8", "block_fp8", "int8", "int4", SHUFFLED, PEER


def with_shuffled_inputs(model: Any) -> Any:
    """As a GPTQ checkpoint with `desc_act` loads."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Int4Linear):
            order = torch.randperm(layer.in_features, device=model.device)
            stored = layer.weight_codes, layer.weight_scale, layer.weight_zero
            model.set_submodule(name, Int4Linear.from_codes(*stored, order=order))
    return model


def without_oprack(model: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        config = json.loads((file := Path(folder, "config.json")).read_text())
        del config["quantization_config"]["saved_by"]
        file.write_text(json.dumps(config))
        return AutoModelForCausalLM.from_pretrained(folder, device_map=model.device)


def build(name: str, layers: int) -> Any:
    if name == SHUFFLED:
        return with_shuffled_inputs(build("int4", layers))
    if name == PEER:
        return without_oprack(build("block_fp8", layers))
    config = LlamaConfig(**SIZES, num_hidden_layers=layers, num_key_value_heads=8)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()  # type: ignore[no-untyped-call]
    return model if name == "bf16" else quantize_model(model, name)  # type: ignore[arg-type]


class Decoder:
    def __init__(self, name: str, layers: int) -> None:
        self.model = build(name, layers)
        # With a new cache for each call, `generate` would record its CUDA graph anew.
        length = PROMPT + max(TOKENS.values()) + 1
        self.caches = {batch: StaticCache(self.model.config, length) for batch in BATCHES}
        torch.cuda.empty_cache()

    def generate(self, way: str, batch: int, tokens: int) -> float:
        """Return the seconds that it takes."""
        prompt = torch.randint(1000, (batch, PROMPT), device=self.model.device)
        self.caches[batch].reset()  # type: ignore[no-untyped-call]
        start = time.perf_counter()
        self.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            do_sample=False,
            pad_token_id=0,
            past_key_values=self.caches[batch],
            compile_config=CompileConfig(dynamic=False),
            disable_compile=way == "eager",
        ).cpu()
        return time.perf_counter() - start

    def seconds_per_token(self, way: str, batch: int) -> float:
        """Without the prompt's time."""
        whole = self.generate(way, batch, TOKENS[way] + 1)
        return (whole - self.generate(way, batch, 1)) / (batch * TOKENS[way])

    def warm_up(self) -> None:
        for case in CASES.values():
            self.seconds_per_token(*case)


def race(workers: dict[str, Worker], rounds: int) -> Iterator[dict[str, dict[str, float]]]:
    """Yield the rates so far after each case, since a long run may be stopped."""
    rates: dict[str, dict[str, float]] = {}
    for name, worker in workers.items():
        try:
            worker.result()
            rates[name] = {}
        except EOFError:
            if name != PEER:
                raise
            print(f"{PEER} does not run here. It downloads its kernels.")
    for case, given in CASES.items():
        timers: dict[str, timing.Timer] = {
            name: partial(workers[name].ask, "seconds_per_token", *given) for name in rates
        }
        for name, seconds in timing.medians(timers, rounds).items():
            rates[name][case] = 1 / seconds
        yield rates


def plot(record: dict[str, Any], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rates = dict(record["tokens a second"])
    plain, figure = rates.pop("bf16"), Figure(figsize=(11, 3), layout="constrained")
    for axes, case in zip(figure.subplots(1, len(plain), sharey=True), plain, strict=True):
        axes.barh(list(rates), [each[case] / plain[case] for each in rates.values()])
        axes.axvline(1, color="black")
        axes.set(title=case, xlabel="Speed over bf16")
    figure.suptitle(record["device"])
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "oprack"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--json", type=Path, default="decoding.json", help="a chart goes beside it")
    parser.add_argument("--rounds", type=int, default=5, help="samples per model (default 5)")
    options = parser.parse_args()
    with ExitStack() as stack:  # The models compile side by side, and then take turns.
        workers = {
            name: stack.enter_context(closing(Worker(partial(Decoder, name, options.layers))))
            for name in MODELS
        }
        record = describe_run() | {"layers": options.layers}
        for rates in race(workers, options.rounds):
            record["tokens a second"] = rates
            options.json.write_text(json.dumps(record, indent=1))
    print(decoding_table(record))
    plot(record, options.json.with_suffix(".svg"))


if __name__ == "__main__":
    main()
