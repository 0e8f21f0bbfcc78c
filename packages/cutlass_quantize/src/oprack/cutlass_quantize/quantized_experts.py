"""What the experts module of a transformers model becomes when it is quantized."""

from typing import Any

import torch
from torch import Tensor, nn

from ._buffers import _Frozen, change_class
from ._dequantize import StackedWeights
from ._formats import BLOCK_SIZE, Weights, quantized
from .experts import fused_experts
from .transformers_experts import activation_of


class QuantizedExperts(_Frozen):
    """Frozen experts in one of the layers' formats, which run as `fused_experts`.

    `quantize_model` and `from_pretrained` make it of a model's own experts module. Its input, the
    routing weights and the biases get gradients.
    """

    has_bias: bool
    is_transposed: bool
    block_size: tuple[int, int] | None = None
    group_size: int | None = None
    _float_class: type[nn.Module]
    _activation: dict[str, Any]
    _width: int

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Ids at or past the number of experts are skipped."""
        first, second = self._stacked(0), self._stacked(1)
        biases: list[Any] = [None, None]
        if self.has_bias:
            biases = [getattr(self, f"{name}_bias") for name in self._weight_names]
            biases[0] = gates_first(self, biases[0])
        out = fused_experts(
            hidden_states,
            top_k_index,
            top_k_weights,
            first.codes,
            second.codes,
            biases[0],
            biases[1],
            *(first.scale, second.scale, first.zero, second.zero, first.order, second.order),
            block_size=first.block_size,
            group_size=self.group_size,
            **self._activation,
        )
        return self._as_float_output(out, hidden_states)

    def dequantized_weights(self, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
        """Return the float module's weights that it stands for, by their names."""
        weights = [self._stacked(which).dequantized(dtype) for which in range(2)]
        if not getattr(self, "is_concatenated", True):
            weights[0] = weights[0].unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
        if self.is_transposed:
            weights = [each.mT.contiguous() for each in weights]
        return dict(zip(self._weight_names, weights, strict=True))

    def extra_repr(self) -> str:
        experts, outputs, _ = self._stacked(0).codes.shape
        return f"{experts} experts, {self._width} to {outputs}, format={self.format!r}"

    def _stacked(self, which: int) -> StackedWeights:
        buffers: dict[str, Any] = self._buffers
        name, halves = self._weight_names[which], 2 if self._activation["gated"] else 1
        inner = buffers[f"{self._weight_names[0]}_codes"].shape[1] // halves
        codes, scale, size = buffers[f"{name}_codes"], buffers[f"{name}_scale"], self.block_size
        # Gates and ups have blocks of their own, but the op's run on. Smaller ones fit both.
        if size and halves == 2 and inner % size[0]:
            rows = next(
                each for each in range(size[0], 0, -1) if size[0] % each == inner % each == 0
            )
            parts = 1 if which else 2
            scale = smaller_blocks(scale, parts, codes.shape[1] // parts, size[0], rows)
            size = rows, size[1]
        others = buffers.get(f"{name}_zero"), buffers.get(f"{name}_order")
        inputs = inner if which else self._width
        return StackedWeights(codes, scale, *others, inputs, size, self.group_size)

    def _float_form(self) -> tuple[type[nn.Module], dict[str, Tensor]]:
        return self._float_class, self.dequantized_weights(self._float_dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Float experts stay floats, as they were in the model that was saved."""
        saved = [state_dict.get(prefix + name) for name in self._weight_names]
        if any(each is not None and each.itemsize > 1 for each in saved):
            self._thaw()
            return self._load_from_state_dict(state_dict, prefix, *rest)
        for name in self._weight_names:  # The order belongs to the codes.
            if (order := state_dict.get(f"{prefix}{name}_order")) is not None:
                device = self.get_buffer(f"{name}_codes").device
                self._buffers.setdefault(f"{name}_order", torch.empty_like(order, device=device))
            elif f"{prefix}{name}_group_size" in state_dict:
                self._buffers.pop(f"{name}_order", None)
        return super()._load_from_state_dict(state_dict, prefix, *rest)


def smaller_blocks(scale: Tensor, parts: int, outputs: int, old: int, new: int) -> Tensor:
    """For blocks of `new` rows in place of `old`. Each of the `parts` has blocks of its own."""
    blocks = torch.arange(0, outputs, new, device=scale.device) // old
    return scale.unflatten(1, (parts, -1))[:, :, blocks].flatten(1, 2)


def weight_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def gates_first(experts: Any, values: Tensor) -> Tensor:
    """Some models take gates and ups in turn, in the second dimension."""
    if getattr(experts, "is_concatenated", True):
        return values
    return values.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)


def by_outputs(experts: Any, name: str, weight: Tensor) -> Tensor:
    """One of the module's weights as [experts, outputs, inputs], with the gates first."""
    weight = weight.mT if experts.is_transposed else weight
    return gates_first(experts, weight) if name == "gate_up_proj" else weight


def quantized_projection(
    experts: Any, name: str, weight: Tensor, format: str, group_size: int
) -> Weights:
    """Its buffers are a layer's, with the experts as one more dimension in front."""
    weight = by_outputs(experts, name, weight.detach())
    count, outputs, inputs = weight.shape
    rows = outputs // (2 if name == "gate_up_proj" else 1)
    # A block ends with its matrix.
    whole = format != "block_fp8" or rows % BLOCK_SIZE[0] == 0
    matrices = weight.reshape(1 if whole else -1, -1 if whole else rows, inputs)
    parts = [quantized(matrix, format, group_size) for matrix in matrices]
    buffers = dict(parts[0].buffers)
    for key, first in parts[0].buffers.items():
        if format == "int4" and key in ("weight_scale", "weight_zero"):
            buffers[key] = first.unflatten(1, (count, outputs)).transpose(0, 1).contiguous()
        elif not key.endswith("_size"):
            joined = first if whole else torch.cat([part.buffers[key] for part in parts])
            buffers[key] = joined.unflatten(0, (count, -1))
    return parts[0]._replace(shape=(outputs, inputs), buffers=buffers)


def freeze_experts(experts: Any, projections: dict[str, Weights], dtype: torch.dtype) -> None:
    """Turn a float module, whose weights had that dtype, into one with these, in place."""
    first = next(iter(projections.values()))
    vars(experts).update(
        first.settings,
        format=first.format,
        _weight_names=tuple(projections),
        _float_class=type(experts),
        _float_dtype=dtype,
        _activation=activation_of(experts),
        _width=first.shape[1],
    )
    for other in {"block_size", "group_size"} - first.settings.keys():
        vars(experts).pop(other, None)
    change_class(experts, QuantizedExperts)
    for name, weights in projections.items():
        experts._parameters.pop(name, None)
        for key, tensor in weights.buffers.items():
            experts.register_buffer(name + key.removeprefix("weight"), tensor)
