"""The modules under `fbgemm_gpu`. They only give names to what is defined elsewhere."""

import functools
import importlib
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ._discovery import MissingWheelError, load


def _from(source: str, names: str) -> dict[str, str]:
    """`source` is an op wheel's feature, or with a leading dot a module of this package."""
    return dict.fromkeys(names.split(), source)


_TYPES = _from("tbe_training", "EmbOptimType OptimType SparseType")
_MODES = _from("tbe_training", "BoundsCheckMode ComputeDevice EmbeddingLocation PoolingMode")
_DECAY = _from("tbe_training", "WeightDecayMode") | _from(
    "._missing",
    "CounterBasedRegularizationDefinition CowClipDefinition GlobalWeightDecayDefinition",
)
_CACHE = _from("._settings", "CacheAlgorithm MultiPassPrefetchConfig")
_REPORTING = _from("._missing", "TBEStatsReporterConfig")
_KEY_VALUE = _from("._settings", "BackendType") | _from(
    "._missing", "EvictionPolicy KVZCHParams KVZCHTBEConfig"
)
_SSD = (
    _KEY_VALUE | _from("._settings", "ASSOC") | _from("._missing", "SSDTableBatchedEmbeddingBags")
)
_OPTIONS = _TYPES | _MODES | _CACHE
_TRAINING = {
    **_OPTIONS,
    **_DECAY,
    **_REPORTING,
    **_from("._settings", "RESParams"),
    "DenseTableBatchedEmbeddingBagsCodegen": "tbe_training",
    "SplitTableBatchedEmbeddingBagsCodegen": "tbe_training",
}
_INFERENCE = _OPTIONS | _from(
    "._missing", "IntNBitTableBatchedEmbeddingBagsCodegen rounded_row_size_in_bytes"
)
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
    "quantize_comm": _from("._missing", "QuantizationContext QuantizedCommCodec"),
    "quantize_utils": {"RoundingMode": "._settings"},
    "runtime_monitor": _REPORTING,
    "sparse_ops": {},
    "split_embedding_configs": _TYPES,
    "split_table_batched_embeddings_ops": _TRAINING | _INFERENCE,
    "split_table_batched_embeddings_ops_common": _MODES | _CACHE | _KEY_VALUE,
    "split_table_batched_embeddings_ops_inference": _INFERENCE,
    "split_table_batched_embeddings_ops_training": _TRAINING,
    "tbe.cache": _CACHE,
    "tbe.cache.cache_config": _CACHE,
    "tbe.cache.kv_embedding_ops_inference": {"KVEmbeddingInference": "._missing"},
    "tbe.config": _MODES | _DECAY,
    "tbe.config.embedding_config": _MODES,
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


def _look_up(module: ModuleType, sources: dict[str, str], name: str) -> Any:
    """On first use, so that a name whose wheel is absent keeps no other from being imported."""
    if _is_provided(submodule := f"{module.__name__}.{name}"):
        return importlib.import_module(submodule)
    if name not in sources:
        raise AttributeError(f"module {module.__name__!r}, from oprack, has no attribute {name!r}")
    source = sources[name]
    try:
        owner = importlib.import_module(source, __package__) if "." in source else _load(source)
    except MissingWheelError as error:
        raise ImportError(f"{module.__name__}.{name}: {error}") from None
    setattr(module, name, getattr(owner, _RENAMED.get(name, name)))
    return getattr(module, name)


class _Importer(Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if _is_provided(name) else None

    def exec_module(self, module: ModuleType) -> None:
        """With an empty path, it has no submodule of an installed FBGEMM's."""
        sources = MODULES.get(module.__name__.removeprefix(_PREFIX), {})
        look_up = functools.partial(_look_up, module, sources)
        vars(module).update(__path__=[], __all__=list(sources), __getattr__=look_up)


def provide_submodules(top: ModuleType) -> None:
    importer = _Importer()
    importer.exec_module(top)
    sys.meta_path.append(importer)
