"""The quick check that `oprack doctor` runs."""

import torch

from .regroup import regroup_keyed_tensor


def self_test(device: str = "cpu") -> None:
    """Run one op on `device`, and raise unless it agrees with plain PyTorch."""
    embs = torch.arange(24.0, device=device).view(3, 8)
    (swapped,) = regroup_keyed_tensor([embs], [["a", "b"]], [[3, 5]], [["b", "a"]])
    torch.testing.assert_close(swapped, embs.roll(5, dims=1))
