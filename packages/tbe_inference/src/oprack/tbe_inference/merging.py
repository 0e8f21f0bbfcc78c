"""Bringing the results of a model's shards to one device. torch's own copies do the work."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._runtime import define_op


def _moved(op: str, tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    if not tensors:
        raise RuntimeError(f"{op}: the list of tensors is empty")
    return all_to_one_device(tensors, device)


def all_to_one_device(input_tensors: Sequence[Tensor], target_device: torch.device) -> list[Tensor]:
    """Copy each tensor to the device. One that is there already is returned itself.

    Tensors on the CPU stay there, as they do in FBGEMM.
    """
    on_gpus = target_device.type == "cuda"
    return [
        tensor.to(target_device, non_blocking=on_gpus) if tensor.is_cuda else tensor
        for tensor in input_tensors
    ]


def merge_pooled_embeddings(
    pooled_embeddings: Sequence[Tensor],
    uncat_dim_size: int,
    target_device: torch.device,
    cat_dim: int = 1,
) -> Tensor:
    """Concatenate 2-D tensors along `cat_dim`, on the device. `uncat_dim_size` is ignored."""
    parts = _moved("merge_pooled_embeddings", pooled_embeddings, target_device)
    return torch.cat(parts, cat_dim).to(target_device)


def sum_reduce_to_one(input_tensors: Sequence[Tensor], target_device: torch.device) -> Tensor:
    """Add tensors of one shape in their order, where `all_to_one_device` puts them."""
    first, *others = _moved("sum_reduce_to_one", input_tensors, target_device)
    if any(other.shape != first.shape for other in others):
        shapes = [list(tensor.shape) for tensor in input_tensors]
        raise RuntimeError(f"sum_reduce_to_one: the tensors have the shapes {shapes}")
    return sum(others, first) if others else first.clone()


define_op(
    "all_to_one_device(Tensor[] input_tensors, Device target_device) -> Tensor[]",
    all_to_one_device,
)
define_op(
    "merge_pooled_embeddings(Tensor[] pooled_embeddings, SymInt uncat_dim_size, "
    "Device target_device, SymInt cat_dim=1) -> Tensor",
    merge_pooled_embeddings,
)
define_op(
    "sum_reduce_to_one(Tensor[] input_tensors, Device target_device) -> Tensor", sum_reduce_to_one
)
