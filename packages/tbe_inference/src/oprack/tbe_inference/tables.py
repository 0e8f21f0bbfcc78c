"""Many quantized embedding tables in one module, for serving."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]

from ._checkpoint import SavedTables, remapping_problem
from ._features import checked_feature_tables, checked_shapes
from ._layout import Layout, Table
from ._options import FLOATS, Options
from ._quantizing import store_rows
from ._runtime import fake, no_gradient
from ._runtime.torch_internals import is_exporting
from .enums import BoundsCheckMode, EmbeddingLocation, PoolingMode, SparseType
from .sizes import HEADER_BYTES, ROW_TYPES

Spec = tuple[str, int, int, SparseType, EmbeddingLocation]

_LOCATIONS = (EmbeddingLocation.HOST, EmbeddingLocation.DEVICE, EmbeddingLocation.MANAGED)
# These tune a cache or a layout, describe FP8 tables, or describe the tables to other tools.
_HINTS = frozenset(
    {
        "cache_algorithm",
        "cache_assoc",
        "cache_load_factor",
        "cache_reserved_memory",
        "cache_sets",
        "cacheline_alignment",
        "enforce_hbm",
        "feature_names_per_table",
        "fp8_exponent_bias",
        "fp8_exponent_bits",
        "indices_dtype",
        "uvm_host_mapped",
    }
)
_ONLY_WHEN_OFF = frozenset({"gather_uvm_cache_stats", "record_cache_metrics", "reverse_qparam"})


def _read_tables(
    specs: Sequence[Spec], remappings: Sequence[Tensor | None], options: Options
) -> list[Table]:
    shapes = checked_shapes([spec[1:3] for spec in specs], options)
    if len(remappings) != len(specs):
        options.invalid(f"index_remapping has {len(remappings)} entries for {len(specs)} tables")
    tables = []
    for number, (spec, (rows, width), ids) in enumerate(
        zip(specs, shapes, remappings, strict=True)
    ):
        row_type = options.choose("a table's type", spec[3], SparseType, ROW_TYPES)
        location = options.choose("location", spec[4], EmbeddingLocation, _LOCATIONS)
        if width * row_type.bit_rate() % 8:
            options.invalid(f"table {number}: {width} values of {row_type.name} are no whole bytes")
        if ids is not None and (ids.dim() != 1 or ids.dtype not in (torch.int32, torch.int64)):
            options.invalid(f"index_remapping[{number}] must be 1-D, and int32 or int64")
        managed = location == EmbeddingLocation.MANAGED
        tables.append(
            Table(spec[0], rows, width, row_type, managed, 0 if ids is None else len(ids))
        )
    return tables


def _placement(specs: Sequence[Spec], device: Any, options: Options) -> tuple[bool, torch.device]:
    """Whether the tables are for the CPU, and where they are built."""
    on_host = {spec[4] == EmbeddingLocation.HOST for spec in specs}
    if len(on_host) > 1:
        options.invalid("embedding_specs mixes HOST tables with those of a GPU")
    on_cpu = on_host.pop()
    kind = "cpu" if on_cpu else "cuda"
    if device is None:
        device = "meta" if torch.get_default_device().type == "meta" else kind
    device = torch.device(device)
    if device.type not in (kind, "meta"):
        options.invalid(f"device is {device}, but embedding_specs asks for {kind}")
    return on_cpu, device


def _is_built_by_torchrec(module: nn.Module) -> bool:
    """TorchRec saves the tables itself, under its own keys, and has no way to say so."""
    frame = inspect.currentframe()
    while frame and (frame.f_globals is globals() or frame.f_locals.get("self") is module):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith("torchrec.")


class IntNBitTableBatchedEmbeddingBagsCodegen(SavedTables):
    """Lookups in many quantized tables at once, without gradients.

    The tables come from `weight_lists`, `assign_embedding_weights`, `load_state_dict` or
    `from_trained`. `initialize_weights` makes them zeros.

    Args:
        embedding_specs: `(name, rows, width, type, location)` per table. The type is FP32, FP16,
            INT8, INT4 or INT2, and a row must fill whole bytes. Either all locations are HOST, or
            each is DEVICE or MANAGED. A MANAGED table is in pinned host memory.
        feature_table_map: the table of each feature; by default, one feature per table.
        index_remapping: per table, None or each id's row. A row of -1 reads as zeros.
        pooling_mode: SUM or MEAN, where an empty bag gives zeros, or NONE.
        device: which GPU, or "meta".
        bounds_check_mode: what a bad id or offset does, as in the tables for training.
        weight_lists: as `assign_embedding_weights` takes them.
        pruning_hash_load_factor, use_array_for_index_remapping: are ignored.
        output_dtype: FP32, FP16 or BF16.
        row_alignment: the power of two to which a row's bytes are padded; by default 1 on the CPU
            and 16 on a GPU.

    FBGEMM's other options are accepted where they cannot change the result, and otherwise raise
    `NotImplementedError` with their name.
    """

    def __init__(
        self,
        embedding_specs: Sequence[Spec],
        feature_table_map: Sequence[int] | None = None,
        index_remapping: Sequence[Tensor | None] | None = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: torch.device | str | int | None = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        weight_lists: Sequence[tuple[Tensor, Tensor | None]] | None = None,
        pruning_hash_load_factor: float = 0.5,
        use_array_for_index_remapping: bool = True,
        output_dtype: SparseType = SparseType.FP16,
        *,
        row_alignment: int | None = None,
        scale_bias_size_in_bytes: int = 4,
        **other_options: Any,
    ) -> None:
        options = Options(type(self))
        options.check_others(other_options, _HINTS, _ONLY_WHEN_OFF)
        if scale_bias_size_in_bytes != HEADER_BYTES:
            options.refuse(f"scale_bias_size_in_bytes={scale_bias_size_in_bytes}", "4")
        given = index_remapping or [None] * len(embedding_specs)
        tables = _read_tables(embedding_specs, given, options)
        on_cpu, device = _placement(embedding_specs, device, options)
        if row_alignment is None:
            row_alignment = 1 if on_cpu else 16
        if row_alignment < 1 or row_alignment.bit_count() != 1:
            options.invalid(f"row_alignment must be a power of two, but is {row_alignment}")
        feature_tables = checked_feature_tables(feature_table_map, len(tables), options)
        layout = Layout(tables, feature_tables, row_alignment, on_cpu)
        pooling = options.choose("pooling_mode", pooling_mode, PoolingMode)
        if pooling == PoolingMode.NONE and len(widths := {table.width for table in tables}) > 1:
            options.invalid(f"pooling_mode=NONE needs tables of one width, but they have {widths}")
        remappings = [ids.cpu() for ids in given if ids is not None]
        joined = torch.cat([torch.empty(0, dtype=torch.int32, device="cpu"), *remappings])
        if problem := remapping_problem(layout, joined):
            options.invalid(f"index_remapping {problem}")

        super().__init__(layout, joined.int(), device, not _is_built_by_torchrec(self))
        self.feature_table_map, self.row_alignment = feature_tables, row_alignment
        self.total_D = sum(table.width for table in layout.features())
        self.pooling_mode = int(pooling)
        self.bounds_check_mode_int = int(options.bounds_mode(bounds_check_mode))
        self.output_dtype = options.choose(
            "output_dtype", output_dtype, SparseType, FLOATS
        ).as_int()
        if weight_lists is not None:
            self.assign_embedding_weights(weight_lists)

    @classmethod
    def from_trained(
        cls,
        module: nn.Module,
        weights_type: SparseType | Sequence[SparseType] = SparseType.INT8,
        **options: Any,
    ) -> "IntNBitTableBatchedEmbeddingBagsCodegen":
        """Quantize a table module of `oprack.tbe_training`, to one type or to one for each table.

        Its features, pooling, names, device, locations and output dtype carry over, unless
        `options`, the constructor's keyword arguments, say otherwise. Rows are quantized a few at a
        time, so no second float copy is made.
        """
        trained: Any = module
        tables = trained.split_embedding_weights()
        types = weights_type if isinstance(weights_type, Sequence) else [weights_type] * len(tables)
        if len(types) != len(tables):
            Options(cls).invalid(f"weights_type has {len(types)} entries for {len(tables)} tables")
        device = torch.device(options.pop("device", tables[0].device))
        names = getattr(module, "table_names", None) or [""] * len(tables)
        locations = [EmbeddingLocation.HOST if device.type == "cpu" else EmbeddingLocation.DEVICE]
        locations *= len(tables)
        for number, spec in enumerate(getattr(module, "embedding_specs", ())):
            if device.type != "cpu" and EmbeddingLocation.MANAGED in spec[2:3]:
                locations[number] = EmbeddingLocation.MANAGED
        specs = [
            (name, len(table), table.shape[1], row_type, location)
            for name, table, row_type, location in zip(names, tables, types, locations, strict=True)
        ]
        options.setdefault("feature_table_map", trained.feature_table_map)
        options.setdefault("pooling_mode", trained.pooling_mode)
        options.setdefault("output_dtype", SparseType.from_int(trained.output_dtype))
        options.setdefault("bounds_check_mode", trained.bounds_check_mode)
        quantized = cls(specs, device=device, **options)
        quantized.initialize_weights()
        for number, views in enumerate(quantized.split_embedding_weights()):
            try:
                store_rows(tables[number], quantized.embedding_specs[number][3], *views)
            except OverflowError:
                Options(cls).invalid(f"table {number} exceeds fp16's range, so it must stay FP32")
        return quantized

    def assign_embedding_weights(
        self, q_weight_list: Sequence[tuple[Tensor, Tensor | None]]
    ) -> None:
        """Copy in a pair of uint8 tensors for each table, as `split_embedding_weights` gives them.

        They are the values' bytes, and [rows, 4] bytes of scale and bias, or for floats None. If
        any does not fit, nothing changes.
        """
        options, extents = Options(type(self)), self._layout.place()[0]
        if len(q_weight_list) != len(extents):
            options.invalid(f"there are weights for {len(q_weight_list)} of {len(extents)} tables")
        for number, (pair, extent) in enumerate(zip(q_weight_list, extents, strict=True)):
            found = [part if part is None else (part.dtype, list(part.shape)) for part in pair]
            sizes = extent.value_bytes, extent.header_bytes
            wanted = [(torch.uint8, [extent.rows, size]) if size else None for size in sizes]
            if found != wanted:
                options.invalid(f"table {number} needs {wanted}, but is given {found}")
        self.initialize_weights()
        for views, pair in zip(self.split_embedding_weights(), q_weight_list, strict=True):
            for view, part in zip(views, pair, strict=True):
                if view is not None and part is not None:
                    view.copy_(part)

    def move_to_device_with_cache(self, device: torch.device, cache_load_factor: float) -> None:
        """Move all tables. On a GPU, a factor of 1 makes them DEVICE, and one of 0 MANAGED."""
        device = torch.device(device)
        if device.type == "cuda" and cache_load_factor not in (0, 1):
            Options(type(self)).refuse(f"cache_load_factor={cache_load_factor}", "0 or 1")
        tables = [table._replace(managed=cache_load_factor == 0) for table in self._layout.tables]
        self._move(device, dataclasses.replace(self._layout, tables=tables))

    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Return [B, sum of the features' widths], or without pooling [len(indices), width].

        Args:
            indices, offsets: bag `f * B + b`, of feature f and sample b, is
                `indices[offsets[bag]:offsets[bag + 1]]`. Each is int32 or int64.
            per_sample_weights: a factor per id. Pooling NONE ignores it.
        """
        return self._forward_impl(indices, offsets, per_sample_weights)

    def _forward_impl(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """TorchRec's subclass calls this."""
        weights = self._near_weights()
        if self.pooling_mode == 2:  # NONE
            per_sample_weights = None
        # Under torch.fx these are proxies, which have no device yet.
        if isinstance(indices, Tensor) and indices.device != weights.device:
            indices, offsets = indices.to(weights.device), offsets.to(weights.device)
            if per_sample_weights is not None:
                per_sample_weights = per_sample_weights.to(weights.device)
        pinned, remappings, features, formats, labels, bad_count = self._other_tensors()
        arguments = (
            weights,
            pinned,
            remappings,
            features,
            formats,
            labels,
            self._summary,
            indices,
            offsets,
            per_sample_weights,
            self.pooling_mode,
            self.bounds_check_mode_int,
            self.output_dtype,
        )
        if not is_scripting():  # noqa: SIM102 (TorchScript skips only a whole `if`.)
            if is_exporting():
                return torch.ops.oprack._int_nbit_lookup(*arguments)
        return torch.ops.oprack._int_nbit_forward(*arguments, bad_count)

    def extra_repr(self) -> str:
        tables = [f"{each.rows}x{each.width} {each.row_type.name}" for each in self._layout.tables]
        return ", ".join([*tables, PoolingMode(self.pooling_mode).name])


@fake("_int_nbit_forward")
@fake("_int_nbit_lookup")
def _output(*arguments: Any) -> Tensor:
    features, _, _, layout, indices, offsets, _, pooling_mode, _, output_dtype = arguments[3:13]
    total_width, max_width = layout[3:5]
    pooled = ((offsets.shape[0] - 1) // features.shape[0], total_width)
    shape = (indices.shape[0], max_width) if pooling_mode == PoolingMode.NONE else pooled
    return indices.new_empty(shape, dtype=SparseType.from_int(output_dtype).as_dtype())


for _name in ("_int_nbit_forward", "_int_nbit_lookup"):
    no_gradient(_name, "quantized tables are for serving, so use torch.no_grad()")
