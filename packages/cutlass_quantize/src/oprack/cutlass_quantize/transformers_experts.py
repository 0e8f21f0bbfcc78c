"""How the experts modules of transformers' models map onto `fused_experts`."""

import itertools
from typing import Any

import torch
from torch import Tensor

from .experts import fused_experts

__all__ = ["activation_of", "fused_experts"]

_BY_CLASS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "ReLU": "relu",
    "ReLUSquaredActivation": "relu2",
}
_LIBRARIES = "torch.nn.modules.activation", "transformers.activations"


def activation_of(experts: Any) -> dict[str, Any] | None:
    """Return the arguments of `fused_experts` that give the activation of an experts module.

    That is None if there are none, or if a norm follows the experts. A gate of the model's own is
    recognized by running it, which a compiled call cannot do; the result is kept for later ones.
    """
    if getattr(experts, "has_post_expert_norm", False):
        return None
    function = getattr(experts, "act_fn", None)
    kind = type(function)
    name = _BY_CLASS.get(kind.__name__) if kind.__module__ in _LIBRARIES else None
    if not experts.has_gate or experts._apply_gate.__name__ == "_default_apply_gate":
        return {"gated": experts.has_gate, "activation": name} if name else None

    softcaps = [getattr(function, f"{each}_softcap", None) for each in ("gate", "up")]
    limit = getattr(experts, "limit", getattr(experts, "swiglu_limit", None))
    gate_limit, up_limit = [getattr(each, "softcap", limit) for each in softcaps]
    alpha: Any = getattr(experts, "alpha", getattr(experts, "swiglu_alpha", 1.0))
    known = name, gate_limit, up_limit, alpha
    probed, options = getattr(experts, "_probed_gate", (None, None))
    if probed == known:
        return options
    if torch.compiler.is_compiling():
        return None
    experts._probed_gate = known, _probe(experts, *known)
    return experts._probed_gate[1]


@torch.no_grad()
def _probe(
    experts: Any, name: str | None, gate_limit: Any, up_limit: Any, alpha: float
) -> dict[str, Any] | None:
    """Tries the module's gate on values on both sides of its limits."""
    with torch.device("cpu"):
        most = 2 * max(gate_limit or 0, up_limit or 0, 16)
        sizes = torch.tensor([0.25, 0.75, 1.5, 3, 6, most / 4, most, 4096])
        gates, ups = torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2).bfloat16().T
        pair = torch.stack([gates, ups], 1)
        expected = experts._apply_gate(pair.float())
        names = name or "silu", "clamped_silu", "softcapped_silu"
        for activation, up_offset in itertools.product(names, (0.0, 1.0)):
            options = {"gated": True, "activation": activation, "alpha": alpha}
            options |= {"gate_limit": gate_limit, "up_limit": up_limit, "up_offset": up_offset}
            if torch.allclose(_activated(pair, options), expected, rtol=2**-8, atol=1e-4):
                return options
    return None


def _activated(pair: Tensor, options: dict[str, Any]) -> Tensor:
    """By one expert whose projections change nothing."""
    ones, first = torch.ones(len(pair), 1), torch.eye(2)[None]
    ids = torch.zeros(len(pair), 1, dtype=torch.int32)
    return fused_experts(pair, ids, ones, first, first[..., :1], **options)[:, :1].float()
