"""The `quantization_config` of a model that oprack loads or saves."""

import copy
import functools
from typing import Any

from transformers import PreTrainedConfig
from transformers.quantizers import auto
from transformers.utils.quantization_config import QuantizationConfigMixin

from . import own
from .portable import MARK
from .published import READERS
from .saved_layer import Settings

NAME = "oprack"


class SavedConfig(QuantizationConfigMixin):
    """What config.json has. Its `quant_method` attribute sends any format to oprack's quantizer."""

    def __init__(self, **values: Any) -> None:
        self.quant_method: Any = NAME
        self.values = values
        self.method = values["quant_method"].lower().replace("_", "-")
        if self.method == NAME:
            own.checked_groups(values.get("groups"), values.get("format_version", 1))
        else:
            READERS[self.method](Settings(self.method, values))  # To refuse before any download.

    @classmethod
    def of(cls, model: Any) -> "SavedConfig":
        return cls(
            quant_method=NAME, format_version=own.FORMAT_VERSION, groups=own.groups_of(model)
        )

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.values)


class _Chooser:
    """Stands where transformers keeps the config class of a published format."""

    takes_all = False

    def __init__(self, usual: Any) -> None:
        self.usual = usual

    def from_dict(self, values: dict[str, Any]) -> Any:
        ours = self.takes_all or values.get(MARK) == NAME or self.usual is None
        return SavedConfig(**values) if ours else self.usual.from_dict(values)


@functools.cache
def _keep_saved_configs() -> None:
    """transformers' Auto classes would let `quantization_config=None` erase the checkpoint's.

    No quantizer would be asked then, and the codes would load as floats. There is no hook for it.
    """
    base: Any = PreTrainedConfig
    usual = base.from_dict.__func__

    @functools.wraps(usual)
    def from_dict(cls: Any, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        loads_a_model = kwargs.get("return_unused_kwargs")
        if loads_a_model and kwargs.get("quantization_config", ...) is None:
            del kwargs["quantization_config"]
        return usual(cls, config_dict, **kwargs)

    base.from_dict = classmethod(from_dict)  # type: ignore[arg-type]


def register_configs(takes_all: bool) -> None:
    """Checkpoints that oprack has saved are always its own to load, and the others on request."""
    classes: dict[str, Any] = auto.AUTO_QUANTIZATION_CONFIG_MAPPING
    classes[NAME] = SavedConfig
    _keep_saved_configs()
    _Chooser.takes_all |= takes_all
    for method in READERS:
        spellings = {method}
        if takes_all:  # transformers would only warn of another letter case, and go on with floats.
            spellings.add(method.replace("-", "_"))
            spellings |= {case(each) for each in spellings for case in (str.upper, str.title)}
        for spelling in spellings:
            if not isinstance(classes.get(spelling), _Chooser):
                classes[spelling] = _Chooser(classes.get(spelling))
