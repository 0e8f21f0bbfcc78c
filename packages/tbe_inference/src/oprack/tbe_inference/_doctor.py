"""The quick check that `oprack doctor` runs."""

import torch

from .enums import EmbeddingLocation, SparseType
from .tables import IntNBitTableBatchedEmbeddingBagsCodegen


def self_test(device: str = "cpu") -> None:
    """Run one op on `device`, and raise unless it agrees with plain PyTorch."""
    location = EmbeddingLocation.HOST if device == "cpu" else EmbeddingLocation.DEVICE
    codes = torch.arange(24, dtype=torch.uint8).view(3, 8)
    headers = torch.tensor([[0.5, -1.0]] * 3, dtype=torch.float16).view(torch.uint8)
    tables = IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", 3, 8, SparseType.INT8, location)], device=device, weight_lists=[(codes, headers)]
    )
    ids, offsets = torch.tensor([2, 0]), torch.tensor([0, 2])
    expected = (codes[ids] * 0.5 - 1).sum(0, keepdim=True)
    torch.testing.assert_close(tables(ids, offsets).float().cpu(), expected)
