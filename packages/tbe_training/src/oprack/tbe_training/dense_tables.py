"""Many embedding tables in one ordinary parameter."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ._arguments import ForwardOptions, Settings, Tables
from ._autograd import Training, lookup
from ._base import TableModule
from ._features import labels, starts
from ._layout import Layout
from ._optimizers import Hyperparameters
from ._options import FLOATS, Options
from .enums import BoundsCheckMode, EmbOptimType, PoolingMode, SparseType


class DenseTableBatchedEmbeddingBagsCodegen(TableModule):
    """Lookups in many tables at once, whose flat parameter `weights` gets a dense gradient.

    It suits small tables, trained by a `torch.optim` optimizer and replicated by DDP. The weights
    start from a standard normal distribution.

    Args:
        embedding_specs: `(rows, width)` per table.
        use_cpu: build on the CPU rather than on the current GPU.
        device: which device, or "meta"; it overrides `use_cpu`.

    The other arguments, and those of `forward`, are as in `SplitTableBatchedEmbeddingBagsCodegen`.
    """

    bounds_check_warning: Tensor

    def __init__(
        self,
        embedding_specs: Sequence[tuple[int, int]],
        feature_table_map: Sequence[int] | None = None,
        weights_precision: SparseType = SparseType.FP32,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        use_cpu: bool = False,
        output_dtype: SparseType = SparseType.FP32,
        use_mtia: bool = False,
        *,
        device: torch.device | str | int | None = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
    ) -> None:
        options = Options(type(self))
        options.refuse_if_set(use_mtia=use_mtia)
        layout = Layout(embedding_specs, feature_table_map, options)
        super().__init__(layout, pooling_mode)
        precision = options.choose("weights_precision", weights_precision, SparseType, FLOATS)
        output = options.choose("output_dtype", output_dtype, SparseType, FLOATS)
        if device is None:
            on_meta = torch.get_default_device().type == "meta"
            device = "meta" if on_meta else "cpu" if use_cpu else "cuda"

        self.embedding_specs = list(embedding_specs)
        self.weights_physical_offsets = starts(layout.sizes)
        self.bounds_check_mode = options.bounds_mode(bounds_check_mode)
        self.weights = nn.Parameter(
            torch.randn(sum(layout.sizes), dtype=precision.as_dtype(), device=device)
        )
        self._settings = Settings(
            layout.summary(),
            int(self.pooling_mode),
            int(self.bounds_check_mode),
            0,
            output.as_dtype(),
            "dense",
        )
        self._derive()

    @classmethod
    def _on_device(
        cls, shapes: list[tuple[int, int]], device: torch.device, **options: Any
    ) -> "DenseTableBatchedEmbeddingBagsCodegen":
        return cls(shapes, device=device, **options)

    @property
    def current_device(self) -> torch.device:
        return self.weights.device

    @property
    def weights_precision(self) -> SparseType:
        return SparseType.from_dtype(self.weights.dtype)

    def _derive(self) -> None:
        """Rebuild, on the weights' device, all that follows from the constructor's arguments."""
        device, layout = self.current_device, self._layout
        described = layout.descriptions()
        del described["rows_per_table"]
        described["weights_offsets"] = layout.per_feature(self.weights_physical_offsets)
        self._describe(described, device)
        count = torch.zeros(1, dtype=torch.int64, device=device)
        self.register_buffer("bounds_check_warning", count, persistent=False)
        self._features = layout.features(self.weights_physical_offsets, device)
        self._labels = labels(layout.feature_tables, None, device)
        floats = Hyperparameters(EmbOptimType.NONE).floats()
        self._hyperparameters = torch.tensor(floats, dtype=torch.float32, device=device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        count = self.bounds_check_warning
        self._derive()
        self.bounds_check_warning = count

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = self.get_buffer("D_offsets")
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if self.get_buffer("D_offsets") is not before:
            self._derive()
        return self

    def _load(
        self, state_dict: dict[str, Any], prefix: str, assign: bool, load: Callable[[], None]
    ) -> None:
        load()
        if assign:
            self._derive()

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
    ) -> Tensor:
        weights, settings = self.weights, self._settings
        return lookup(
            weights,
            Tables(weights, None, self._features, settings.layout, self._labels),
            self._batch(indices, offsets, per_sample_weights, batch_size_per_feature_per_rank),
            ForwardOptions(
                self._hyperparameters, self.bounds_check_warning, settings.output_dtype, True
            ),
            Training("dense", self._feature_flags(feature_requires_grad)),
        )

    def split_embedding_weights(self) -> list[Tensor]:
        parts = self.weights.detach().split(self._layout.sizes)
        return [part.view(shape) for part, shape in zip(parts, self._layout.shapes, strict=True)]

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        self.weights.detach().uniform_(min_val, max_val)
