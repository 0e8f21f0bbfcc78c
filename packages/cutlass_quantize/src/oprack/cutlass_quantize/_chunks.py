"""Weights are converted a few rows at a time, so that what is made on the way stays small."""

from torch import Tensor


def row_chunks(weight: Tensor, cpu_values: int = 2**18) -> list[slice]:
    """Each starts at a multiple of 8. A CPU's fit its cache, and a GPU's are few."""
    if weight.is_meta or weight.numel() == 0:
        return []
    values = cpu_values if weight.is_cpu else max(2**18, weight.numel() // 16)
    step = 8 * max(1, values // (8 * weight.shape[1]))
    return [slice(start, start + step) for start in range(0, len(weight), step)]
