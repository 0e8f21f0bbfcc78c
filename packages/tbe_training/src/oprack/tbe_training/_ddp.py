"""Keeps fused tables out of a DistributedDataParallel that would overwrite them with rank 0's."""

import functools
import weakref
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

REFUSAL = (
    "SplitTableBatchedEmbeddingBagsCodegen cannot train under DistributedDataParallel with several "
    "ranks: each rank updates its own copy, which DDP then overwrites with rank 0's. Use "
    "DenseTableBatchedEmbeddingBagsCodegen to replicate the tables, or TorchRec's "
    "DistributedModelParallel to shard them."
)


def _inspect(ddp: nn.Module, name: str, model: nn.Module | None) -> None:
    """DDP takes its module before it first broadcasts, so a refusal here has changed nothing."""
    if name != "module" or model is None or not isinstance(ddp, DistributedDataParallel):
        return
    from .split_tables import SplitTableBatchedEmbeddingBagsCodegen

    tables: Any
    for prefix, tables in model.named_modules():
        if not isinstance(tables, SplitTableBatchedEmbeddingBagsCodegen) or not tables._fused:
            continue
        shared = any(
            buffer.numel()
            and f"{prefix}.{family}_{place}".lstrip(".") not in ddp.parameters_to_ignore
            for family, (_, buffers) in tables._sources().items()
            for place, buffer in buffers.items()
        )
        replicated = shared and ddp.process_group.size() > 1
        if replicated and tables.placeholder_autograd_tensor.requires_grad:
            raise RuntimeError(REFUSAL)
        tables._fused.ddp, tables._fused.replicated = weakref.ref(ddp), replicated


@functools.cache
def install() -> None:
    nn.modules.module.register_module_module_registration_hook(_inspect)
