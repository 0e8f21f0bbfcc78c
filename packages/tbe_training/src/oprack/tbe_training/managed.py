"""Telling MANAGED tables from those in GPU memory."""

from torch import Tensor

from ._runtime import fake, ops


def is_uvm_tensor(t: Tensor) -> bool:
    """Whether `t` is a CUDA tensor over pinned host or managed memory, as a MANAGED table is.

    The storage of such a tensor cannot be resized. A tensor without elements gives False.
    """
    return ops.is_uvm_tensor.default(t)


@fake("is_uvm_tensor")
def _has_no_memory(t: Tensor) -> bool:
    return False
