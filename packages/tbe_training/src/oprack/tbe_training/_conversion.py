"""Between table-batched modules and lists of `nn.EmbeddingBag` or `nn.Embedding`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ._options import Options
from .enums import PoolingMode


def _pooling_of(module: nn.Module, name: str, options: Options) -> PoolingMode:
    if not isinstance(module, (nn.EmbeddingBag, nn.Embedding)):
        kind = type(module).__name__
        raise TypeError(f"{options.module}: {name} is a {kind}, not an EmbeddingBag or Embedding")
    for option, off in [("padding_idx", None), ("max_norm", None), ("scale_grad_by_freq", False)]:
        if getattr(module, option) is not off:
            options.refuse(f"{name}.{option}={getattr(module, option)}")
    if not module.weight.requires_grad:
        options.refuse(f"{name}.weight.requires_grad=False")
    if isinstance(module, nn.Embedding):
        return PoolingMode.NONE
    if module.mode not in ("sum", "mean"):
        options.refuse(f"{name}.mode={module.mode!r}", "'sum' or 'mean'")
    return PoolingMode[module.mode.upper()]


def read(
    modules: Sequence[nn.EmbeddingBag | nn.Embedding], options: Options
) -> tuple[list[Tensor], list[int], PoolingMode]:
    """Return the distinct weights, each module's place among them, and the pooling."""
    poolings = {_pooling_of(m, f"modules[{i}]", options) for i, m in enumerate(modules)}
    if len(poolings) != 1:
        options.invalid(f"modules must have one pooling, but have {[p.name for p in poolings]}")
    places: dict[Tensor, int] = {}
    feature_tables = [places.setdefault(module.weight, len(places)) for module in modules]
    dtypes = {weight.dtype for weight in places}
    if len(dtypes) > 1 or not dtypes <= {torch.float32, torch.float16, torch.bfloat16}:
        options.invalid(f"modules must be all fp32, all fp16 or all bf16, but are {dtypes}")
    return list(places), feature_tables, poolings.pop()


def write(tables: list[Tensor], feature_tables: list[int], pooling: PoolingMode) -> nn.ModuleList:
    modules = [
        nn.Embedding.from_pretrained(table, freeze=False)
        if pooling == PoolingMode.NONE
        else nn.EmbeddingBag.from_pretrained(table, freeze=False, mode=pooling.name.lower())
        for table in tables
    ]
    return nn.ModuleList(modules[table] for table in feature_tables)
