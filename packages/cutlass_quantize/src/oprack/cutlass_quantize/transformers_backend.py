"""`save_pretrained` and `from_pretrained` for models that `quantize_model` has converted.

A process that converts a model is ready to load one. Any other calls `register()` first.
"""

import copy
import re
from typing import Any

from torch import Tensor, nn

from ._selection import float_layers
from .convert import convert_layer
from .linear import Int4Linear, _FrozenLinear

try:
    from transformers import PreTrainedConfig, PreTrainedModel
    from transformers.quantizers import auto
    from transformers.quantizers.base import HfQuantizer
    from transformers.utils.quantization_config import QuantizationConfigMixin
except ImportError as error:
    raise ImportError(f"{__name__} needs `pip install 'transformers>=5.17'` ({error})") from error

from . import _meta_loading

NAME = "oprack"
_FORMAT_VERSION = 1


def register() -> None:
    """Let `from_pretrained` load the checkpoints that converted models save."""
    if NAME not in auto.AUTO_QUANTIZER_MAPPING:
        auto.register_quantization_config(NAME)(_Config)
        auto.register_quantizer(NAME)(_Quantizer)


class _Config(QuantizationConfigMixin):
    """Each of `groups` has a `format`, for INT4 a `group_size`, and the names of its `modules`."""

    def __init__(self, groups: Any = None, format_version: int = _FORMAT_VERSION, **_: Any) -> None:
        if format_version != _FORMAT_VERSION:
            raise ValueError(
                f"this checkpoint has oprack's format {format_version!r}, but the installed "
                f"oprack-cutlass-quantize reads only format {_FORMAT_VERSION}; upgrade it"
            )
        if not isinstance(groups, list) or not all(map(_is_group, groups)):
            raise ValueError(
                "each of quantization_config.groups must have a list of `modules`, and the "
                f"`format` 'fp8', or 'int4' with a `group_size`; but they are {groups!r:.300}"
            )
        self.quant_method: Any = NAME
        self.format_version, self.groups = format_version, groups

    @classmethod
    def of(cls, model: nn.Module) -> "_Config":
        groups: dict[int | None, dict[str, Any]] = {}
        for name, layer in _converted(model).items():
            size = layer.group_size if isinstance(layer, Int4Linear) else None
            kind = {"format": "int4", "group_size": size} if size else {"format": "fp8"}
            groups.setdefault(size, {**kind, "modules": []})["modules"].append(name)
        return cls(list(groups.values()))


def _is_group(group: Any) -> bool:
    if not isinstance(group, dict) or not isinstance(group.get("modules"), list):
        return False
    sized = isinstance(group.get("group_size"), int)
    return group.get("format") == "fp8" or (group.get("format") == "int4" and sized)


def _converted(model: nn.Module) -> dict[str, _FrozenLinear]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: layer for name, layer in modules if isinstance(layer, _FrozenLinear)}


def _check_shape(name: str, loaded: Tensor, shape: tuple[int, ...]) -> None:
    """Some releases of transformers leave this to the quantizer."""
    if loaded.shape != shape:
        raise ValueError(
            f"size mismatch for {name}: the checkpoint has {list(loaded.shape)}, but its config "
            f"calls for {list(shape)}"
        )


class _Loading(nn.Module):
    """What a layer is while transformers fills it: plain buffers, named and shaped as saved."""

    _layer_class: type[_FrozenLinear]
    _unfilled: set[str]

    @classmethod
    def begin(cls, layer: Any) -> None:
        layer._layer_class, layer.__class__ = type(layer), cls
        layer._buffers = {"weight": layer._buffers.pop("weight_codes")[..., None], **layer._buffers}
        layer._expected = dict(layer._buffers)
        layer._unfilled = set(layer._buffers) | ({"bias"} if layer.bias is not None else set())

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and getattr(value, "_is_hf_initialized", False):
            self._unfilled.discard(name)  # transformers marks what came from the checkpoint.
        super().__setattr__(name, value)

    def finish(self, path: str) -> None:
        state = vars(self)
        if unfilled := state.pop("_unfilled"):
            raise ValueError(
                f"the checkpoint lacks {path}.{min(unfilled)}, or has another shape for it"
            )
        expected = state.pop("_expected")
        for name, like in expected.items():
            _check_shape(f"{path}.{name}", self.get_buffer(name), like.shape)
        # Layers that a model keeps in fp32 have been widened, which lost nothing.
        buffers: dict[str, Any] = {
            name: self.get_buffer(name).to(like.dtype) for name, like in expected.items()
        }
        self._buffers = {"weight_codes": buffers.pop("weight")[..., 0], **buffers}
        layer: Any = self
        state.pop("_layer_class")._take_over(layer)
        for name, buffer in buffers.items():
            if why := layer._misfit(name, buffer):
                raise ValueError(f"{path}.{name} {why}, so the checkpoint and its config disagree")


class _Quantizer(HfQuantizer):
    quantization_config: _Config
    requires_calibration = True  # In transformers' terms: it loads only what is quantized already.

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True

    def get_state_dict_and_metadata(
        self, model: Any, *_: Any, **__: Any
    ) -> tuple[Any, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter will be saved.
            return None, {}
        model.config.quantization_config = self.quantization_config = _Config.of(model)
        model._weight_conversions = []  # They would split or join tensors as if all were floats.
        state = model.state_dict()
        # Without this backend, transformers only warns, and loads whatever has a float weight's
        # shape. One more dimension makes that an error.
        for name in _converted(model):
            state[f"{name}.weight"] = state[f"{name}.weight"][..., None]
        return state, {}

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        layers, base = float_layers(model), model.base_model_prefix + "."
        kept_wide = model._get_dtype_plan(model.dtype)
        staged = []
        for group in self.quantization_config.groups:
            for saved in group["modules"]:
                # The model may have another head than the one that was saved, or none.
                names = [
                    each
                    for each in (saved, base + saved, saved.removeprefix(base))
                    if each in layers
                ]
                if names:
                    layer = layers.pop(names[0])
                    wide = any(re.search(pattern, names[0] + ".weight") for pattern in kept_wide)
                    weight = layer.weight.float() if wide else layer.weight
                    convert_layer(layer, weight, group["format"], group.get("group_size", 0))
                    staged.append(layer)
        _forget_ties(model)
        for layer in staged:
            _Loading.begin(layer)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for name, layer in model.named_modules():
            if isinstance(layer, _Loading):
                layer.finish(name)
        for name, layer in float_layers(model).items():
            _check_shape(f"{name}.weight", layer.weight, layer.weight.shape[:2])
        # The last bits of a float product on the CPU depend on where its operands start, and
        # those that are mapped from a file start anywhere.
        for parameter in model.parameters():
            if parameter.is_cpu and parameter.data_ptr() % 64:
                parameter.data = parameter.data.clone()
        _attach(model)
        return model


def _models_in(module: nn.Module) -> list[Any]:
    return [
        each for each in module.modules() if isinstance(each, PreTrainedModel) and _converted(each)
    ]


def _forget_ties(module: nn.Module) -> None:
    """A converted layer no longer shares its weight, and `tie_weights` must not undo that."""
    for model in _models_in(module):
        own = {f"{name}.weight" for name in _converted(model)}
        ties = model.all_tied_weights_keys
        if own & {*ties, *ties.values()}:
            kept = {target: source for target, source in ties.items() if not own & {target, source}}
            model.all_tied_weights_keys, model._tied_weights_keys = kept, dict(kept)


def _attach(module: nn.Module) -> None:
    for model in _models_in(module):
        # As after loading. Some models then call their layers, where they would read the weights.
        model.config._is_quantized = True
        if not isinstance(getattr(model, "hf_quantizer", None), HfQuantizer):
            model.hf_quantizer = _Quantizer(_Config.of(model))


def _own_configs(module: nn.Module) -> None:
    """Float models may have been built from the same config, and must not be saved as quantized."""
    copies: dict[int, Any] = {}
    for each in module.modules():
        for name, value in vars(each).items():
            if isinstance(value, PreTrainedConfig):
                vars(each)[name] = copy.deepcopy(value, copies)


def _prepare(module: nn.Module) -> None:
    """Called by `quantize_model` on anything that holds a transformers model."""
    register()
    _own_configs(module)
    _forget_ties(module)
    _attach(module)
    for model in _models_in(module)[:1]:
        _meta_loading.complete_after_load(model)
