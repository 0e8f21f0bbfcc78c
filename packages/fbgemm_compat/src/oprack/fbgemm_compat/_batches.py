"""FBGEMM's helper that makes a batch for the tables."""

import torch
from torch import Tensor


def get_table_batched_offsets_from_dense(
    merged_indices: Tensor, L: int | None = None, total_B: int | None = None, use_cpu: bool = False
) -> tuple[Tensor, Tensor]:
    """Turn [T, B, L] ids into flat ids and int64 offsets, on the GPU unless `use_cpu`."""
    if L is None or total_B is None:
        features, samples, L = merged_indices.shape
        total_B = features * samples
    device = "cpu" if use_cpu else "cuda"
    return merged_indices.flatten().to(device), torch.arange(total_B + 1, device=device) * L
