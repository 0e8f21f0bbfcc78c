"""The quick check that `oprack doctor` runs."""

import torch

from .gather import gather_scale_dense_tokens


def self_test(device: str = "cpu") -> None:
    """Run one op on `device`, and raise unless it agrees with plain PyTorch."""
    x = torch.arange(24.0, device=device).view(3, 8)
    tokens, experts = torch.tensor([[2, 0, 2], [0, 1, 3]], device=device)
    gathered = gather_scale_dense_tokens(x, tokens, experts, scores=x)
    torch.testing.assert_close(gathered, x[tokens] * x[tokens, experts, None])
