"""Settings of features that oprack lacks. Clients build them even while those features are off."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

ASSOC = 32


class BackendType(enum.IntEnum):
    SSD = 0
    DRAM = 1
    PS = 2
    DRAM_SSD = 3


class CacheAlgorithm(enum.Enum):
    LRU = 0
    LFU = 1


class RoundingMode(enum.IntEnum):
    nearest = 0
    floor = 1
    even = 2
    stochastic = 3
    ceil = 4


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
