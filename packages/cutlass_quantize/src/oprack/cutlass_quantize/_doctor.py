"""The quick check that `oprack doctor` runs."""

import torch

from .gemm import f8f8bf16_rowwise
from .quantize import quantize_fp8_per_row


def self_test(device: str = "cpu") -> None:
    """Run one op on `device`, and raise unless it agrees with plain PyTorch."""
    x = torch.arange(512.0, device=device).view(16, 32)
    q, scale = quantize_fp8_per_row(x)
    product = f8f8bf16_rowwise(q, q, scale, scale)
    torch.testing.assert_close(product.float(), x @ x.T, rtol=0.1, atol=0)  # FP8 has 4 bits.
