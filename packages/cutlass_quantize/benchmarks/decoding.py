"""Tokens a second of `generate`, with a static cache.

The model has the layer sizes of Llama 3 8B, or with `--experts` those of Qwen3-30B-A3B.
"""

import argparse
import copy
import importlib
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    CompileConfig,
    LlamaConfig,
    Qwen3MoeConfig,
    StaticCache,
)

from oprack.bench import timing
from oprack.bench.report import decoding_table, describe_run
from oprack.bench.workers import Worker
from oprack.cutlass_quantize import Int4Linear, quantize_model

SIZES: dict[str, Any] = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128_256}
BATCHES, TOKENS = (1, 16), {"compiled": 64, "eager": 16}
CASES = {f"{way}, batch {batch}": (way, batch) for way in TOKENS for batch in BATCHES}
SHUFFLED, PEER = "int4, desc_act", "transformers' block FP8"
# Every published format comes to one of these.
MODELS = "bf16", "fp8", "block_fp8", "int8", "int4", SHUFFLED, PEER
BACKENDS = "grouped_mm", "batched_mm", "oprack"
EXPERTS_MODELS = *BACKENDS, "fp8", "block_fp8", "int4"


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


def repeated(model: Any, format: Any, layers: int) -> Any:
    """With copies of its one layer, so that the whole model is never held in floats."""
    config = copy.deepcopy(model.config)
    config.num_hidden_layers = layers
    with torch.device("meta"):
        whole = quantize_model(from_config(config), format)
    state = model.state_dict()
    for key, values in list(state.items()):
        if ".layers.0." in key:
            state |= {key.replace(".0.", f".{i}.", 1): values.clone() for i in range(1, layers)}
    whole.load_state_dict(state, assign=True)
    return whole


def from_config(config: Any, **options: Any) -> Any:
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **options).eval()  # type: ignore[no-untyped-call]


def llama(name: str, layers: int) -> Any:
    if name == PEER:
        without_oprack(llama("block_fp8", 1)).generate(max_new_tokens=1)  # To fail early.
        return without_oprack(llama("block_fp8", layers))
    config = LlamaConfig(
        **SIZES, num_hidden_layers=layers if name == "bf16" else 1, num_key_value_heads=8
    )
    with torch.device("cuda"):
        model = from_config(config)
    if name == "bf16":
        return model
    format: Any = "int4" if name == SHUFFLED else name
    quantize_model(model, format)
    return repeated(with_shuffled_inputs(model) if name == SHUFFLED else model, format, layers)


def qwen(name: Any, layers: int) -> Any:
    importlib.import_module("oprack.moe_gather.transformers_backend").register()
    config = Qwen3MoeConfig(num_hidden_layers=layers, head_dim=128)  # type: ignore[call-arg]
    with torch.device("cuda"):
        model = from_config(config, experts_implementation=name if name in BACKENDS else None)
    if name == "grouped_mm":  # Some releases would change to batched_mm after the prompt.
        model._optimize_model_for_decode = nullcontext
    return model if name in BACKENDS else quantize_model(model, name)


class Decoder:
    def __init__(self, build: Callable[[str, int], Any], name: str, layers: int) -> None:
        self.model = build(name, layers)
        self.prompt = 32 if build is llama else 4  # batched_mm copies 75 MB for each of its tokens.
        # With a new cache for each call, `generate` would record its CUDA graph anew.
        length = self.prompt + max(TOKENS.values()) + 1
        self.caches = {batch: StaticCache(self.model.config, length) for batch in BATCHES}
        torch.cuda.empty_cache()

    def generate(self, way: str, batch: int, tokens: int) -> float:
        """Return the seconds that it takes."""
        prompt = torch.randint(1000, (batch, self.prompt), device=self.model.device)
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
    plain, figure = (
        rates.pop(baseline := next(iter(rates))),
        Figure(figsize=(11, 3), layout="constrained"),
    )
    for axes, case in zip(figure.subplots(1, len(plain), sharey=True), plain, strict=True):
        axes.barh(list(rates), [each[case] / plain[case] for each in rates.values()])
        axes.axvline(1, color="black")
        axes.set(title=case, xlabel=f"Speed over {baseline}")
    figure.suptitle(record["device"])
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "oprack"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", action="store_true")
    parser.add_argument("--layers", type=int, help="32, or with --experts 4")
    parser.add_argument("--json", type=Path, default="decoding.json", help="a chart goes beside it")
    parser.add_argument("--rounds", type=int, default=5, help="samples per model (default 5)")
    options = parser.parse_args()
    timing.require_gpu()
    build, names, usual = (qwen, EXPERTS_MODELS, 4) if options.experts else (llama, MODELS, 32)
    layers = options.layers or usual
    with ExitStack() as stack:  # The models compile side by side, and then take turns.
        workers = {
            name: stack.enter_context(closing(Worker(partial(Decoder, build, name, layers))))
            for name in names
        }
        record = describe_run() | {"layers": layers}
        for rates in race(workers, options.rounds):
            record["tokens a second"] = rates
            options.json.write_text(json.dumps(record, indent=1))
    print(decoding_table(record))
    plot(record, options.json.with_suffix(".svg"))


if __name__ == "__main__":
    main()
