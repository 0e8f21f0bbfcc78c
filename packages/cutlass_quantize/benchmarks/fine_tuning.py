"""A LoRA training step of a model with Llama 3 8B's sizes, over bf16 and quantized weights."""

import argparse
import json
from pathlib import Path

import torch
from decoding import llama
from peft import LoraConfig, get_peft_model
from torch import Tensor

from oprack.bench import timing
from oprack.bench.report import describe_run, fine_tuning_table

FORMATS = "bf16", "fp8", "int4"
LAYERS, TOKENS, RANK, WARM_UP = 32, 1024, 16, 16


class Trainer:
    def __init__(self, format: str, ids: Tensor) -> None:
        before = torch.cuda.memory_allocated()
        config = LoraConfig(r=RANK, target_modules="all-linear")
        self.model = get_peft_model(llama(format, LAYERS), config).train()
        adapters = [each for each in self.model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(adapters, lr=1e-3, fused=True)
        self.losses = [self.step(ids).item() for _ in range(WARM_UP)]
        held = torch.cuda.memory_allocated() - before
        self.peak_bytes = held + timing.peak_bytes(self.step, (ids,))

    def step(self, ids: Tensor) -> Tensor:
        loss = self.model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default="fine_tuning.json")
    parser.add_argument("--rounds", type=int, default=3, help="samples per model (default 3)")
    options = parser.parse_args()
    timing.require_gpu()
    torch.manual_seed(0)
    ids = torch.randint(1000, (1, TOKENS), device="cuda")
    trainers = {format: Trainer(format, ids) for format in FORMATS}
    timers = {name: timing.eager_timer(t.step, [(ids,)], "cuda") for name, t in trainers.items()}
    steps = {
        name: {
            "step, us": time,
            "peak GPU memory, MB": trainers[name].peak_bytes / 1e6,
            "losses": trainers[name].losses,
        }
        for name, time in timing.medians(timers, options.rounds).items()
    }
    record = describe_run() | {"steps": steps}
    options.json.write_text(json.dumps(record, indent=1))
    print(fine_tuning_table(record))
    for name, trainer in trainers.items():
        if not trainer.losses[-1] < trainer.losses[0]:
            raise SystemExit(f"the model over {name} does not learn")


if __name__ == "__main__":
    main()
