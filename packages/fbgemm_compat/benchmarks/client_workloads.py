"""What clients.py races. A client is imported only in a worker, once that has chosen its side."""

import importlib
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oprack.core import fbgemm_provider

PROFILED_STEPS = 20


def example_named(name: str) -> Any:
    sys.path.append(str(Path(__file__).parents[3] / "docs" / "examples"))
    return importlib.import_module(name)


class Workload:
    step: Callable[[], Tensor]
    steps_per_sample = 40

    def run(self, steps: int) -> float:
        """Microseconds a step."""
        start = time.perf_counter()
        for _ in range(steps):
            self.step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / steps

    def warm_up(self) -> float:
        """Return a number that both sides must agree on."""
        torch.cuda.reset_peak_memory_stats()
        self.run(10)
        return self.step().float().norm().item()

    def time(self) -> float:
        self.run(3)
        return self.run(self.steps_per_sample)

    def profile(self) -> tuple[float, list[Any]]:
        """The GPU's busy time in a step, and the host's events."""
        with torch.profiler.profile() as profile:
            self.run(PROFILED_STEPS)
        events = profile.events()
        on_gpu = [e for e in events if e.device_type.name == "CUDA" and not e.is_user_annotation]
        busy = end = 0.0
        for span in sorted((event.time_range for event in on_gpu), key=lambda span: span.start):
            busy += max(0.0, span.end - max(end, span.start))  # Kernels overlap.
            end = max(end, span.end)
        return busy / PROFILED_STEPS, [e for e in events if e.device_type.name == "CPU"]

    def details(self) -> dict[str, float]:
        peak = torch.cuda.max_memory_allocated() / 1e6
        return {"GPU busy, us": self.profile()[0], "peak GPU memory, MB": peak}


class Dlrm(Workload):
    """docs/examples/torchrec_dlrm.py, as the one rank of a process group."""

    def __init__(self, *arguments: str) -> None:
        example = example_named("torchrec_dlrm")
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
        store = torch.distributed.HashStore()  # type: ignore[attr-defined]
        torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
        self.trainer = example.Trainer(example.parse(list(arguments)))
        self.step = self.trainer.step
        self.spent: dict[str, float] = defaultdict(float)

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        with torch.profiler.record_function(name):
            yield
        self.spent[name] += (time.perf_counter() - start) * 1e6

    def watch(self, name: str, module: torch.nn.Module) -> None:
        """Put the module's forward, and its output's autograd node, into a span."""
        stack = ExitStack()

        def begin(*_: Any) -> None:
            stack.enter_context(self.span(name))

        def end(*_: Any) -> None:
            stack.close()

        def follow(module: Any, inputs: Any, output: Tensor) -> None:
            output.grad_fn.register_prehook(begin)  # type: ignore[union-attr]
            output.grad_fn.register_hook(end)  # type: ignore[union-attr]

        module.register_forward_pre_hook(begin)
        module.register_forward_hook(end)
        module.register_forward_hook(follow)

    def details(self) -> dict[str, float]:
        found = super().details()
        if self.trainer.pipeline:
            return found
        trainer = self.trainer
        (lookup,) = trainer.model.module.tables._lookups
        (tables,) = (m for m in lookup.modules() if hasattr(m, "split_optimizer_states"))
        self.watch("tables", tables)

        def step() -> Tensor:
            with self.span("copying the batch"):
                batch = next(trainer.batches).to(trainer.device, non_blocking=True)
            with self.span("forward"):
                loss, _ = trainer.model(batch)
            with self.span("backward"):
                loss.backward()
            with self.span("optimizer"):
                trainer.optimizer.step()
                trainer.optimizer.zero_grad()
            return loss

        self.step = step
        self.run(steps := 5 * self.steps_per_sample)
        found |= {f"host, {name}, us": total / steps for name, total in self.spent.items()}
        events = self.profile()[1]
        for name in ("tables", "copying the batch"):
            total = sum(event.device_time_total for event in events if event.name == name)
            found[f"GPU, {name}, us"] = total / PROFILED_STEPS
        return found


class GraphedDlrm(Workload):
    """docs/examples/graphed_dlrm.py."""

    def __init__(self, *arguments: str) -> None:
        example = example_named("graphed_dlrm")
        self.step = example.Trainer(example.parse(list(arguments))).step


class Llama(Workload):
    """A forward through eight layers of Llama 3 8B's size, converted by FbgemmFp8Config."""

    steps_per_sample = 8

    def __init__(self, batch: int, tokens: int) -> None:
        import transformers

        config = transformers.LlamaConfig(
            vocab_size=1000, intermediate_size=14336, num_hidden_layers=8, num_key_value_heads=8
        )
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            with torch.device("cuda"):
                transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
            model = transformers.AutoModelForCausalLM.from_pretrained(
                folder, device_map="cuda", quantization_config=transformers.FbgemmFp8Config()
            )
        ids = torch.randint(1000, (batch, tokens), device="cuda")
        self.step = torch.no_grad()(lambda: model(ids).logits)


# Each side runs its own example, on other batches, so their losses cannot be compared.
UNLIKE_SIDES = "graphed dlrm, against FBGEMM's dlrm"

WORKLOADS: dict[str, Callable[[], Workload]] = {
    "dlrm": Dlrm,
    "dlrm --pipeline": partial(Dlrm, "--pipeline"),
    "dlrm --eager": partial(Dlrm, "--eager"),
    "dlrm --batch-size 65536": partial(Dlrm, "--batch-size", "65536"),
    UNLIKE_SIDES: lambda: GraphedDlrm() if fbgemm_provider() == "oprack" else Dlrm(),
    "graphed dlrm --fixed-lengths": partial(GraphedDlrm, "--fixed-lengths"),
    "llama, 16 x 1 tokens": partial(Llama, 16, 1),
    "llama, 4 x 1024 tokens": partial(Llama, 4, 1024),
}
