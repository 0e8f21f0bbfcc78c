"""The modules under `fbgemm_gpu`. They only give names to what is defined elsewhere."""

import functools
import importlib
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import _enums
from ._discovery import MissingWheelError, load
from ._missing import lacks, placeholder


def _from(source: str, names: str) -> dict[str, str]:
    """`source` is an op wheel's feature, or with a leading dot a module of this package."""
    return dict.fromkeys(names.split(), source)


_TYPES = _from("tbe_training", "EmbOptimType OptimType SparseType")
_MODES = _from("tbe_training", "BoundsCheckMode ComputeDevice EmbeddingLocation PoolingMode")
_SPLIT = {"SplitState": "tbe_training"}
_DECAY = _from("tbe_training", "WeightDecayMode") | _from(
    "._missing",
    "CounterBasedRegularizationDefinition CowClipDefinition GlobalWeightDecayDefinition",
)
_CACHE = _from("._settings", "CacheAlgorithm MultiPassPrefetchConfig")
_REPORTING = _from("._missing", "TBEStatsReporterConfig")
_KEY_VALUE = _from("._missing", "EvictionPolicy KVZCHParams") | _from(
    "._settings",
    "BackendType EnrichmentPolicy EnrichmentResponseFormat EnrichmentType KVZCHTBEConfig",
)
_SSD = (
    _KEY_VALUE | _from("._settings", "ASSOC") | _from("._missing", "SSDTableBatchedEmbeddingBags")
)
_OPTIONS = _TYPES | _MODES | _CACHE
_TRAINING = {
    **_OPTIONS,
    **_SPLIT,
    **_DECAY,
    **_REPORTING,
    **_from("._settings", "RESParams"),
    "DenseTableBatchedEmbeddingBagsCodegen": "tbe_training",
    "SplitTableBatchedEmbeddingBagsCodegen": "tbe_training",
    "apply_split_helper": "tbe_training",
}
_QUANTIZED = _from(
    "tbe_inference",
    "IntNBitTableBatchedEmbeddingBagsCodegen rounded_row_size_in_bytes unpadded_row_size_in_bytes",
)
_INFERENCE = _OPTIONS | _QUANTIZED
_COMMS = _from("rowwise_quantize", "QuantizationContext QuantizedCommCodec")
_SILU = _from("moe_gather", "silu_mul silu_mul_quant")
_SHUFFLING = _from("moe_gather", "combine_shuffling split_shuffling")
_GATHER_SCATTER = _from(
    "moe_gather",
    "gather_scale_dense_tokens gather_scale_quant_dense_tokens scatter_add_dense_tokens "
    "scatter_add_padded_tokens",
)

# For each module, the source of each of its names. The parents of these exist too.
MODULES = {
    "experimental.gemm.triton_gemm.fp8_gemm": {
        **_from("cutlass_quantize", "quantize_fp8_block quantize_fp8_group"),
        "quantize_fp8_row": "._missing",
    },
    "experimental.gen_ai.moe": {
        **_SILU,
        **_SHUFFLING,
        **_GATHER_SCATTER,
        "index_shuffling": "moe_gather",
    },
    "experimental.gen_ai.moe.activation": _SILU,
    "experimental.gen_ai.moe.gather_scatter": _GATHER_SCATTER,
    "experimental.gen_ai.moe.shuffling": _SHUFFLING,
    "experimental.gen_ai.quantize": {
        **_from("cutlass_quantize", "int4_row_quantize int4_row_quantize_zp pack_int4"),
        "quantize_int4_preshuffle": "._missing",
    },
    "permute_pooled_embedding_modules": {"PermutePooledEmbeddings": "._permute"},
    "permute_pooled_embedding_modules_split": {"PermutePooledEmbeddingsSplit": "._permute"},
    "quantize_comm": _COMMS,
    "quantize_utils": _from(
        "rowwise_quantize", "RoundingMode fp32_to_mx4 mx4_to_float mx4_to_fp32"
    ),
    "runtime_monitor": _REPORTING,
    "sparse_ops": {},
    "split_embedding_configs": _TYPES,
    "split_embedding_utils": {"get_table_batched_offsets_from_dense": "._batches"},
    "split_table_batched_embeddings_ops": _TRAINING | _INFERENCE,
    "split_table_batched_embeddings_ops_common": _MODES | _SPLIT | _CACHE | _KEY_VALUE,
    "split_table_batched_embeddings_ops_inference": _INFERENCE,
    "split_table_batched_embeddings_ops_training": _TRAINING,
    "tbe.cache": _CACHE,
    "tbe.cache.cache_config": _CACHE,
    "tbe.cache.kv_embedding_ops_inference": {"KVEmbeddingInference": "._missing"},
    "tbe.config": _MODES | _SPLIT | _DECAY,
    "tbe.config.embedding_config": _MODES | _SPLIT,
    "tbe.config.optimizer_config": _DECAY,
    "tbe.monitoring": _REPORTING,
    "tbe.ssd": _SSD,
    "tbe.ssd.ssd_config": _KEY_VALUE,
    "tbe.ssd.training": _SSD,
    "tbe.ssd.utils.partially_materialized_tensor": {"PartiallyMaterializedTensor": "._missing"},
}
_RENAMED = {"OptimType": "EmbOptimType"}
_PREFIX = "fbgemm_gpu."
_load = functools.cache(load)


def _is_provided(module: str) -> bool:
    return any(f"{_PREFIX}{known}.".startswith(f"{module}.") for known in MODULES)


def _find(module: str, name: str, source: str) -> Any:
    own_name = _RENAMED.get(name, name)
    try:
        owner = importlib.import_module(source, __package__) if "." in source else _load(source)
    except MissingWheelError as error:
        if hasattr(_enums, own_name):
            return getattr(_enums, own_name)
        # TorchRec imports these wheels' names whether it uses them or not.
        if source in ("rowwise_quantize", "tbe_inference"):
            return placeholder(name, str(error))
        raise ImportError(f"{module}.{name}: {error}") from None
    if not hasattr(owner, own_name):
        return placeholder(name, f"this needs a later release of {owner.__name__}")
    return getattr(owner, own_name)


def _look_up(module: ModuleType, sources: dict[str, str], name: str) -> Any:
    """On first use, so that a name whose wheel is absent keeps no other from being imported."""
    if _is_provided(submodule := f"{module.__name__}.{name}"):
        return importlib.import_module(submodule)
    if name not in sources:
        raise AttributeError(f"module {module.__name__!r}, from oprack, has no attribute {name!r}")
    return vars(module).setdefault(name, _find(module.__name__, name, sources[name]))


class _Module(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        if name == "apply_split_helper":  # Clients patch it, and the tables look for it there.
            if not hasattr(tables := _load("tbe_training"), name):
                raise NotImplementedError(
                    f"{name}: this needs a later release of {tables.__name__}"
                )
            setattr(tables, name, value)
        super().__setattr__(name, value)


class _Importer(Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if _is_provided(name):
            return ModuleSpec(name, self, is_package=True)
        # `from module import name` asks here too, and then drops any AttributeError's message.
        # `importlib.util.find_spec`, which calls from another frame, must still get None.
        if name.startswith(_PREFIX) and sys._getframe(2).f_code.co_name != "find_spec":
            raise ModuleNotFoundError(f"cannot import {name}: {lacks('such name')}")
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """With an empty path, it has no submodule of an installed FBGEMM's."""
        sources = MODULES.get(module.__name__.removeprefix(_PREFIX), {})
        look_up = functools.partial(_look_up, module, sources)
        vars(module).update(__path__=[], __all__=list(sources), __getattr__=look_up)


def provide_submodules(top: ModuleType) -> None:
    importer = _Importer()
    importer.exec_module(top)
    sys.meta_path.append(importer)
