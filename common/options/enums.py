"""FBGEMM's option enums, with its names and values, including members that oprack refuses."""

import enum
import string

import torch


class EmbeddingLocation(enum.IntEnum):
    DEVICE = 0
    MANAGED = 1
    MANAGED_CACHING = 2
    HOST = 3
    MTIA = 4


class ComputeDevice(enum.IntEnum):
    CPU = 0
    CUDA = 1
    MTIA = 2


class PoolingMode(enum.IntEnum):
    SUM = 0
    MEAN = 1
    NONE = 2


class BoundsCheckMode(enum.IntEnum):
    FATAL = 0
    WARNING = 1
    IGNORE = 2
    NONE = 3
    V2_IGNORE = 4
    V2_WARNING = 5
    V2_FATAL = 6


class WeightDecayMode(enum.IntEnum):
    NONE = 0
    L2 = 1
    DECOUPLE = 2
    COUNTER = 3
    COWCLIP = 4
    DECOUPLE_GLOBAL = 5


class RoundingMode(enum.IntEnum):
    nearest = 0
    floor = 1
    even = 2
    stochastic = 3
    ceil = 4


class EmbOptimType(enum.Enum):
    SGD = "sgd"
    EXACT_SGD = "exact_sgd"
    LAMB = "lamb"
    ADAM = "adam"
    EXACT_ADAGRAD = "exact_adagrad"
    EXACT_ROWWISE_ADAGRAD = "exact_row_wise_adagrad"
    LARS_SGD = "lars_sgd"
    PARTIAL_ROWWISE_ADAM = "partial_row_wise_adam"
    PARTIAL_ROWWISE_LAMB = "partial_row_wise_lamb"
    ROWWISE_ADAGRAD = "row_wise_adagrad"
    NONE = "none"
    SHAMPOO = "shampoo"
    SHAMPOO_V2 = "shampoo_v2"
    MADGRAD = "madgrad"
    EXACT_ROWWISE_WEIGHTED_ADAGRAD = "exact_row_wise_weighted_adagrad"
    ENSEMBLE_ROWWISE_ADAGRAD = "ensemble_row_wise_adagrad"
    EMAINPLACE_ROWWISE_ADAGRAD = "ema_in_place_row_wise_adagrad"

    def __str__(self) -> str:
        return self.value


class SparseType(enum.Enum):
    FP32 = "fp32"
    FP16 = "fp16"
    INT8 = "int8"
    INT4 = "int4"
    INT2 = "int2"
    BF16 = "bf16"
    FP8 = "fp8"
    MX4 = "mx4"
    NFP8 = "nfp8"

    def __str__(self) -> str:
        return self.value

    def __eq__(self, other: object) -> bool:
        """Each wheel has its own copy of this class, and their members are equal."""
        return type(other).__name__ == "SparseType" and getattr(other, "value", None) == self.value

    def __hash__(self) -> int:
        return hash(self.name)

    def as_int(self) -> int:
        return _NUMBERS[self.value]

    @staticmethod
    def from_int(ty: int) -> "SparseType":
        if not 0 <= ty < len(SparseType):
            raise ValueError(f"no SparseType has the number {ty}")
        return list(SparseType)[ty]

    def bit_rate(self) -> int:
        return int(self.value.lstrip(string.ascii_lowercase))

    def align_size(self) -> int:
        """How many values fill four bytes."""
        return 32 // self.bit_rate()

    def is_float(self) -> bool:
        return not self.value.startswith(("int", "mx"))

    def default_config(self) -> dict[str, int]:
        return {"exponent_bits": 4, "exponent_bias": 7} if self == SparseType.FP8 else {}

    def as_dtype(self) -> torch.dtype:
        return _DTYPES[self.value]

    @staticmethod
    def from_dtype(dtype: torch.dtype, is_mx: bool = False) -> "SparseType":
        if is_mx and dtype == torch.uint8:
            return SparseType.MX4
        for value, known in _DTYPES.items():
            if known == (torch.uint8 if dtype == torch.int8 else dtype):
                return SparseType(value)
        raise ValueError(f"no SparseType stands for {dtype}")


# By value, since torch 2.11 cannot compile the hash of a member.
_NUMBERS = {member.value: number for number, member in enumerate(SparseType)}
_DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int8": torch.uint8,
    "int4": torch.quint4x2,
    "int2": torch.quint2x4,
    "fp8": torch.uint8,
    "mx4": torch.uint8,
    "nfp8": torch.float8_e4m3fn,
}
