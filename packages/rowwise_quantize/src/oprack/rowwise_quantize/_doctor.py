"""The quick check that `oprack doctor` runs."""

import torch

from .affine import FloatToFused8BitRowwiseQuantized, Fused8BitRowwiseQuantizedToFloat


def self_test(device: str = "cpu") -> None:
    """Run one op on `device`, and raise unless it agrees with plain PyTorch."""
    rows = torch.arange(1024.0, device=device).view(4, 256)
    decoded = Fused8BitRowwiseQuantizedToFloat(FloatToFused8BitRowwiseQuantized(rows))
    torch.testing.assert_close(decoded, rows)
