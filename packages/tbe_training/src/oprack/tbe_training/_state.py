"""The fused optimizer's state as users see it, and the checks on state that comes from outside."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._checkpoint import MismatchError, check_optimizer
from ._optimizers import OPTIMIZERS
from ._options import Options
from ._runtime.torch_internals import version_of
from ._storage import TableStorage
from .enums import EmbOptimType


class OptimizerState(TableStorage):
    """TorchRec loads state by writing through views, which only their version counters show."""

    optimizer: EmbOptimType
    _step_was_given = False
    _state_was_written = False

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """Return views of each table's optimizer state, by name; [] if the optimizer has none."""
        keys = [state.key for state in OPTIMIZERS[self.optimizer].states]
        return [dict(zip(keys, views, strict=True)) for views in self.split_optimizer_states()]

    def split_optimizer_states(self) -> list[list[Tensor]]:
        families = [self._split(family) for family in self._per_row if family != "weights"]
        return [list(views) for views in zip(*families, strict=True)]

    def set_optimizer_step(self, step: int) -> None:
        """Set the count of past updates, which Adam and LAMB use, without waiting for the GPU."""
        if step < 0:
            Options(type(self)).invalid(f"step must not be negative, but is {step}")
        if OPTIMIZERS[self.optimizer].counts_steps:
            self.iter.fill_(step)
            self._step_was_given = True

    def _squares(self) -> list[Tensor]:
        """The buffers of the state that sums squares, if the optimizer has such."""
        states = OPTIMIZERS[self.optimizer].states
        if not states or not states[-1].holds_squares:
            return []
        buffers = self._family(f"momentum{len(states)}").buffers.values()
        return [buffer for buffer in buffers if buffer.numel() and not buffer.is_meta]

    def _state_versions(self) -> list[int]:
        return [version_of(buffer) for buffer in self._squares() if not buffer.is_inference()]

    def _note_writes(self) -> None:
        self._state_was_written |= self._state_versions() != self._seen_versions

    def _check_loaded_state(self) -> None:
        """Before the first update. On a GPU this waits, so it looks only at what was written."""
        self._note_writes()
        if self.current_device.type == "cuda" and (
            not self._state_was_written or torch.cuda.is_current_stream_capturing()
        ):
            return
        name, optimizer = type(self).__name__, self.optimizer
        counts = OPTIMIZERS[optimizer].counts_steps and not self._step_was_given
        for buffer in self._squares():
            least, most = buffer.aminmax()
            if least < 0:
                raise RuntimeError(
                    f"{name}: the state of {optimizer.name} cannot be negative; was it loaded "
                    "from another optimizer, such as LARS_SGD?"
                )
            if counts and most > 0 and self.iter == 0:
                raise RuntimeError(
                    f"{name}: the moments of {optimizer.name} were loaded without their count of "
                    "updates, which TorchRec does not save. Call set_optimizer_step(steps so far) "
                    "on the fused optimizer, or on this module, before training."
                )

    def _derive(self) -> None:
        super()._derive()
        self._seen_versions = self._state_versions()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._note_writes()
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        self._note_writes()
        return super().__getstate__()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):  # The keys are FBGEMM's, and leave no room for it.
            destination._metadata.setdefault(prefix[:-1], {})["optimizer"] = self.optimizer.name

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        metadata, errors = rest[0], rest[-1]
        try:
            check_optimizer(state_dict, prefix, metadata.get("optimizer"), self.optimizer)
        except MismatchError as error:
            errors.append(str(error))
            return
        self._note_writes()
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if "iter" not in self._buffers or prefix + "iter" in state_dict:
            self._seen_versions = self._state_versions()  # It was checked, and is whole.
        else:
            self._state_was_written = True
