"""The quick check that `oprack doctor` runs."""

import torch

from .enums import ComputeDevice, EmbeddingLocation
from .split_tables import SplitTableBatchedEmbeddingBagsCodegen


def self_test(device: str = "cpu") -> None:
    """Run one op on `device`, and raise unless it agrees with plain PyTorch."""
    spec = (3, 8, EmbeddingLocation.DEVICE, ComputeDevice.CUDA)
    if device == "cpu":
        spec = (3, 8, EmbeddingLocation.HOST, ComputeDevice.CPU)
    tables = SplitTableBatchedEmbeddingBagsCodegen([spec], learning_rate=1.0, device=device)
    ids, offsets = torch.tensor([[2, 0, 2], [0, 1, 3]], device=device)
    with torch.enable_grad():
        tables(ids, offsets).sum().backward()
    uses = ids.bincount().float()
    torch.testing.assert_close(tables.split_embedding_weights()[0], -uses[:, None].expand(3, 8))
