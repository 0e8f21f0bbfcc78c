"""The forward of quantized tables, with its default bounds check and fp16 output."""

from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from oprack import tbe_inference
from oprack.bench import Race, Row, find_peer, id_sampler, size_of

M = 1_000_000


@dataclass
class Workload:
    row_type: str
    pooling: str
    tables: int
    rows: int
    width: int
    batch: int
    ids_per_bag: int
    zipf: float  # 0 is uniform.

    def __str__(self) -> str:
        sizes = f"T={self.tables} D={self.width} B={self.batch} L={self.ids_per_bag}"
        return f"{self.row_type} {self.pooling} {sizes} {'zipf' if self.zipf else 'uniform'}"


WORKLOADS = [
    Workload("INT8", "SUM", 32, M, 128, 4096, 20, 1.05),
    Workload("INT8", "SUM", 32, M, 128, 4096, 20, 0),
    Workload("INT4", "SUM", 32, M, 128, 4096, 20, 1.05),
    Workload("INT4", "SUM", 100, M, 32, 8192, 2, 1.05),
    Workload("FP16", "SUM", 32, M, 64, 4096, 10, 1.05),
    Workload("INT8", "NONE", 4, M, 128, 1024, 200, 1.05),
    Workload("INT8", "SUM", 26, 100_000, 64, 64, 3, 1.05),
]


def build(library: ModuleType, w: Workload, table: tuple[Tensor, Tensor | None]) -> Any:
    """oprack and FBGEMM take the same arguments."""
    device = table[0].device
    location = library.EmbeddingLocation["DEVICE" if device.type == "cuda" else "HOST"]
    return library.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", w.rows, w.width, library.SparseType[w.row_type], location)] * w.tables,
        pooling_mode=library.PoolingMode[w.pooling],
        device=device,
        weight_lists=[table] * w.tables,
    )


def random_table(w: Workload, device: str) -> tuple[Tensor, Tensor | None]:
    row_type = tbe_inference.SparseType[w.row_type]
    floats = torch.randn(w.rows, w.width if row_type.is_float() else 2, device=device)
    if row_type.is_float():
        return floats.to(row_type.as_dtype()).view(torch.uint8), None
    shape = w.rows, w.width * row_type.bit_rate() // 8
    codes = torch.randint(256, shape, dtype=torch.uint8, device=device)
    return codes, (0.01 * floats).half().view(torch.uint8)


def race(w: Workload, device: str) -> Race:
    table, count = random_table(w, device), w.batch * w.ids_per_bag
    sample = id_sampler(w.rows, count, w.zipf, device)
    offsets = torch.arange(w.tables * w.batch + 1, dtype=torch.int32, device=device) * w.ids_per_bag

    def inputs() -> tuple[Tensor, Tensor]:
        return torch.cat([sample() for _ in range(w.tables)]), offsets.clone()

    ours = build(tbe_inference, w, table)
    peer = find_peer("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
    row_bytes = tbe_inference.unpadded_row_size_in_bytes(w.width, ours.embedding_specs[0][3])
    arguments = inputs()
    floor = w.tables * len(sample().unique()) * row_bytes + size_of(*arguments, ours(*arguments))
    sides = {"oprack": ours, "fbgemm": peer and build(peer, w, table)}
    return Race(inputs, sides, floor, tolerance=1e-3, queued=True)


ROWS = [Row("forward", str(w), partial(race, w), small=True) for w in WORKLOADS]
