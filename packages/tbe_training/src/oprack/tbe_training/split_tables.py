"""Many embedding tables in one module, trained by an optimizer that is fused into backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._autograd import FusedLookup, Settings
from ._layout import Layout
from ._options import MODULE, check_other_options, choose, refuse, refuse_if_set
from ._storage import TableStorage
from .enums import (
    BoundsCheckMode,
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
)

Spec = tuple[int, int, EmbeddingLocation, ComputeDevice]

# In the order of `OptimizerKind` in csrc/optimizers.h.
_OPTIMIZERS = (EmbOptimType.EXACT_SGD, EmbOptimType.EXACT_ROWWISE_ADAGRAD)
_PLACES = {ComputeDevice.CPU: EmbeddingLocation.HOST, ComputeDevice.CUDA: EmbeddingLocation.DEVICE}


def _storage_device(
    specs: Sequence[Spec], device: torch.device | str | int | None
) -> tuple[torch.device, bool]:
    """Return where the tables go, and whether the specs ask for the CPU."""
    computes = set()
    for _, _, location, compute in specs:
        location = choose("location", location, EmbeddingLocation, _PLACES.values())
        compute = choose("compute device", compute, ComputeDevice, _PLACES)
        if location != _PLACES[compute]:
            raise ValueError(
                f"{MODULE}: ComputeDevice.{compute.name} needs "
                f"EmbeddingLocation.{_PLACES[compute].name}, not {location.name}"
            )
        computes.add(compute.name.lower())
    if len(computes) > 1:
        raise ValueError(f"{MODULE}: embedding_specs mixes CPU and CUDA tables")
    kind = computes.pop()
    if device is None:
        device = "meta" if torch.get_default_device().type == "meta" else kind
    device = torch.device(device)
    if device.type not in (kind, "meta"):
        raise ValueError(f"{MODULE}: device is {device}, but embedding_specs asks for {kind}")
    return device, kind == "cpu"


class SplitTableBatchedEmbeddingBagsCodegen(TableStorage):
    """Pooled lookups in many tables at once. Backward updates the rows that were looked up.

    The tables are not parameters, so give no `torch.optim` optimizer to them. They start at zero:
    call `init_embedding_weights_uniform`, or write through `split_embedding_weights()`.

    Args:
        embedding_specs: `(rows, width, location, compute device)` per table. All are either
            `(HOST, CPU)` or `(DEVICE, CUDA)`. Widths can be any, and can differ.
        feature_table_map: the table of each feature; by default, one feature per table.
        weights_precision: FP32.
        output_dtype: FP32, FP16 or BF16.
        optimizer: with g a row's gradient summed over the batch, EXACT_SGD does `w -= lr * g`,
            and EXACT_ROWWISE_ADAGRAD `s += mean(g²); w -= lr * g / (sqrt(s) + eps)`.
        pooling_mode: SUM or MEAN. An empty bag gives zeros.
        device: which GPU, or "meta".
        bounds_check_mode: what a bad id or offset does. FATAL raises, and waits for the GPU to
            know. The others read and train row 0 for a bad id and clamp bad offsets; WARNING also
            warns and counts in `bounds_check_warning`. The caller's tensors never change.

    FBGEMM's other options are accepted where they cannot change the result, and otherwise raise
    `NotImplementedError` with their name.
    """

    def __init__(
        self,
        embedding_specs: Sequence[Spec],
        feature_table_map: Sequence[int] | None = None,
        *,
        weights_precision: SparseType = SparseType.FP32,
        output_dtype: SparseType = SparseType.FP32,
        optimizer: EmbOptimType = EmbOptimType.EXACT_SGD,
        stochastic_rounding: bool = True,
        gradient_clipping: bool = False,
        max_gradient: float = 1.0,
        max_norm: float = 0.0,
        learning_rate: float = 0.01,
        eps: float = 1e-8,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE,
        eta: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: torch.device | str | int | None = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        table_names: Sequence[str] | None = None,
        optimizer_state_dtypes: dict[str, SparseType] | None = None,
        embedding_table_index_type: torch.dtype = torch.int64,
        embedding_table_offset_type: torch.dtype = torch.int64,
        **other_options: Any,
    ) -> None:
        check_other_options(other_options)
        refuse_if_set(
            gradient_clipping=gradient_clipping, max_norm=max_norm, weight_decay=weight_decay
        )
        choose("weight_decay_mode", weight_decay_mode, WeightDecayMode, list(WeightDecayMode)[:3])
        for dtype in (optimizer_state_dtypes or {}).values():
            choose("optimizer_state_dtypes", dtype, SparseType, [SparseType.FP32])
        precision = choose("weights_precision", weights_precision, SparseType, [SparseType.FP32])
        floats = [SparseType.FP32, SparseType.FP16, SparseType.BF16]
        output = choose("output_dtype", output_dtype, SparseType, floats)
        optimizer = choose("optimizer", optimizer, EmbOptimType, _OPTIMIZERS)
        pooling = choose("pooling_mode", pooling_mode, PoolingMode, list(PoolingMode)[:2])
        bounds = choose("bounds_check_mode", bounds_check_mode, BoundsCheckMode, [*BoundsCheckMode])
        bounds = BoundsCheckMode[bounds.name.removeprefix("V2_")]

        if feature_table_map is None:
            feature_table_map = range(len(embedding_specs))
        layout = Layout([spec[:2] for spec in embedding_specs], feature_table_map)
        has_state = optimizer == EmbOptimType.EXACT_ROWWISE_ADAGRAD
        super().__init__(layout, has_state, *_storage_device(embedding_specs, device))

        self.embedding_specs = list(embedding_specs)
        self.feature_table_map = layout.feature_tables
        self.weights_physical_offsets = layout.weight_starts[:-1]
        self.weights_precision = precision
        self.optimizer = optimizer
        self.pooling_mode = pooling
        self.bounds_check_mode = bounds
        self.table_names = table_names
        self._settings = Settings(
            layout.summary,
            int(pooling),
            int(bounds),
            _OPTIMIZERS.index(optimizer),
            output.as_dtype(),
        )
        self._learning_rate = float(learning_rate)
        self._eps = float(eps)
        self._derive()

    def _derive(self) -> None:
        super()._derive()
        # A `Hyperparameters` of csrc/optimizers.h.
        self._hyperparameters = torch.tensor(
            [self._learning_rate, self._eps], dtype=torch.float32, device=self.current_device
        )

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
        total_unique_indices: int | None = None,
        hash_zch_identities: Tensor | None = None,
        hash_zch_runtime_meta: Tensor | None = None,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> Tensor:
        """Return the pooled rows as [B, sum of the features' widths].

        Bag `f * B + b`, of feature f and sample b, is `indices[offsets[bag]:offsets[bag + 1]]`,
        so `offsets` has `features * B + 1` elements. Each of the two is int32 or int64, and is
        read as it is. `total_unique_indices` is an ignored hint; the other arguments must be None.
        """
        for name, value in (
            ("per_sample_weights", per_sample_weights),
            ("feature_requires_grad", feature_requires_grad),
            ("batch_size_per_feature_per_rank", batch_size_per_feature_per_rank),
            ("hash_zch_identities", hash_zch_identities),
            ("hash_zch_runtime_meta", hash_zch_runtime_meta),
            ("vbe_output", vbe_output),
            ("vbe_output_offsets", vbe_output_offsets),
        ):
            if value is not None:
                refuse(name)
        return FusedLookup.apply(  # type: ignore[no-untyped-call]
            self.placeholder_autograd_tensor,
            self._flat("weights"),
            self._flat("momentum1") if self._has_state else None,
            self._features,
            self._hyperparameters,
            self.bounds_check_warning,
            indices,
            offsets,
            self._settings,
        )

    def split_embedding_weights(self) -> list[Tensor]:
        """Return each table as a [rows, width] view of the storage."""
        shapes = self._layout.shapes
        parts = self._flat("weights").split([rows * width for rows, width in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        self._flat("weights").uniform_(min_val, max_val)

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """Return `{"sum": view of [rows]}` per table for rowwise Adagrad, and [] for SGD."""
        if not self._has_state:
            return []
        parts = self._flat("momentum1").split([rows for rows, _ in self._layout.shapes])
        return [{"sum": part} for part in parts]

    def split_optimizer_states(self) -> list[list[Tensor]]:
        return [list(state.values()) for state in self.get_optimizer_state()]

    def get_learning_rate(self) -> float:
        return self._learning_rate

    def set_learning_rate(self, lr: float) -> None:
        """Set the rate for later forwards, compiled and captured ones too, without waiting."""
        if lr != self._learning_rate:
            self._learning_rate = float(lr)
            self._hyperparameters[0].fill_(self._learning_rate)

    def extra_repr(self) -> str:
        return f"{self._layout.shapes}, {self.pooling_mode.name}, {self.optimizer.name}"
