"""The fused optimizer's part in a backward: whether the tables are updated, and when.

All gradients of one backward must come from the rows that its forwards read. So an update waits
while anything else in that backward may still read them, and otherwise runs at once.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from . import _ddp, _grad_scaler
from ._arguments import Update
from ._engine import Request, request_for
from ._grad_scaler import ScaledBackward
from ._runtime import ops
from ._runtime.torch_internals import (
    at_end_of_backward,
    current_backward,
    forward_mode_is_enabled,
    kernel_of,
    wants_all_gradients,
)

_update_op = kernel_of(ops._tbe_update.default)
_numbers = itertools.count()
by_handle: "weakref.WeakValueDictionary[int, FusedOptimizer]" = weakref.WeakValueDictionary()


def _run(update: Update) -> None:
    if update.cache is None:
        _update_op(*update.tables, *update.batch, *update.gradient, *update.optimizer)
    else:
        update.cache.update(update)


class _Queue:
    """The updates that wait in one backward. The engine owns it, so a failure drops them."""

    def __init__(self) -> None:
        self.updates: list[Update] = []
        self.streams: set[torch.cuda.Stream] = set()
        self.scaling: ScaledBackward | None = None

    def add(self, update: Update, scaling: ScaledBackward | None) -> None:
        self.updates.append(update)
        self.scaling = scaling
        if update.batch.indices.is_cuda:
            self.streams.add(torch.cuda.current_stream(update.batch.indices.device))

    def run(self) -> None:
        updates, self.updates = self.updates, []
        if not updates:
            return
        pairs = [(torch.cuda.current_stream(stream.device), stream) for stream in self.streams]
        pairs = [(ours, theirs) for ours, theirs in pairs if ours != theirs]
        for ours, theirs in pairs:
            ours.wait_stream(theirs)
        with torch.no_grad():
            if self.scaling is not None:
                self.scaling.skip_on_overflow(updates)
            for update in updates:
                _run(update)
        for ours, theirs in pairs:
            theirs.wait_stream(ours)


class FusedOptimizer:
    """What one module knows of the backwards that can train it. A copy gets a new one."""

    any_compiled = False  # Compiled lookups run no Python, and so cannot be counted.

    def __init__(self, module: Any) -> None:
        self.module = weakref.ref(module)
        self.lookups: set[weakref.ref[Any]] = set()  # Whose backward can still come.
        self.queues: weakref.WeakValueDictionary[int, _Queue] = weakref.WeakValueDictionary()
        self.recomputes = False  # Reentrant checkpointing, which nests backwards, has been seen.
        self.has_updated = self.has_queued = False
        self.ddp: weakref.ref[Any] | None = None
        self.replicated = False
        number = next(_numbers)
        by_handle[number] = self
        self.handle = torch.tensor([number], device="cpu")  # How compiled code names this object.
        _grad_scaler.install()
        _ddp.install()

    def expect(self, node: Any) -> None:
        """Count a lookup until its backward has run, or its graph is dropped."""
        self.lookups.add(weakref.ref(node, self.lookups.discard))
        if self.recomputes and current_backward() != -1:
            self._queue()  # While the outermost backward is still the current one.

    def note_untracked_lookup(self) -> None:
        # Only the forward of an autograd function turns off both modes, outside inference.
        if not forward_mode_is_enabled() and not torch.is_inference_mode_enabled():
            self.recomputes = True

    def backward(
        self, node: Any, update: Update, wanted: Tensor | None, trains: bool, weighs: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Train, and return the gradients of the placeholder and of the sample weights."""
        request = Request.ACCUMULATE if trains else Request.NOTHING
        if trains and not wants_all_gradients():
            request = request_for(node.next_functions[0][0])
        # With `create_graph`, a returned gradient is part of a loss whose own backward will train.
        returns = request is Request.RETURN
        trains = request is not Request.NOTHING and not (returns and torch.is_grad_enabled())
        of_samples = self.step(update, wanted, trains, weighs)
        # The placeholder otherwise gets none: tools that reduce a gradient fail on an empty one.
        return update.gradient.hyperparameters.new_empty(0) if returns else None, of_samples

    def step(
        self, update: Update, wanted: Tensor | None, trains: bool, weighs: bool
    ) -> Tensor | None:
        scaling = _grad_scaler.current() if ScaledBackward.any_seen else None
        if scaling is not None:
            update = scaling.scaled(update)
        of_samples = None
        if weighs and update.cache is not None:
            of_samples = update.cache.sample_gradient(update, wanted)
        elif weighs:
            groups = *update.tables, *update.batch, *update.gradient
            of_samples = ops._tbe_sample_gradient.default(*groups, wanted)
        if not trains:
            return of_samples
        if not self.has_updated or self.ddp is not None:
            self._prepare()
        others_read = self.lookups or self.recomputes or self.any_compiled
        if not (others_read or scaling or (self.has_queued and self.queues)):
            _run(update)
            return of_samples
        in_backward = current_backward() != -1
        queue = self._queue() if in_backward else _Queue()
        queue.add(update, scaling)
        if not (others_read and in_backward):
            queue.run()
        return of_samples

    def _prepare(self) -> None:
        module = self.module()
        if module is None:
            return
        if not self.has_updated:
            module._check_loaded_state()
            self.has_updated = True
        if self.ddp is not None and self.ddp() is not None:
            if self.replicated:
                raise RuntimeError(_ddp.REFUSAL)
            # DDP ends the backward by giving every parameter a gradient. This comes after that.
            placeholder = module.placeholder_autograd_tensor
            at_end_of_backward(
                lambda: at_end_of_backward(lambda: setattr(placeholder, "grad", None))
            )

    def _queue(self) -> _Queue:
        number = current_backward()
        if self.recomputes:
            number = min(self.queues, default=number)
        queue = self.queues.get(number)
        if queue is None:
            queue = self.queues[number] = _Queue()
            self.has_queued = True

            def finish() -> None:
                self.queues.pop(number, None)
                queue.run()

            at_end_of_backward(finish)
        return queue
