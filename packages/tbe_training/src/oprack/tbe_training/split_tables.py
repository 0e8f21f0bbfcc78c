"""Many embedding tables in one module, trained by an optimizer that is fused into backward."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ._arguments import ForwardOptions, OptimizerArguments, Settings, Tables
from ._autograd import Training, lookup
from ._cache import CacheStatistics
from ._cache_layout import read_cache_options
from ._features import labels
from ._fused import FusedOptimizer
from ._layout import Layout
from ._optimizers import OPTIMIZERS, Hyperparameters, OptimizerArgs, check_finite
from ._options import FLOATS, Options
from ._other_options import HINTS, ONLY_WHEN_OFF
from ._runtime.torch_internals import is_exporting
from ._shared_output import place_blocks
from ._state import OptimizerState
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

_LOCATIONS = {
    ComputeDevice.CPU: [EmbeddingLocation.HOST],
    ComputeDevice.CUDA: [
        EmbeddingLocation.DEVICE,
        EmbeddingLocation.MANAGED,
        EmbeddingLocation.MANAGED_CACHING,
    ],
}
_CHANGEABLE = ("lr", "eps", "beta1", "beta2", "weight_decay")


def _placement(
    specs: Sequence[Spec], device: torch.device | str | int | None, options: Options
) -> tuple[list[EmbeddingLocation], torch.device]:
    known = [location for locations in _LOCATIONS.values() for location in locations]
    locations, computes = [], set()
    for _, _, location, compute in specs:
        locations.append(options.choose("location", location, EmbeddingLocation, known))
        compute = options.choose("compute device", compute, ComputeDevice, _LOCATIONS)
        if locations[-1] not in _LOCATIONS[compute]:
            needed = " or ".join(choice.name for choice in _LOCATIONS[compute])
            options.invalid(
                f"ComputeDevice.{compute.name} needs EmbeddingLocation.{needed}, "
                f"not {locations[-1].name}"
            )
        computes.add(compute.name.lower())
    if len(computes) > 1:
        options.invalid("embedding_specs mixes CPU and CUDA tables")
    kind = computes.pop()
    if device is None:
        device = "meta" if torch.get_default_device().type == "meta" else kind
    device = torch.device(device)
    if device.type not in (kind, "meta"):
        options.invalid(f"device is {device}, but embedding_specs asks for {kind}")
    return locations, device


class SplitTableBatchedEmbeddingBagsCodegen(OptimizerState):
    """Lookups in many tables at once. Backward updates the rows that were looked up.

    The tables are not parameters, so give no `torch.optim` optimizer to them. They start at zero:
    call `init_embedding_weights_uniform`, or write through `split_embedding_weights()`.

    Args:
        embedding_specs: `(rows, width, location, compute device)` per table. Either all are
            `(HOST, CPU)`, or each is on CUDA, as DEVICE, MANAGED or MANAGED_CACHING. The last two
            are in pinned host memory, and the last has a cache on the GPU. Widths can be any, and
            with pooling they can differ.
        feature_table_map: the table of each feature; by default, one feature per table.
        weights_precision, output_dtype: FP32, FP16 or BF16.
        optimizer: applied once per backward to each row that was looked up, with the row's
            gradient summed over the batch. The manual has the formulas. With NONE the
            tables are one parameter, [all rows, width], that gets a sparse gradient.
        stochastic_rounding: store 16-bit weights without bias, so that small steps add up. The
            noise is seeded by `torch.manual_seed`, as it stands when the module is built.
        gradient_clipping: clamp the output's gradient to ±`max_gradient`, element by element.
        max_norm: if positive, rowwise Adagrad scales each updated row down to this norm.
        pooling_mode: SUM or MEAN, where an empty bag gives zeros, or NONE.
        device: which GPU, or "meta".
        bounds_check_mode: what a bad id or offset does. FATAL raises, and waits for the GPU to
            know. In the others a bad id reads zeros and trains nothing, and bad offsets are
            clamped; WARNING also warns and counts in `bounds_check_warning`. The id -1 is padding,
            and is skipped silently in every mode. The caller's tensors never change.
        table_names: what warnings and errors call the tables.
        cache_load_factor: the share of the MANAGED_CACHING tables' rows that the cache holds.
        cache_sets: if positive, the cache holds 32 times so many rows instead.
        cache_reserved_memory: bytes of GPU memory that the cache leaves free, by shrinking.
        cache_algorithm, cache_precision: if given, LRU and the `weights_precision`.

    FBGEMM's other options are accepted where they cannot change the result, and otherwise raise
    `NotImplementedError` with their name.

    Attributes:
        step: how many forwards have run outside compiled code and CUDA graph replays.
    """

    step = 0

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
        prefetch_pipeline: bool = False,
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_reserved_memory: float = 0.0,
        cache_algorithm: Any = None,
        cache_precision: SparseType | None = None,
        **other_options: Any,
    ) -> None:
        options = Options(type(self))
        options.check_others(other_options, HINTS, ONLY_WHEN_OFF)
        for dtype in (optimizer_state_dtypes or {}).values():
            options.choose("optimizer_state_dtypes", dtype, SparseType, [SparseType.FP32])
        precision = options.choose("weights_precision", weights_precision, SparseType, FLOATS)
        output = options.choose("output_dtype", output_dtype, SparseType, FLOATS)
        optimizer = options.choose("optimizer", optimizer, EmbOptimType, OPTIMIZERS)
        decay_modes = [WeightDecayMode.NONE, WeightDecayMode.L2, WeightDecayMode.DECOUPLE]
        values = Hyperparameters(
            optimizer,
            lr=float(learning_rate),
            eps=float(eps),
            beta1=float(beta1),
            beta2=float(beta2),
            momentum=float(momentum),
            eta=float(eta),
            weight_decay=float(weight_decay),
            weight_decay_mode=options.choose(
                "weight_decay_mode", weight_decay_mode, WeightDecayMode, decay_modes
            ),
            max_norm=float(max_norm),
            max_gradient=float(max_gradient) if gradient_clipping else None,
        )
        values.check(options)
        layout = Layout([spec[:2] for spec in embedding_specs], feature_table_map, options)
        locations, device = _placement(embedding_specs, device, options)
        fused = optimizer != EmbOptimType.NONE
        if not fused:
            layout.require_one_width("optimizer=NONE", options)
            for location in set(locations) - {EmbeddingLocation.DEVICE, EmbeddingLocation.HOST}:
                options.refuse(f"location={location.name} with optimizer=NONE", "DEVICE")
        caching = EmbeddingLocation.MANAGED_CACHING
        cache_options = read_cache_options(
            {table: rows for table, rows in enumerate(layout.rows) if locations[table] == caching},
            precision,
            options,
            cache_algorithm=cache_algorithm,
            cache_load_factor=cache_load_factor,
            cache_sets=cache_sets,
            cache_reserved_memory=cache_reserved_memory,
            cache_precision=cache_precision,
        )
        super().__init__(
            layout,
            pooling_mode,
            locations,
            device,
            precision.as_dtype(),
            OPTIMIZERS[optimizer],
            bool(stochastic_rounding) and fused,
            cache_options,
        )
        if not fused:
            table = self._flat("weights").view(sum(layout.rows), self.max_D)
            setattr(self, f"weights_{self._place}", nn.Parameter(table))

        self.embedding_specs = list(embedding_specs)
        self.optimizer = optimizer
        self.bounds_check_mode = options.bounds_mode(bounds_check_mode)
        self.table_names = table_names
        self.prefetch_pipeline = prefetch_pipeline
        self._values = values
        self._settings = Settings(
            layout.summary(),
            int(self.pooling_mode),
            int(self.bounds_check_mode),
            OPTIMIZERS[optimizer].number,
            output.as_dtype(),
            "fused" if fused else "sparse",
        )
        self._attach_optimizer()
        self._derive()

    @classmethod
    def _on_device(
        cls, shapes: list[tuple[int, int]], device: torch.device, **options: Any
    ) -> "SplitTableBatchedEmbeddingBagsCodegen":
        compute = ComputeDevice.CUDA if device.type == "cuda" else ComputeDevice.CPU
        location = options.pop("location", _LOCATIONS[compute][0])
        return cls([(*shape, location, compute) for shape in shapes], device=device, **options)

    def _attach_optimizer(self) -> None:
        self._fused = FusedOptimizer(self) if self._settings.backward == "fused" else None
        self._handle = self._fused.handle if self._fused else None

    def _derive(self) -> None:
        super()._derive()
        self._labels = labels(self._layout.feature_tables, self.table_names, self.current_device)
        # The names of each family's buffers, on the device and in pinned memory.
        self._buffer_names = dict.fromkeys(("momentum1", "momentum2"), ("", ""))
        for family in self._per_row:
            pinned = "uvm" in self._arrangement(family).places
            self._buffer_names[family] = f"{family}_{self._place}", f"{family}_uvm" * pinned
        self._hyperparameters = torch.tensor(
            self._values.floats(), dtype=torch.float32, device=self.current_device
        )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_fused": None, "_handle": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_values" not in state:
            state = _upgraded(state)
        super().__setstate__(state)
        self._attach_optimizer()

    # These two read the buffers directly, which takes a fraction of the time of `getattr`.

    def _tables(self) -> Tables:
        buffers, (name, managed) = self._buffers, self._buffer_names["weights"]
        weights = buffers[name] if name in buffers else self._parameters[name]
        assert weights is not None
        pinned = buffers.get(managed) if self._cache is None else self._cache.stored["weights"]
        return Tables(weights, pinned, self._features, self._settings.layout, self._labels)

    def _optimizer_arguments(self, dtype: torch.dtype) -> OptimizerArguments:
        buffers, names = self._buffers, self._buffer_names
        if self._cache is not None:
            buffers = buffers | {f"{name}_uvm": each for name, each in self._cache.stored.items()}
        first, managed_first = names["momentum1"]
        second, managed_second = names["momentum2"]
        return OptimizerArguments(
            self._settings.optimizer,
            buffers.get(first),
            buffers.get(managed_first),
            buffers.get(second),
            buffers.get(managed_second),
            buffers.get("iter"),
            buffers["rounding_state"]
            if self.stochastic_rounding and dtype != torch.float32
            else None,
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
        """Return [B, sum of the features' widths], or without pooling [len(indices), width].

        Args:
            indices, offsets: bag `f * B + b`, of feature f and sample b, is
                `indices[offsets[bag]:offsets[bag + 1]]`, so `offsets` has `features * B + 1`
                elements. Each of the two is int32 or int64, and is read as it is.
            per_sample_weights: a factor per id, which can take a gradient. Pooling NONE ignores it.
            feature_requires_grad: per feature, 0 to give its sample weights a gradient of zero.
            batch_size_per_feature_per_rank: `[feature][rank]`, for a variable batch. Bags are then
                ordered by feature, then rank. The output is flat: a [size, width] block for each
                feature of rank 0, then for each of rank 1, and so on.
            total_unique_indices: for optimizer NONE, at least the number of distinct rows in the
                batch. It sizes the sparse gradient, which otherwise has a row per id.
            vbe_output, vbe_output_offsets: a flat buffer to write a variable batch's blocks into,
                and their starts as `[rank][feature]`. It is returned, with its other values kept.
            hash_zch_identities, hash_zch_runtime_meta: must be None.
        """
        if hash_zch_identities is not None or hash_zch_runtime_meta is not None:
            Options(type(self)).refuse("passing hash_zch_identities or hash_zch_runtime_meta")
        sizes = batch_size_per_feature_per_rank
        batch = self._batch(indices, offsets, per_sample_weights, sizes)
        if vbe_output is not None or vbe_output_offsets is not None:
            self._check_shared_output(vbe_output, vbe_output_offsets, sizes)
        tables, settings = self._tables(), self._settings
        wanted = self._feature_flags(feature_requires_grad)
        parameter: Any = tables.weights
        if settings.backward == "fused":
            # FSDP and DataParallel may have put a plain attribute in the parameter's place.
            name, parameters = "placeholder_autograd_tensor", self._parameters
            parameter = parameters[name] if name in parameters else getattr(self, name)
            if torch.compiler.is_compiling():
                has_cache = self._cache is not None
                if has_cache and is_exporting():
                    Options(type(self)).refuse("exporting MANAGED_CACHING tables", "MANAGED")
                training = Training("fused", wanted, handle=self._handle, has_cache=has_cache)
            else:
                state = self._optimizer_arguments(tables.weights.dtype)
                cache = self._cache and self._checked_cache()
                training = Training("fused", wanted, None, state, self._fused, cache)
        else:
            training = Training("sparse", wanted, total_unique_indices)
        bad_count: Any = self._buffers["bounds_check_warning"]
        options = ForwardOptions(self._hyperparameters, bad_count, settings.output_dtype, False)
        if not torch.compiler.is_compiling():
            vars(self)["step"] = self.step + 1  # A module's `setattr` is slow.
        output = lookup(parameter, tables, batch, options, training)
        if vbe_output is None or vbe_output_offsets is None:
            return output
        return place_blocks(vbe_output, output, vbe_output_offsets, batch)

    def _check_shared_output(
        self, buffer: Tensor | None, starts: Tensor | None, sizes: list[list[int]] | None
    ) -> None:
        if buffer is None or starts is None or sizes is None:
            Options(type(self)).invalid(
                "vbe_output, vbe_output_offsets and batch_size_per_feature_per_rank go together"
            )
        if starts.shape != (len(sizes[0]), len(sizes)):
            Options(type(self)).invalid(
                f"vbe_output_offsets must have shape {[len(sizes[0]), len(sizes)]}, of ranks and "
                f"features, but has {list(starts.shape)}"
            )

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        for buffer in self._family("weights").buffers.values():
            buffer.detach().uniform_(min_val, max_val)

    @property
    def optimizer_args(self) -> OptimizerArgs:
        """The optimizer's current settings, without the learning rate."""
        values = dataclasses.asdict(self._values)
        values |= {
            "stochastic_rounding": self.stochastic_rounding,
            "gradient_clipping": values["max_gradient"] is not None,
            "max_gradient": 1.0 if values["max_gradient"] is None else values["max_gradient"],
            "weight_decay_mode": int(values["weight_decay_mode"]),
        }
        return OptimizerArgs._make(values[name] for name in OptimizerArgs._fields)

    def get_learning_rate(self) -> float:
        return self._values.lr

    def set_learning_rate(self, lr: float) -> None:
        """Set the rate for later forwards, compiled and captured ones too, without waiting."""
        self._refuse_capture()
        if lr != self._values.lr:
            check_finite("learning_rate", lr, Options(type(self)))
            self._set_values(dataclasses.replace(self._values, lr=float(lr)))

    def update_hyper_parameters(self, params_dict: Mapping[str, float]) -> None:
        """As `set_learning_rate`, for any of "lr", "eps", "beta1", "beta2" and "weight_decay"."""
        self._refuse_capture()
        options = Options(type(self))
        for name in params_dict.keys() - set(_CHANGEABLE):
            options.refuse(f"changing {name!r}", " or ".join(_CHANGEABLE))
        changes: dict[str, Any] = {name: float(value) for name, value in params_dict.items()}
        values = dataclasses.replace(self._values, **changes)
        values.check(options)
        self._set_values(values)

    def _refuse_capture(self) -> None:
        if self._hyperparameters.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"{type(self).__name__}: a CUDA graph would keep this value for good; set "
                "hyperparameters between its replays"
            )

    def _set_values(self, values: Hyperparameters) -> None:
        for i, (old, new) in enumerate(zip(self._values.floats(), values.floats(), strict=True)):
            if new != old:
                self._hyperparameters[i].fill_(new)
        self._values = values

    def reset_embedding_weight_momentum(
        self,
        pruned_indices: Tensor,
        pruned_indices_offsets: Tensor,
        logical_table_ids: Tensor,
        buffer_ids: Tensor,
    ) -> None:
        """Zero the weights and optimizer state of some rows. This waits for the GPU.

        For each i, the rows are those of table `logical_table_ids[i]` that bag `buffer_ids[i]`
        of `pruned_indices` and `pruned_indices_offsets` names.
        """
        options, bounds = Options(type(self)), pruned_indices_offsets.tolist()
        chosen = []
        for table, bag in zip(logical_table_ids.tolist(), buffer_ids.tolist(), strict=True):
            if not 0 <= table < len(self._layout.rows):
                options.invalid(f"logical_table_ids holds {table}, which is no table")
            if not (
                0 <= bag < len(bounds) - 1
                and 0 <= bounds[bag] <= bounds[bag + 1] <= len(pruned_indices)
            ):
                options.invalid(f"buffer_ids holds {bag}, which is no range of pruned_indices")
            rows = pruned_indices[bounds[bag] : bounds[bag + 1]].to(
                self.current_device, torch.int64
            )
            if len(bad := rows[(rows < 0) | (rows >= self._layout.rows[table])]):
                options.invalid(f"pruned_indices holds {int(bad[0])}, outside table {table}")
            chosen.append((table, rows))
        for family in self._per_row:
            views = self._split(family)
            for table, rows in chosen:
                views[table].index_fill_(0, rows, 0)

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: torch.Stream | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
        hash_zch_identities: Tensor | None = None,
        hash_zch_runtime_meta: Tensor | None = None,
    ) -> None:
        """Load a coming batch's rows into the cache, on the current stream, without waiting.

        It changes no result, whichever batch comes next. The streams are ordered as needed, so
        `forward_stream` is ignored. It does nothing without a cache, in compiled code, and once the
        module is in a CUDA graph.
        """
        if hash_zch_identities is not None or hash_zch_runtime_meta is not None:
            Options(type(self)).refuse("passing hash_zch_identities or hash_zch_runtime_meta")
        if self._cache is not None and not torch.compiler.is_compiling():
            batch = self._batch(indices, offsets, None, batch_size_per_feature_per_rank)
            self._cache.prefetch(self._tables(), batch)

    def flush(self) -> None:
        """Write the cache's changed rows back. Only code that reads by address needs this."""
        if self._cache is not None:
            self._cache.flush(evicts=False)

    def reset_cache_states(self) -> None:
        """Flush the cache and empty it. Code that writes by address calls this first."""
        if self._cache is not None:
            self._cache.flush(evicts=True)

    def cache_statistics(self, reset: bool = False) -> CacheStatistics:
        """Count since the module was built, moved or `reset`. This waits for the GPU."""
        return CacheStatistics() if self._cache is None else self._cache.statistics(reset)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.optimizer.name}"


def _upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a module that 0.1.0 pickled, as they are now."""
    fresh = SplitTableBatchedEmbeddingBagsCodegen(
        state["embedding_specs"],
        state["feature_table_map"],
        output_dtype=SparseType.from_dtype(state["_settings"].output_dtype),
        optimizer=state["optimizer"],
        learning_rate=state["_learning_rate"],
        eps=state["_eps"],
        pooling_mode=state["pooling_mode"],
        bounds_check_mode=state["bounds_check_mode"],
        device="meta",
    )
    outdated = {"_layout", "_settings", "_has_state", "_sizes", "_learning_rate", "_eps"}
    seed = state["_buffers"]["bounds_check_warning"].new_full((1,), fresh._seed)
    kept = {name: value for name, value in state.items() if name not in outdated}
    buffers = {**state["_buffers"], "rounding_state": seed}
    ordered = {name: buffers[name] for name in fresh._buffers if name in buffers}
    return vars(fresh) | kept | {"_buffers": ordered | buffers}
