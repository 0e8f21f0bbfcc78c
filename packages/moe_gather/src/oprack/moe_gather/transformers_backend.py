"""An experts backend for Hugging Face transformers.

Call `register()`, then load or build a model with `experts_implementation="oprack"`. It runs
`fused_experts` where oprack-cutlass-quantize is installed and can serve the model, and else
`dispatch`, torch's grouped products and `combine`.
"""

import functools
import importlib
import importlib.util
from importlib import metadata
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ._runtime import call, ops
from .dispatch_combine import RoutePlan, combine, dispatch
from .silu import silu_mul

try:
    from transformers import PreTrainedModel
    from transformers.activations import SiLUActivation
    from transformers.integrations import moe
except ImportError as error:
    raise ImportError(f"{__name__} needs `pip install 'transformers>=5.17'` ({error})") from error

NAME = "oprack"
_SILUS = torch.nn.SiLU, SiLUActivation
# Should a release rename this, every model takes the general path.
_PLAIN_GATE = getattr(moe, "_default_apply_gate", None)
_fused: Any = None  # The other wheel's `transformers_experts`, once `register` has found it.


def register() -> None:
    """Make `experts_implementation="oprack"` a choice for every model with standard experts."""
    global _fused
    moe.ALL_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
    _refuse_other_experts()
    for wheel in metadata.entry_points(group="oprack.ops", name="cutlass_quantize"):
        if importlib.util.find_spec(name := f"{wheel.value}.transformers_experts"):
            _fused = importlib.import_module(name)


@functools.cache
def _refuse_other_experts() -> None:
    """transformers accepts any backend for a model that never asks one. There is no hook for it."""
    model: Any = PreTrainedModel
    usual = model.post_init

    @functools.wraps(usual)
    def post_init(self: Any) -> None:
        if self.config._experts_implementation == NAME:
            kinds = {type(each).__name__: each for each in self.modules()}
            own = [name for name in kinds if name.endswith("Experts")]
            if own and not any(hasattr(each, "has_gate") for each in kinds.values()):
                raise NotImplementedError(
                    f"experts_implementation={NAME!r} cannot serve {type(self).__name__}, since "
                    f"its {own[0]} never calls an experts backend"
                )
        usual(self)

    model.post_init = post_init


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The forward of an experts module. Ids at or past its number of experts are skipped."""
    fits = _fused and not experts.is_transposed and getattr(experts, "is_concatenated", True)
    fits = fits and _dtype_for(experts, hidden_states) == torch.bfloat16
    if not fits or (activation := _fused.activation_of(experts)) is None:
        return _unfused_forward(experts, hidden_states, top_k_index, top_k_weights)
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    names = first, "down_proj", f"{first}_bias", "down_proj_bias"
    tensors = [getattr(experts, name) for name in names[: 4 if experts.has_bias else 2]]
    out = _fused.fused_experts(hidden_states, top_k_index, top_k_weights, *tensors, **activation)
    return out.to(hidden_states.dtype)


def _dtype_for(experts: Any, hidden_states: Tensor) -> torch.dtype:
    device = hidden_states.device.type
    autocast = torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocast else experts.down_proj.dtype


def _unfused_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    dtype = _dtype_for(experts, hidden_states)
    rows, plan = dispatch(hidden_states.to(dtype), top_k_index, experts.down_proj.shape[0])
    normed = getattr(experts, "has_post_expert_norm", False)
    if _has_plain_silu_gate(experts) and not experts.has_bias and not normed:
        # Grouped products leave the rows of skipped pairs unwritten, but nothing here sums them.
        rows = _product(experts, "gate_up_proj", rows, plan)
        rows = _SiluGate.apply(rows, plan.offsets[-1:])  # type: ignore[no-untyped-call]
        rows = _product(experts, "down_proj", rows, plan)
    else:
        rows = _project(experts, "gate_up_proj" if experts.has_gate else "up_proj", rows, plan)
        rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
        rows = _project(experts, "down_proj", rows.to(dtype), plan)
        if normed:
            rows = experts._apply_post_expert_norm(rows, _row_experts(plan))
    return combine(rows, plan, top_k_weights).to(hidden_states.dtype)


def _has_plain_silu_gate(experts: Any) -> bool:
    plain = experts.has_gate and getattr(experts._apply_gate, "__func__", None) is _PLAIN_GATE
    return plain and _PLAIN_GATE is not None and type(experts.act_fn) in _SILUS


class _SiluGate(torch.autograd.Function):
    """`silu_mul` of two halves, whose gradients then need no concatenation."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, valid: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up, valid)
        gate, up = gate_up.chunk(2, dim=1)
        return silu_mul(gate, up, valid)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        gate_up, valid = ctx.saved_tensors
        return call(ops._silu_mul_backward.default, grad, *gate_up.chunk(2, dim=1), valid), None


def _product(experts: Any, name: str, rows: Tensor, plan: RoutePlan) -> Tensor:
    weight = getattr(experts, name).to(rows.dtype)
    weight = weight if experts.is_transposed else weight.mT
    # Grouped products take only rows that are multiples of 16 bytes.
    inner, outer = (-size % (16 // weight.element_size()) for size in weight.shape[1:])
    if inner == 0 and outer == 0:
        return functional.grouped_mm(rows, weight, offs=plan.offsets)
    padded = functional.pad(rows, (0, inner)), functional.pad(weight, (0, outer, 0, inner))
    return functional.grouped_mm(*padded, offs=plan.offsets)[:, : weight.shape[2]]


def _row_experts(plan: RoutePlan) -> Tensor:
    return plan.experts.clamp(max=plan.offsets.shape[0] - 1).long()


def _project(experts: Any, name: str, rows: Tensor, plan: RoutePlan) -> Tensor:
    """With bias, and with zeros for skipped pairs in both directions: a model's own activation or
    norm may have parameters, whose gradients sum over all rows."""
    kept = (plan.experts < plan.offsets.shape[0])[:, None]
    rows = _product(experts, name, rows.where(kept, 0), plan)
    if experts.has_bias:
        bias = getattr(experts, name + "_bias").to(rows.dtype)
        rows = rows + functional.embedding(_row_experts(plan), bias)
    return rows.where(kept, 0)
