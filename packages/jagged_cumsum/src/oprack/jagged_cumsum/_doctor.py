"""The quick check that `oprack doctor` runs."""

import torch

from .cumsum import asynchronous_inclusive_cumsum


def self_test(device: str = "cpu") -> None:
    """Run one op on `device`, and raise unless it agrees with plain PyTorch."""
    lengths = torch.arange(10_000, device=device)
    torch.testing.assert_close(asynchronous_inclusive_cumsum(lengths), lengths.cumsum(0))
