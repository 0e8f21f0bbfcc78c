"""A whole training step as one CUDA graph, on batches whose number of ids varies."""

import sys
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ._runtime.torch_internals import tree_map_only
from ._staging import FixedBatch, placed
from ._step_optimizers import StepOptimizers

Batch = dict[str, Any]
_WARM_UP_STEPS = 3
_PATIENCE = 30  # Eager steps in a row that bring a warning.
_SETTINGS = "the optimizer's settings"


def _copied(results: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), results)


def _error_checks() -> list[Callable[[], None]]:
    """A replay calls no op, so nothing else would report what the wheels' kernels record."""
    return [
        module.surface_errors
        for name, module in list(sys.modules.items())
        if name.startswith("oprack.") and hasattr(module, "surface_errors")
    ]


class _Graph:
    def __init__(
        self,
        step: Callable[..., Any],
        inputs: Batch,
        stream: torch.cuda.Stream,
        optimizers: StepOptimizers,
    ) -> None:
        self.batch, self.graph = FixedBatch(inputs, stream.device), torch.cuda.CUDAGraph()
        # A data loader's thread may go on pinning memory.
        capture = torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local")
        with optimizers.in_capture(stream.device) as self.rates, capture:
            self.results = tree_map_only(Tensor, Tensor.detach, step(**inputs))
        self.written_rates: list[float | None] = [None] * len(self.rates)
        self.error_checks = _error_checks()

    def replay(self, batch: Batch) -> Any:
        for i, (group, rate) in enumerate(self.rates):
            if group["lr"] != self.written_rates[i]:
                rate.fill_(group["lr"])
                self.written_rates[i] = group["lr"]
        self.batch.load(batch)
        self.graph.replay()
        results = _copied(self.results)
        self.batch.wait_until_read()
        for check in self.error_checks:
            check()
        return results


class GraphedStep:
    """Runs a training step as one CUDA graph. Call it with each batch, as keyword arguments.

    Each call trains on its batch exactly once, and returns a copy of what `step` returned. The
    first three run eagerly. The fourth captures `step`, and from then on a call copies its batch to
    the GPU while the step before still runs, and replays. A batch that does not fit the graph, such
    as a short last one, runs eagerly.

    Args:
        step: takes the batch on `device`, and runs the forward, the backward and the optimizers.
            A replay runs none of its Python.
        device: where it trains. On the CPU every step is eager.
        capacity: for each argument whose length varies, the length that it is padded to: with -1
            if it holds integers, such as `indices`, and with zeros if it holds floats.

    Attributes:
        replayed_steps, eager_steps: how many calls have run in each way.
    """

    def __init__(
        self,
        step: Callable[..., Any],
        device: torch.device | str = "cuda",
        capacity: Mapping[str, int] | None = None,
    ) -> None:
        self.replayed_steps = self.eager_steps = 0
        self._step, self._device, self._capacity = step, torch.device(device), dict(capacity or {})
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self._graph: _Graph | None = None
        # A batch's form is all that a graph fixes: shapes, dtypes and values that are no tensors.
        self._captured_form: Batch | None = None
        self._last_form: Batch = {}
        self._repeats = self._steps_since_replay = 0
        self._optimizers = StepOptimizers()
        hook = register_optimizer_step_pre_hook(self._optimizers.note)
        weakref.finalize(self, hook.remove)

    def __call__(self, **batch: Any) -> Any:
        form = self._form_of(batch)
        too_long = [name for name, most in self._capacity.items() if len(batch[name]) > most]
        if self._stream is None:
            self.eager_steps += 1
            inputs = placed(batch, self._device, {} if too_long else self._capacity)
            return _copied(self._step(**inputs))
        with torch.cuda.device(self._stream.device):
            if too_long:
                return self._run_eagerly(batch, self._stream, {}, too_long)
            if form != self._captured_form:
                changed = [name for name in form if form[name] != self._last_form.get(name)]
                self._repeats = 0 if changed else self._repeats + 1
                self._last_form = form
                if self._repeats < _WARM_UP_STEPS:
                    return self._run_eagerly(batch, self._stream, self._capacity, changed)
                self._graph = self._captured_form = None  # Its memory may be needed.
                inputs = placed(batch, self._stream.device, self._capacity)
                self._graph = _Graph(self._step, inputs, self._stream, self._optimizers)
                self._captured_form = form
            assert self._graph is not None
            self.replayed_steps += 1
            self._last_form, self._steps_since_replay = form, 0
            return self._graph.replay(batch)

    def _form_of(self, batch: Batch) -> Batch:
        form: Batch = {_SETTINGS: self._optimizers.settings()}
        for name, value in batch.items():
            if isinstance(value, Tensor) and not value.requires_grad:
                form[name] = value.shape[name in self._capacity :], value.dtype
            elif value is None or isinstance(value, (int, float, str)):
                form[name] = value
            else:
                raise TypeError(
                    f"GraphedStep: {name} must be a tensor that needs no gradient, a number, a "
                    f"string or None, but is a {type(value).__name__}"
                )
        for name in self._capacity:
            if not isinstance(value := batch.get(name), Tensor) or value.dim() == 0:
                raise TypeError(f"GraphedStep: {name} has a capacity, but is no tensor of rows")
        return form

    def _run_eagerly(
        self, batch: Batch, stream: torch.cuda.Stream, capacity: dict[str, int], misfits: list[str]
    ) -> Any:
        """On the stream of the capture, since libraries keep their workspaces by stream."""
        self.eager_steps += 1
        self._steps_since_replay += 1
        inputs, current = placed(batch, stream.device, capacity), torch.cuda.current_stream()
        stream.wait_stream(current)
        try:
            with torch.cuda.stream(stream), self._optimizers.in_step():
                results = self._step(**inputs)
        finally:
            current.wait_stream(stream)
        if self.eager_steps == 1:  # Only now are its optimizers known.
            self._last_form[_SETTINGS] = self._optimizers.settings()
        if self._steps_since_replay >= _PATIENCE and misfits:
            self._steps_since_replay = -sys.maxsize
            warnings.warn(
                f"GraphedStep: {_PATIENCE} steps in a row have run without the graph, the last "
                f"because of {' and '.join(misfits)}. An argument whose length varies needs a "
                "capacity that holds it, and a changing learning rate needs an optimizer with "
                "fused=True or capturable=True.",
                stacklevel=3,
            )
        return _copied(results)
