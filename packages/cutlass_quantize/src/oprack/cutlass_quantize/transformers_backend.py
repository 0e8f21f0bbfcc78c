"""`from_pretrained` and `save_pretrained` for quantized transformers models.

After `register()`, published FP8, compressed-tensors, GPTQ and AWQ checkpoints load onto this
wheel's layers. A process that converts a model can load what oprack has saved without it.
"""

import copy
import re
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ._formats import Format
from ._selection import float_layers, is_conv1d, is_experts, quantized_layers, weights_of
from .convert import Filter, check_format, choose_layers, dequantize_model, quantized_weights

try:
    from transformers import PreTrainedConfig, PreTrainedModel
    from transformers.core_model_loading import WeightRenaming, rename_source_key
    from transformers.quantizers import auto
    from transformers.quantizers.base import HfQuantizer
    from transformers.utils.quantization_config import QuantizationConfigMixin
except ImportError as error:
    raise ImportError(f"{__name__} needs `pip install 'transformers>=5.17'` ({error})") from error

from . import _meta_loading
from ._checkpoints import own, published
from ._checkpoints.configs import NAME, SavedConfig, register_configs
from ._checkpoints.portable import portable_form
from ._checkpoints.saved_layer import Settings
from ._checkpoints.staging import ExactRenaming, Recipe, Staged, check_shape

__all__ = ["OprackConfig", "register"]


def register() -> None:
    """Let `from_pretrained` load published checkpoints, and those that oprack has saved."""
    _register(takes_all=True)


def _register(takes_all: bool) -> None:
    register_configs(takes_all)
    auto.AUTO_QUANTIZER_MAPPING[NAME] = _Quantizer


class OprackConfig(QuantizationConfigMixin):
    """A `quantization_config` for `from_pretrained`, which then converts each layer as it is read.

    The arguments are those of `quantize_model`, and so is the result.
    """

    def __init__(
        self, format: Format = "fp8", filter: Filter | None = None, group_size: int = 128
    ) -> None:
        check_format(format, "OprackConfig")
        _register(takes_all=False)
        self.quant_method: Any = NAME
        self.format, self.filter, self.group_size = format, filter, group_size

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": NAME, "format": self.format, "group_size": self.group_size}

    def _layers(self, model: Any) -> dict[str, Recipe]:
        recipes = {}
        for name, layer in choose_layers(model, self.filter)[0].items():
            dtype = _float_dtype(model, name)
            # Some of transformers' converters look a weight up as a parameter.
            saved = {
                own: nn.Parameter(each.to(dtype), False) for own, each in weights_of(layer).items()
            }
            like = copy.copy(layer)  # It keeps the class, which the layer loses while it is filled.
            build = partial(quantized_weights, like, format=self.format, group_size=self.group_size)
            recipes[name] = Recipe.at_once(saved, build)
        return recipes


def _float_dtype(model: Any, name: str) -> torch.dtype:
    own, weight = next(iter(weights_of(model.get_submodule(name)).items()))
    wide = any(
        re.search(pattern, f"{name}.{own}") for pattern in model._get_dtype_plan(model.dtype)
    )
    return torch.float32 if wide else weight.dtype


class _Quantizer(HfQuantizer):
    quantization_config: Any
    _keys: dict[str, str]  # Of the staged tensors that transformers would misread, in the model.

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """For `device_map="auto"`, and for the memory that transformers reserves."""
        path, _, name = param_name.rpartition(".")
        layer = model.get_submodule(path)
        if self.pre_quantized or not isinstance(layer, Staged) or name not in layer._buffers:
            return param.element_size()
        config = self.quantization_config
        return 0.5 + 4 / config.group_size if config.format == "int4" else 1

    def get_state_dict_and_metadata(
        self, model: Any, *_: Any, **__: Any
    ) -> tuple[Any, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapter will be saved.
            return None, {}
        if not quantized_layers(model):  # Adapters have been merged into all of them.
            self.forget_quantization(model)
            return None, {}
        if portable := portable_form(model):
            config, state = SavedConfig(**portable[0]), portable[1]
        else:
            config, state = SavedConfig.of(model), own.state_to_save(model)
            model._weight_conversions = []  # They would split or join codes as if they were floats.
        model.config.quantization_config = self.quantization_config = config
        return state, {}

    def forget_quantization(self, model: Any) -> None:
        for each in model.modules():
            if isinstance(each, PreTrainedModel):
                for name in ("hf_quantizer", "quantization_method", "is_quantized"):
                    vars(each).pop(name, None)
                for name in ("quantization_config", "_is_quantized"):
                    vars(each.config).pop(name, None)

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        return dequantize_model(model, dtype)

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        config = self.quantization_config
        if isinstance(config, OprackConfig):
            recipes = config._layers(model)
        elif config.method == NAME:
            published.headers(checkpoint_files or [])  # It names a file that is truncated.
            recipes = own.listed_layers(model, config.values["groups"])
        elif checkpoint_files:
            settings = Settings(config.method, config.values)
            recipes = published.quantized_layers(model, settings, checkpoint_files)
        else:
            raise NotImplementedError(
                f"oprack reads a {config.method} checkpoint only from its files"
            )
        dtypes = {name: _float_dtype(model, name) for name in recipes}
        _forget_ties(model, {model.get_submodule(name) for name in dtypes})
        self._keys = {}
        for name, recipe in recipes.items():
            Staged.begin(name, model.get_submodule(name), recipe, dtypes[name])
            self._keys |= {key: f"{name}.{staged}" for key, staged in recipe.keys.items()}

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        """The last renaming takes quantized experts past the converters that join float ones."""
        renamings = [each for each in weight_conversions if isinstance(each, WeightRenaming)]
        keys = vars(self).pop("_keys", {})
        names = {rename_source_key(key, renamings, [])[0]: name for key, name in keys.items()}
        return [*weight_conversions, ExactRenaming(names)] if names else weight_conversions

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for layer in model.modules():
            if isinstance(layer, Staged):
                layer.finish()
        for name, layer in float_layers(model).items():
            if isinstance(layer, nn.Linear) or is_conv1d(layer) or is_experts(layer):
                for each, weight in weights_of(layer).items():
                    check_shape(f"{name}.{each}", weight, weight.shape[: 2 + is_experts(layer)])
        # The last bits of a float product on the CPU depend on where its operands start, and
        # those that are mapped from a file start anywhere.
        for parameter in model.parameters():
            if parameter.is_cpu and parameter.data_ptr() % 64:
                parameter.data = parameter.data.clone()
        model.config.quantization_config = self.quantization_config = SavedConfig.of(model)
        self.pre_quantized = True
        _attach(model)
        return model


def _models_in(module: nn.Module) -> list[Any]:
    return [
        each
        for each in module.modules()
        if isinstance(each, PreTrainedModel) and quantized_layers(each)
    ]


def _forget_ties(module: nn.Module, layers: Collection[nn.Module]) -> None:
    """A converted layer no longer shares its weight, and `tie_weights` must not undo that."""
    for model in module.modules():
        if not isinstance(model, PreTrainedModel):
            continue
        modules = model.named_modules(remove_duplicate=False)
        converted = {
            f"{name}.{own}"
            for name, each in modules
            if each in layers
            for own in ("weight", "gate_up_proj", "up_proj", "down_proj")
        }
        ties = model.all_tied_weights_keys
        if converted & {*ties, *ties.values()}:
            kept = {
                target: source
                for target, source in ties.items()
                if not converted & {target, source}
            }
            model.all_tied_weights_keys, model._tied_weights_keys = kept, dict(kept)


def _attach(module: nn.Module) -> None:
    for model in _models_in(module):
        # As after loading. Some models then call their layers, where they would read the weights.
        model.config._is_quantized = True
        if not isinstance(getattr(model, "hf_quantizer", None), HfQuantizer):
            model.hf_quantizer = _Quantizer(SavedConfig.of(model))


def _own_configs(module: nn.Module) -> None:
    """Float models may have been built from the same config, and must not be saved as quantized."""
    copies: dict[int, Any] = {}
    for each in module.modules():
        for name, value in vars(each).items():
            if isinstance(value, PreTrainedConfig):
                vars(each)[name] = copy.deepcopy(value, copies)


def _prepare(module: nn.Module) -> None:
    """Called by `quantize_model` on anything that holds a transformers model."""
    _register(takes_all=False)
    _own_configs(module)
    _forget_ties(module, set(quantized_layers(module).values()))
    _attach(module)
    for model in _models_in(module)[:1]:
        _meta_loading.complete_after_load(model)
