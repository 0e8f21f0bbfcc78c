"""What each optimizer keeps, which options it takes, and how those reach the kernels."""

import dataclasses
import warnings
from typing import NamedTuple

from ._options import Options
from .enums import EmbOptimType, WeightDecayMode


class State(NamedTuple):
    """One of "momentum1" and "momentum2", under its key in `get_optimizer_state()`."""

    key: str
    per_row: bool = False

    @property
    def holds_squares(self) -> bool:
        return self.key in ("sum", "exp_avg_sq")


class Optimizer(NamedTuple):
    number: int  # In `dispatch_optimizer` of csrc/optimizers/optimizers.h.
    states: tuple[State, ...] = ()
    decay: WeightDecayMode | None = None  # The kind that is part of its formula, in any mode.

    @property
    def counts_steps(self) -> bool:
        return len(self.states) == 2


_MOMENTS = (State("exp_avg"), State("exp_avg_sq"))
_ROW_MOMENTS = (State("exp_avg"), State("exp_avg_sq", per_row=True))
OPTIMIZERS = {
    EmbOptimType.EXACT_SGD: Optimizer(0),
    EmbOptimType.EXACT_ROWWISE_ADAGRAD: Optimizer(1, (State("sum", per_row=True),)),
    EmbOptimType.EXACT_ADAGRAD: Optimizer(2, (State("sum"),)),
    EmbOptimType.ADAM: Optimizer(3, _MOMENTS, WeightDecayMode.DECOUPLE),
    EmbOptimType.PARTIAL_ROWWISE_ADAM: Optimizer(4, _ROW_MOMENTS, WeightDecayMode.DECOUPLE),
    EmbOptimType.LAMB: Optimizer(5, _MOMENTS, WeightDecayMode.DECOUPLE),
    EmbOptimType.PARTIAL_ROWWISE_LAMB: Optimizer(6, _ROW_MOMENTS, WeightDecayMode.DECOUPLE),
    EmbOptimType.LARS_SGD: Optimizer(7, (State("momentum_buffer"),), WeightDecayMode.L2),
    # The gradient is what SGD adds to a table of zeros, at a learning rate of -1.
    EmbOptimType.NONE: Optimizer(0),
}


class OptimizerArgs(NamedTuple):
    stochastic_rounding: bool
    gradient_clipping: bool
    max_gradient: float
    max_norm: float
    eps: float
    beta1: float
    beta2: float
    weight_decay: float
    weight_decay_mode: int
    eta: float
    momentum: float


# Places in `Hyperparameters.floats`.
MAX_GRADIENT, LOSS_SCALE, OVERFLOWED = 10, 12, 13
_LARGEST = 3.4e38  # In fp32.


def check_finite(name: str, value: float, options: Options) -> None:
    if not abs(value) <= _LARGEST:
        options.invalid(f"{name} must be finite, but is {value}")


@dataclasses.dataclass(frozen=True)
class Hyperparameters:
    optimizer: EmbOptimType
    lr: float = 0.0
    eps: float = 0.0
    beta1: float = 0.0
    beta2: float = 0.0
    momentum: float = 0.0
    eta: float = 0.0
    weight_decay: float = 0.0
    weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE
    max_norm: float = 0.0
    max_gradient: float | None = None

    def _decay_kind(self) -> WeightDecayMode:
        if self.optimizer == EmbOptimType.EXACT_ROWWISE_ADAGRAD:
            return self.weight_decay_mode
        return OPTIMIZERS[self.optimizer].decay or WeightDecayMode.NONE

    def check(self, options: Options) -> None:
        """Refuse what the optimizer cannot do, and warn of what it does otherwise than asked."""
        name, asked, applied = self.optimizer.name, self.weight_decay_mode, self._decay_kind()
        if self.max_norm and self.optimizer != EmbOptimType.EXACT_ROWWISE_ADAGRAD:
            options.refuse(f"max_norm={self.max_norm} with {name}", "EXACT_ROWWISE_ADAGRAD")
        check_finite("learning_rate", self.lr, options)
        for option in ("eps", "momentum", "eta", "weight_decay"):
            check_finite(option, getattr(self, option), options)
        for option in ("eps", "max_norm", "max_gradient"):
            if not (value := getattr(self, option) or 0) >= 0:
                options.invalid(f"{option} must not be negative, but is {value}")
        for option in ("beta1", "beta2") if OPTIMIZERS[self.optimizer].counts_steps else ():
            if not 0 <= (value := getattr(self, option)) < 1:
                options.invalid(f"{option} must be in [0, 1), but is {value}")
        if not self.weight_decay:
            return
        given = f"weight_decay={self.weight_decay} with {name} and weight_decay_mode={asked.name}"
        if asked and not applied:
            options.refuse(given, "an optimizer that has weight decay")
        if not applied or asked not in (applied, WeightDecayMode.NONE):
            effect = f"is applied as {applied.name}" if applied else "has no effect"
            warnings.warn(f"{options.module}: {given} {effect}", stacklevel=3)

    def floats(self) -> list[float]:
        """A `Hyperparameters` of csrc/optimizers/hyperparameters.h."""
        kind = self._decay_kind()
        return [
            -1.0 if self.optimizer == EmbOptimType.NONE else self.lr,
            self.eps,
            self.weight_decay * (kind == WeightDecayMode.L2),
            self.weight_decay * (kind == WeightDecayMode.DECOUPLE),
            1 - self.beta1,
            1 - self.beta2,
            self.momentum,
            self.eta,
            self.max_norm,
            float(self.max_gradient is not None),
            self.max_gradient or 0.0,
            float(self.optimizer != EmbOptimType.NONE),
            0.0,  # A scaled backward fills these two in.
            0.0,
        ]
