"""Makes fused tables follow `torch.amp.GradScaler`, as an optimizer of their own would.

A scaler unscales the gradients of parameters, which these tables never have, and torch offers no
hook. So `scale` is wrapped: it returns the same tensors, which now tell us of their backward.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

from ._arguments import Update
from ._optimizers import LOSS_SCALE, MAX_GRADIENT, OVERFLOWED
from ._runtime.torch_internals import (
    at_end_of_backward,
    current_backward,
    loss_scale_of,
    overflows_of,
    wrap_unscale,
)


class ScaledBackward:
    """A running backward of a scaled loss. The engine owns it, so a failure ends it too."""

    any_seen = False

    def __init__(self, scaler: Any) -> None:
        ScaledBackward.any_seen = True
        self.scaler, self.number = scaler, current_backward()
        running[self.number] = self
        at_end_of_backward(self.end)

    def end(self) -> None:
        running.pop(self.number, None)

    def scaled(self, update: Update) -> Update:
        """`update` with hyperparameters that suit its scaled gradient."""
        values = update.gradient.hyperparameters.clone()
        values[LOSS_SCALE].copy_(loss_scale_of(self.scaler).view(()))
        values[MAX_GRADIENT].mul_(values[LOSS_SCALE])
        return update._replace(gradient=update.gradient._replace(hyperparameters=values))

    def skip_on_overflow(self, updates: list[Update]) -> None:
        """Turn these scaled updates off if a gradient is not finite, and have the scale lowered."""
        sums = [update.gradient.grad_output.sum(dtype=torch.float32) for update in updates]
        overflow = functools.reduce(torch.add, sums).isfinite().logical_not_().float()
        for update in updates:
            update.gradient.hyperparameters[OVERFLOWED].copy_(overflow)
        # Ranks hold different rows, and their scales must stay alike.
        if not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1:
            found = overflows_of(self.scaler, __name__)
            found[overflow.device] = overflow + found.get(overflow.device, 0)


running: weakref.WeakValueDictionary[int, ScaledBackward] = weakref.WeakValueDictionary()


def current() -> ScaledBackward | None:
    """The scaled backward that the caller is in. Reentrant checkpointing nests others in it."""
    if not running:
        return None
    return running.get(current_backward()) or next(reversed(list(running.values())), None)


def _watch(scaler: GradScaler, scaled: Any) -> Any:
    def start(_: Any) -> None:
        if current_backward() not in running:
            ScaledBackward(scaler)

    if isinstance(scaled, Tensor):
        if scaled.grad_fn is not None:
            scaled.grad_fn.register_prehook(start)
    elif isinstance(scaled, (list, tuple)):
        for each in scaled:
            _watch(scaler, each)
    elif isinstance(scaled, Iterable):
        return (_watch(scaler, each) for each in scaled)
    return scaled


def _wrap_scale(cls: Any) -> None:
    """For the class and those below it, such as FSDP's, which have a `scale` of their own."""
    if scale := vars(cls).get("scale"):

        @functools.wraps(scale)
        def watched(self: GradScaler, *arguments: Any, **keywords: Any) -> Any:
            scaled = scale(self, *arguments, **keywords)
            if not self.is_enabled():
                return scaled
            watch: Callable[..., Any] = _watch
            if torch.compiler.is_dynamo_compiling():
                watch = torch.compiler.disable(watch, reason="fused tables must see the loss scale")
            return watch(self, scaled)

        cls.scale = watched
    for subclass in cls.__subclasses__():
        _wrap_scale(subclass)


def _allow_placeholders(unscale: Callable[..., Any]) -> Callable[..., Any]:
    """A scaler refuses an optimizer without any gradient, as when only the tables train."""

    @functools.wraps(unscale)
    def checked(
        self: GradScaler, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> Any:
        found = unscale(self, optimizer, inv_scale, found_inf, allow_fp16)
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        if not found and any(parameter.numel() == 0 for parameter in parameters):
            return {found_inf.device: found_inf}
        return found

    return checked


@functools.cache
def install() -> None:
    _wrap_scale(GradScaler)
    GradScaler.__init_subclass__ = classmethod(_wrap_scale)  # type: ignore[assignment]
    wrap_unscale(GradScaler, _allow_placeholders)
