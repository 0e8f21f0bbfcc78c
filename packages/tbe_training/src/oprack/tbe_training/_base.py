"""What the fused and the dense module share."""

import abc
import functools
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from . import _conversion, _fakes, _saved_programs  # noqa: F401
from ._arguments import Batch, Settings
from ._checkpoint import MismatchError, check_layout
from ._layout import Layout
from ._options import Options
from .enums import PoolingMode, SparseType

Self = TypeVar("Self", bound="TableModule")


class TableModule(nn.Module, abc.ABC):
    """Kernels never read the layout from a checkpoint, only from `Layout`."""

    _settings: Settings
    _features: Tensor

    def __init__(self, layout: Layout, pooling_mode: PoolingMode) -> None:
        super().__init__()
        options = Options(type(self))
        self._layout = layout
        self.feature_table_map = layout.feature_tables
        self.pooling_mode = options.choose("pooling_mode", pooling_mode, PoolingMode)
        if self.pooling_mode == PoolingMode.NONE:
            layout.require_one_width("pooling_mode=NONE", options)
        self.total_D, self.max_D = sum(layout.feature_widths), max(layout.feature_widths)
        self.uuid = str(uuid.uuid4())

    @property
    def output_dtype(self) -> int:
        """As `SparseType.as_int()` gives it."""
        return SparseType.from_dtype(self._settings.output_dtype).as_int()

    @property
    def use_cpu(self) -> bool:
        return self._features.is_cpu

    @property
    def dims(self) -> tuple[int, ...]:
        """Each table's width."""
        return tuple(width for _, width in self._layout.shapes)

    @abc.abstractmethod
    def split_embedding_weights(self) -> list[Tensor]:
        """Return each table as a detached [rows, width] view of the storage."""

    @classmethod
    @abc.abstractmethod
    def _on_device(
        cls: type[Self], shapes: list[tuple[int, int]], device: torch.device, **options: Any
    ) -> Self:
        """Build tables of these shapes there."""

    @classmethod
    def from_embeddings(
        cls: type[Self], modules: Iterable[nn.EmbeddingBag | nn.Embedding], **options: Any
    ) -> Self:
        """Return one module with a feature for each of `modules`, and a copy of their weights.

        They are all `nn.EmbeddingBag` of mode "sum", all of mode "mean", or all `nn.Embedding`.
        Those that share a weight share a table. Their device and dtype carry over, unless
        `options`, the constructor's keyword arguments, give a `device` or `weights_precision`.
        """
        weights, feature_tables, pooling = _conversion.read(list(modules), Options(cls))
        options.setdefault("weights_precision", SparseType.from_dtype(weights[0].dtype))
        module = cls._on_device(
            [(weight.shape[0], weight.shape[1]) for weight in weights],
            torch.device(options.pop("device", weights[0].device)),
            feature_table_map=feature_tables,
            pooling_mode=pooling,
            **options,
        )
        for table, weight in zip(module.split_embedding_weights(), weights, strict=True):
            table.copy_(weight.detach())
        return module

    def to_embeddings(self, device: torch.device | str | None = None) -> nn.ModuleList:
        """Return an `nn.EmbeddingBag` per feature, or without pooling an `nn.Embedding`.

        They hold a copy of the tables, on `device` if it is given.
        """
        tables = [table.to(device, copy=True) for table in self.split_embedding_weights()]
        return _conversion.write(tables, self.feature_table_map, self.pooling_mode)

    def _batch(
        self,
        indices: Tensor,
        offsets: Tensor,
        sample_weights: Tensor | None,
        sizes: Sequence[Sequence[int]] | None,
    ) -> Batch:
        if sample_weights is not None:
            pooled = self.pooling_mode != PoolingMode.NONE
            sample_weights = sample_weights.float() if pooled else None
        modes = self._settings.pooling_mode, self._settings.bounds_mode
        if sizes is None:
            return Batch(indices, offsets, sample_weights, *modes)
        widths = self._layout.feature_widths
        counts = [len(per_rank) for per_rank in sizes]
        if len(counts) != len(widths) or not 0 < min(counts) == max(counts):
            Options(type(self)).invalid(
                f"batch_size_per_feature_per_rank must have a size per rank for each of the "
                f"{len(widths)} features, but its lists have the lengths {counts}"
            )
        flat = tuple(size for per_rank in sizes for size in per_rank)
        return Batch(indices, offsets, sample_weights, *modes, flat, widths)

    @staticmethod
    def _feature_flags(given: Tensor | None) -> Tensor | None:
        return given.int() if given is not None and given.dtype == torch.bool else given

    def _describe(self, values: dict[str, list[int]], device: torch.device) -> None:
        """Register buffers that only describe the layout."""
        self._descriptions = values
        for name, numbers in values.items():
            narrow = name == "D_offsets" or name.endswith("_placements")
            dtype = torch.int32 if narrow else torch.int64
            self.register_buffer(name, torch.tensor(numbers, dtype=dtype, device=device))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars:
            return
        # A moving average of all buffers rounds these too, which would make the file unloadable.
        for name, numbers in self._descriptions.items():
            buffer = destination[prefix + name]
            if type(buffer) is Tensor and not buffer.is_meta:
                exact = torch.tensor(numbers, dtype=buffer.dtype, device="cpu")
                destination[prefix + name] = exact.to(buffer.device, non_blocking=True)

    @abc.abstractmethod
    def _load(
        self, state_dict: dict[str, Any], prefix: str, assign: bool, load: Callable[[], None]
    ) -> None:
        """Load a checkpoint of these tables. `load` hands `state_dict` to torch."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        metadata, errors = rest[0], rest[-1]
        load = functools.partial(super()._load_from_state_dict, state_dict, prefix, *rest)
        try:
            check_layout(state_dict, prefix, self._layout)
            self._load(state_dict, prefix, metadata.get("assign_to_params_buffers", False), load)
        except MismatchError as error:
            errors.append(str(error))

    def extra_repr(self) -> str:
        return f"{self._layout.shapes}, {self.pooling_mode.name}"
