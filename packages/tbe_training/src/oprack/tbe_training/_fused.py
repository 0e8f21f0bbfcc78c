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
from ._arguments import Backward
from ._engine import Request, at_end_of_backward, current_backward, request_for, wants_all_gradients
from ._grad_scaler import ScaledBackward
from ._runtime import library, ops

_update_op = ops._tbe_update.default._op
_numbers = itertools.count()
_optimizers: "weakref.WeakValueDictionary[int, FusedOptimizer]" = weakref.WeakValueDictionary()


def _update(backward: Backward) -> None:
    tables, sample_weights, sizes = backward.tables, backward.sample_weights, backward.batch_sizes
    managed, counters = tables.managed, (tables.step, tables.rounding_state)
    rare: tuple[Any, ...] = ()
    if sizes or not (managed is sample_weights is counters[0] is counters[1] is None):
        rare = (managed, sample_weights, sizes, backward.widths, *tables[-3:], *counters)
    policy = backward.settings.optimizer
    _update_op(
        tables.weights, *backward.shared(), policy, tables.state, *rare, labels=tables.labels
    )


class _Queue:
    """The updates that wait in one backward. The engine owns it, so a failure drops them."""

    def __init__(self) -> None:
        self.updates: list[Backward] = []
        self.streams: set[torch.cuda.Stream] = set()
        self.scaling: ScaledBackward | None = None

    def add(self, update: Backward, scaling: ScaledBackward | None) -> None:
        self.updates.append(update)
        self.scaling = scaling
        if update.indices.is_cuda:
            self.streams.add(torch.cuda.current_stream(update.indices.device))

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
                _update(update)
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
        _optimizers[number] = self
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
        if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            self.recomputes = True

    def backward(
        self, node: Any, backward: Backward, wanted: Tensor | None, trains: bool, weighs: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Train, and return the gradients of the placeholder and of the sample weights."""
        request = Request.ACCUMULATE if trains else Request.NOTHING
        if trains and not wants_all_gradients():
            request = request_for(node.next_functions[0][0])
        # With `create_graph`, a returned gradient is part of a loss whose own backward will train.
        returns = request is Request.RETURN
        trains = request is not Request.NOTHING and not (returns and torch.is_grad_enabled())
        of_samples = self._step(backward, wanted, trains, weighs)
        # The placeholder otherwise gets none: tools that reduce a gradient fail on an empty one.
        return backward.hyperparameters.new_empty(0) if returns else None, of_samples

    def _step(
        self, backward: Backward, wanted: Tensor | None, trains: bool, weighs: bool
    ) -> Tensor | None:
        scaling = _grad_scaler.current() if ScaledBackward.any_seen else None
        if scaling is not None:
            backward = scaling.scaled(backward)
        of_samples = backward.sample_gradient(wanted) if weighs else None
        if not trains:
            return of_samples
        if not self.has_updated or self.ddp is not None:
            self._prepare()
        others_read = self.lookups or self.recomputes or self.any_compiled
        if not (others_read or scaling or (self.has_queued and self.queues)):
            _update(backward)
            return of_samples
        in_backward = current_backward() != -1
        queue = self._queue() if in_backward else _Queue()
        queue.add(backward, scaling)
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


def _compiled_backward(
    handle: Tensor,
    indices: Tensor,
    offsets: Tensor,
    hyperparameters: Tensor,
    grad_output: Tensor,
    sample_weights: Tensor | None,
    batch_sizes: list[int],
    widths: list[int],
    wanted: Tensor | None,
    trains: bool,
    weighs: bool,
) -> tuple[Tensor, Tensor]:
    """A compiled backward is one node that always runs whole, so this op decides as it runs."""
    optimizer = _optimizers.get(int(handle))
    module = optimizer.module() if optimizer else None
    if optimizer is None or module is None:
        raise RuntimeError("the tables of a compiled lookup were deleted before its backward")
    FusedOptimizer.any_compiled = True
    trains = trains and _requested(module.placeholder_autograd_tensor)
    given = indices, offsets, hyperparameters, grad_output, sample_weights
    # Compiled code reuses its buffers before the update comes.
    kept: list[Any] = [each.clone() if trains and each is not None else each for each in given]
    backward = Backward._make((module._tables(), module._settings, *kept, batch_sizes, widths))
    of_samples = optimizer._step(backward, wanted, trains, weighs)
    empty = hyperparameters.new_empty(0)
    return empty, torch.empty_like(empty) if of_samples is None else of_samples


def _requested(placeholder: Tensor) -> bool:
    """Whether the running node is to train. Its empty gradient is kept from `placeholder.grad`."""
    node: Any = torch._C._current_autograd_node()
    inputs = [edge[0] for edge in node.next_functions] if node is not None else []
    ours = [getattr(each, "variable", None) is placeholder for each in inputs]
    if not any(ours):
        return True
    request = request_for(inputs[ours.index(True)])

    def drop(gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
        hook.remove()
        return tuple(None if own else each for own, each in zip(ours, gradients, strict=True))

    if request is Request.ACCUMULATE:
        hook = node.register_hook(drop)
    return request is not Request.NOTHING


def _compiled_shapes(_: Tensor, indices: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    FusedOptimizer.any_compiled = True
    hyperparameters, weighs = others[1], others[-1]
    return hyperparameters.new_empty(0), hyperparameters.new_empty(indices.shape if weighs else 0)


# The op claims to change `handle`, so that no compiler drops it for having an empty result.
library.define(
    "_tbe_compiled_backward(Tensor(a!) handle, Tensor indices, Tensor offsets, "
    "Tensor hyperparameters, Tensor grad_output, Tensor? sample_weights, "
    "SymInt[] batch_sizes, SymInt[] widths, Tensor? feature_requires_grad, "
    "bool trains, bool weighs) -> (Tensor, Tensor)",
    tags=[torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe],
)
library.impl("_tbe_compiled_backward", _compiled_backward, "CompositeExplicitAutograd")
torch.library.register_fake("oprack::_tbe_compiled_backward", _compiled_shapes, lib=library)
compiled_backward = ops._tbe_compiled_backward.default
