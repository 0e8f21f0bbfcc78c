"""One layer of a checkpoint, as a format's reader sees it before any value is read."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._formats import Weights

FLOATS = torch.float32, torch.bfloat16, torch.float16
Build = Callable[[dict[str, Tensor]], Weights]  # From the tensors that a reader has taken.


def refuse(method: str, what: str) -> NoReturn:
    raise NotImplementedError(f"oprack cannot run {method} checkpoints with {what}")


class Settings:
    """Part of a `quantization_config`. Words come back in lower case."""

    def __init__(self, method: str, values: Mapping[str, Any]) -> None:
        self.method, self.values = method, values

    def get(self, *names: str, default: Any = None) -> Any:
        """The first of these that is set."""
        value = next((v for name in names if (v := self.values.get(name)) is not None), default)
        return value.lower() if isinstance(value, str) else value

    def choose(self, *names: str, among: Collection[Any], default: Any = None) -> Any:
        if (value := self.get(*names, default=default)) not in among:
            refuse(self.method, f"{names[0]}={value!r}, only with {' or '.join(map(repr, among))}")
        return value

    def group_size(self, inputs: int) -> int:
        size = self.get("group_size", "q_group_size", default=128)
        if type(size) is not int or (size < 1 and size != -1):
            refuse(self.method, f"group_size={size!r}")
        return inputs if size == -1 else size

    def block_size(self, name: str) -> tuple[int, int]:
        size = self.get(name)
        is_pair = isinstance(size, (list, tuple)) and len(size) == 2
        if not (is_pair and all(type(n) is int and n > 0 for n in size)):
            refuse(self.method, f"{name}={size!r}")
        return size[0], size[1]


@dataclass
class SavedLayer:
    names: tuple[str, ...]  # In the files, and in the model.
    classes: list[str]
    outputs: int
    inputs: int
    tensors: dict[str, Tensor]  # On the meta device.
    taken: set[str] = field(default_factory=set)

    def disagree(self, how: str) -> NoReturn:
        raise ValueError(f"the checkpoint and its config disagree: {self.names[0]}{how}")

    def take(self, name: str, dtypes: Collection[torch.dtype], *shapes: tuple[int, ...]) -> None:
        if (tensor := self.tensors.get(name)) is None:
            self.disagree(f".{name} is missing")
        if tensor.dtype not in dtypes:
            self.disagree(f".{name} is {tensor.dtype}, not {' or '.join(map(str, dtypes))}")
        if tensor.shape not in shapes:
            self.disagree(f".{name} has shape {list(tensor.shape)}, not {list(shapes[0])}")
        self.taken.add(name)

    def drop(self, *names: str) -> None:
        """These may be there, and are not needed."""
        self.taken |= self.tensors.keys() & names

    def checked_by(self, read: "Callable[[SavedLayer], Build]") -> Build:
        build = read(self)
        for other in self.tensors.keys() - self.taken - {"bias"}:
            self.disagree(f".{other} has no place in its format")
        return build

    def check_not_among(self, left_out: Any) -> None:
        if set(left_out or ()) & set(self.names):
            self.disagree(" is quantized, but listed among the layers that are not")
