"""What `oprack doctor` runs and asks."""

import torch

from ._runtime.kernels import kernel_library
from .gemm import f8f8bf16_rowwise
from .quantize import quantize_fp8_per_row


def self_test(device: str = "cpu") -> None:
    """Run one op on `device`, and raise unless it agrees with plain PyTorch."""
    x = torch.arange(512.0, device=device).view(16, 32)
    q, scale = quantize_fp8_per_row(x)
    product = f8f8bf16_rowwise(q, q, scale, scale)
    torch.testing.assert_close(product.float(), x @ x.T, rtol=0.1, atol=0)  # FP8 has 4 bits.


def gemm_path(arch: int) -> str:
    """The kernels that GEMMs get in this process on a GPU such as 90, which the wheel runs on."""
    hopper = kernel_library.oprack_has_hopper_kernels(arch)
    return "Hopper's kernels (wgmma)" if hopper else "the portable kernels (mma.sync)"
