"""Settings of features that oprack lacks. Clients build them even while those features are off."""

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

ASSOC = 32


class BackendType(enum.IntEnum):
    SSD = 0
    DRAM = 1
    PS = 2
    DRAM_SSD = 3


class CacheAlgorithm(enum.Enum):
    LRU = 0
    LFU = 1


class EnrichmentType(enum.IntEnum):
    IGR_LASER_EMBEDDING = 0
    IGR_LASER_SID = 1
    ONEFLOW_OPENTAB_SID = 2
    ONEFLOW_FEATURE_STORE_SID = 3
    IN_MEMORY_TEST_ONLY = 4


class EnrichmentResponseFormat(enum.IntEnum):
    JSON = 0
    THRIFT_FLOAT = 1
    THRIFT_INT64 = 2


class EnrichmentPolicy(NamedTuple):
    enrichment_type: EnrichmentType = EnrichmentType.IGR_LASER_EMBEDDING
    provider_name: str = ""
    client_id: str = ""
    enrichment_dim: int = 0
    response_format: EnrichmentResponseFormat = EnrichmentResponseFormat.JSON
    opentab_tier_name: str = ""
    opentab_payload_ids: str = ""
    opentab_payload_types: str = ""
    opentab_column_group_ids: str = ""
    opentab_vec_payload_indexes: str = ""
    opentab_timeout_ms: int = 5000
    opentab_batch_size: int = 100
    fs_tier: str = ""
    fs_caller_id: str = ""
    fs_timeout_ms: int = 5000
    fs_batch_size: int = 500
    fs_feature_group_id: int = 0
    fs_feature_group_name: str = ""
    fs_feature_name: str = ""
    laser_batch_size: int = 0


class KVZCHTBEConfig(NamedTuple):
    kvzch_eviction_trigger_mode: int = 2
    eviction_free_mem_threshold_gb: int = 200
    eviction_free_mem_check_interval_batch: int = 1000
    threshold_calculation_bucket_stride: float = 0.2
    threshold_calculation_bucket_num: int = 1_000_000
    load_ckpt_without_opt: bool = False
    optimizer_type_for_st: str | None = None
    optimizer_state_dtypes_for_st: Any = None
    enrichment_policy: EnrichmentPolicy | None = None


class MultiPassPrefetchConfig(NamedTuple):
    num_passes: int = 12
    min_splitable_pass_size: int = 6 * 2**20


@dataclass
class RESParams:
    res_server_port: int = 0
    res_store_shards: int = 1
    table_names: list[str] = field(default_factory=list)
    table_offsets: list[int] = field(default_factory=list)
    table_sizes: list[int] = field(default_factory=list)
