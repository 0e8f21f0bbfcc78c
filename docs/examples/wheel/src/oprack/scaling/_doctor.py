"""The quick check that `oprack doctor` runs."""

import torch

from .scale import scale_values


def self_test(device: str = "cpu") -> None:
    """Run one op on `device`, and raise unless it agrees with plain PyTorch."""
    values = torch.rand(1000, device=device)
    torch.testing.assert_close(scale_values(values, 2.0), 2 * values)
