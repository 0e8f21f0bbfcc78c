"""Tensors of a GPU that lie in pinned host memory, as MANAGED tables do."""

from collections.abc import Sequence

from torch import Tensor

from ._runtime import fake, ops


def new_unified_tensor(self: Tensor, sizes: Sequence[int], is_host_mapped: bool) -> Tensor:
    """Return an uninitialized tensor with the dtype and device of `self`.

    For a GPU it lies in pinned host memory, whatever `is_host_mapped` says.
    """
    return ops.new_unified_tensor.default(self, sizes, is_host_mapped)


def is_uvm_tensor(t: Tensor) -> bool:
    """Whether `t` is a CUDA tensor over pinned host or managed memory, as a MANAGED table is.

    The storage of such a tensor cannot be resized. A tensor without elements gives False.
    """
    return ops.is_uvm_tensor.default(t)


@fake("is_uvm_tensor")
def _has_no_memory(t: Tensor) -> bool:
    return False


@fake("new_unified_tensor")
def _empty(self: Tensor, sizes: list[int], is_host_mapped: bool) -> Tensor:
    return self.new_empty(sizes)
