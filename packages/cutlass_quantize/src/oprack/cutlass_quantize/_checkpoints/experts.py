"""Finds a published checkpoint's quantized experts, one by one or stacked, and joins them."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._formats import Weights
from .._selection import obstacle
from ..quantized_experts import by_outputs, smaller_blocks, weight_names
from .saved_layer import Build, SavedLayer, refuse

GATE, UP, DOWN, BOTH = "gate_proj", "up_proj", "down_proj", "gate_up_proj"
PARTS = {GATE: GATE, "w1": GATE, UP: UP, "w3": UP, DOWN: DOWN, "w2": DOWN}
ONE_BY_ONE = re.compile(rf"(.*)\.(\d+)\.({'|'.join(PARTS)})\.(\w+)")
STACKED = re.compile(rf"(.*)\.({BOTH}|{UP}|{DOWN})(?:[._](\w+))?")
_OF_THE_WEIGHT = {"scale", "scale_inv", "packed", "zero_point", "shape", "g_idx"}


class Matrices(NamedTuple):
    """Tensors that are read together: a projection of one expert, or with None of all."""

    part: str
    expert: int | None


# For each name that a format's reader knows, the key in the files and the tensor's header.
Found = dict[Matrices, dict[str, tuple[str, Tensor]]]


def reader_name(suffix: str | None) -> str:
    """Of a stacked tensor, whose name has this after that of its projection."""
    return f"weight_{suffix}" if suffix in _OF_THE_WEIGHT else suffix or "weight"


class SavedExperts:
    """Checks the headers of one experts module, and then takes its tensors as they are read."""

    def __init__(
        self, name: str, module: Any, found: Found, method: str, read: Callable[[SavedLayer], Build]
    ) -> None:
        self.name, self.method, self.found = name, method, found
        self.names = weight_names(module)
        first = by_outputs(module, self.names[0], getattr(module, self.names[0]))
        self.count, outputs, self.width = first.shape
        self.inner = outputs // (2 if module.has_gate else 1)
        self.halves = [GATE, UP] if module.has_gate else [UP]
        self.is_transposed = module.is_transposed
        self._check_layout(module)
        self.builds = {matrices: self._checked(matrices, read) for matrices in found}
        self.stacks: dict[str, Weights] = {}
        self.ordered: set[tuple[str, int]] = set()

    def take(self, matrices: Matrices, tensors: dict[str, Tensor]) -> None:
        for expert in range(self.count) if matrices.expert is None else [matrices.expert]:
            own = self._of_expert(matrices, tensors, expert)
            if "bias" in own and own["bias"].any():
                raise ValueError(
                    f"the checkpoint has biases for {self.name}, but its config has none"
                )
            weights = self.builds[matrices](own)
            if matrices.part == BOTH:
                for half, each in enumerate(_halves(weights)):
                    self._put(self.names[0], expert, half, each)
            elif matrices.part == DOWN:
                self._put(DOWN, expert, 0, weights)
            else:
                self._put(self.names[0], expert, self.halves.index(matrices.part), weights)

    def projections(self) -> dict[str, Weights]:
        """With the same settings, since the op takes one of each."""
        first, down = (self.stacks[name] for name in self.names)
        settings = dict(first.settings)
        if first.format == down.format == "block_fp8":
            (rows, columns), (down_rows, down_columns) = (
                w.settings["block_size"] for w in (first, down)
            )
            agree = columns == down_columns and down_rows % rows == 0
            scale = down.buffers["weight_scale"]
            down.buffers["weight_scale"] = smaller_blocks(scale, 1, self.width, down_rows, rows)
        elif first.format == down.format == "int4":  # A group may be all of a row.
            size = settings["group_size"] = max(w.settings["group_size"] for w in (first, down))
            agree = all(w.settings["group_size"] >= min(size, w.shape[1]) for w in (first, down))
        else:
            agree = first.format == down.format
        if not agree:
            self._refuse_mixture()
        for weights in (first, down):
            for setting, value in settings.items():
                weights.buffers[f"weight_{setting}"] = weights.buffers["weight_codes"].new_tensor(
                    value, dtype=torch.int32
                )
            if not self.ordered:
                weights.buffers.pop("weight_order", None)
        return {name: self.stacks[name]._replace(settings=settings) for name in self.names}

    def _refuse_mixture(self) -> None:
        refuse(self.method, f"experts in several formats, as {self.name} has")

    def _check_layout(self, module: Any) -> None:
        if why := obstacle(module):
            refuse(self.method, f"the quantized experts {self.name}, which have {why}")
        stacked = any(matrices.expert is None for matrices in self.found)
        if not getattr(module, "is_concatenated", True) if stacked else module.has_bias:
            what = (
                "stacked experts whose gates and ups take turns"
                if stacked
                else "a bias for each expert"
            )
            refuse(self.method, f"{what}, as {self.name} has")
        wanted = {Matrices(part, None) for part in self.names}
        if not stacked:
            wanted = {Matrices(p, e) for p in (*self.halves, DOWN) for e in range(self.count)}
        for part, expert in sorted(wanted ^ self.found.keys(), key=str):
            how = "is missing or not quantized" if (part, expert) in wanted else "has no place"
            where = "" if expert is None else f".{expert}"
            raise ValueError(
                f"the checkpoint and its config disagree: {self.name}{where}.{part} {how}"
            )

    def _shape(self, part: str) -> tuple[int, int]:
        if part == DOWN:
            return self.width, self.inner
        return self.inner * (2 if part == BOTH else 1), self.width

    def _of_expert(
        self, matrices: Matrices, tensors: dict[str, Tensor], expert: int
    ) -> dict[str, Tensor]:
        """Stacked codes of 8 bits may be transposed, and then their scales are too."""
        if matrices.expert is not None:
            return tensors
        shape, codes = self._shape(matrices.part), tensors.get("weight")
        turned = codes is not None and codes.shape[1:] == shape[::-1]
        turned = turned and (self.is_transposed or shape[0] != shape[1])
        own = {
            name: each[expert] if each.shape[:1] == (self.count,) else each
            for name, each in tensors.items()
        }
        return {name: each.T if turned and each.dim() == 2 else each for name, each in own.items()}

    def _checked(self, matrices: Matrices, read: Callable[[SavedLayer], Build]) -> Build:
        found = self.found[matrices]
        headers = self._of_expert(matrices, {name: each for name, (_, each) in found.items()}, 0)
        key = min((key for key, _ in found.values()), key=len)
        if matrices.expert is None:  # A config may name the experts as if they were stored singly.
            names = key, f"{self.name}.0.{GATE if matrices.part == BOTH else matrices.part}"
        else:
            names = key.rpartition(".")[0], f"{self.name}.{matrices.expert}.{matrices.part}"
        saved = SavedLayer(names, ["Linear"], *self._shape(matrices.part), headers)
        return saved.checked_by(read)

    def _put(self, name: str, expert: int, half: int, weights: Weights) -> None:
        halves, buffers = 1 if name == DOWN else len(self.halves), dict(weights.buffers)
        if weights.format == "int4":
            if "weight_order" in buffers:
                self.ordered.add((name, expert))
            inputs = torch.arange(weights.shape[1], device=buffers["weight_codes"].device)
            buffers.setdefault("weight_order", inputs.int())
        if name not in self.stacks:
            self.stacks[name] = _empty_stack(weights._replace(buffers=buffers), self.count, halves)
        stack = self.stacks[name]
        if (stack.format, stack.settings) != (weights.format, weights.settings):
            self._refuse_mixture()
        for key, values in buffers.items():
            if key == "weight_order":
                order = stack.buffers[key][expert]
                if (order >= 0).any() and not torch.equal(order, values):
                    refuse(
                        self.method, f"another g_idx for the gates than for the ups of {self.name}"
                    )
                order.copy_(values)
            elif not key.endswith("_size"):
                stack.buffers[key][expert].chunk(halves, _outputs_dim(weights, key))[half].copy_(
                    values
                )


def _outputs_dim(weights: Weights, key: str) -> int:
    return int(weights.format == "int4" and key != "weight_codes")


def _empty_stack(one: Weights, count: int, halves: int) -> Weights:
    buffers = {}
    for key, values in one.buffers.items():
        shape = [count, *values.shape]
        if key == "weight_order":
            buffers[key] = values.new_full(shape, -1)
        elif not key.endswith("_size"):
            shape[1 + _outputs_dim(one, key)] *= halves
            buffers[key] = values.new_empty(shape)
    return one._replace(shape=(one.shape[0] * halves, one.shape[1]), buffers=buffers)


def _halves(both: Weights) -> Iterator[Weights]:
    """The gates and the ups. A block that has some of each is cut into smaller ones."""
    (outputs, inputs), buffers, settings = both.shape, dict(both.buffers), both.settings
    if both.format == "block_fp8":
        rows, columns = settings["block_size"]
        settings = {"block_size": (math.gcd(rows, outputs // 2), columns)}
        scale = buffers["weight_scale"][None]
        buffers["weight_scale"] = smaller_blocks(
            scale, 1, outputs, rows, settings["block_size"][0]
        )[0]
    for half in range(2):
        own = {
            key: each
            if key.endswith(("_size", "_order"))
            else each.chunk(2, _outputs_dim(both, key))[half]
            for key, each in buffers.items()
        }
        yield Weights(both.format, (outputs // 2, inputs), own, settings)
