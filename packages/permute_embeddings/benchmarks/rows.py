"""F features of the given widths, in 4 inputs, shuffled into 2 groups."""

import random
from functools import partial

import torch
from torch import Tensor

from oprack.bench import Race, Row, find_peer
from oprack.permute_embeddings import kt_regroup_arguments, permute_multi_embedding


def regroup(
    batch: int, count: int, widths: tuple[int, ...], dtype: torch.dtype, device: str
) -> Race:
    rng = random.Random(0)
    keys = [[f"f{i}" for i in range(part, count, 4)] for part in range(4)]
    lengths = [rng.choices(widths, k=len(names)) for names in keys]
    order = [name for names in keys for name in names]
    shuffled = rng.sample(order, count)
    groups = [shuffled[: count // 2], shuffled[count // 2 :]]
    plan = kt_regroup_arguments(torch.empty(0, device=device), keys, lengths, groups)

    def split_and_cat(embs: list[Tensor]) -> list[Tensor]:
        parts = [part for x, w in zip(embs, lengths, strict=True) for part in x.split(w, dim=1)]
        named = dict(zip(order, parts, strict=True))
        return [torch.cat([named[name] for name in group], dim=1) for group in groups]

    return Race(
        inputs=lambda: ([torch.randn(batch, sum(w), dtype=dtype, device=device) for w in lengths],),
        sides={
            "oprack": lambda embs: permute_multi_embedding(embs, *plan),
            "fbgemm": find_peer("fbgemm_gpu")
            and (lambda embs: torch.ops.fbgemm.permute_multi_embedding(embs, *plan)),
            "torch": split_and_cat,
        },
        floor_bytes=2 * batch * sum(map(sum, lengths)) * dtype.itemsize,
    )


ROWS = [
    Row(
        "permute_multi_embedding",
        f"B={batch} F={count} {widths} {name}",
        partial(regroup, batch, count, widths, getattr(torch, name)),
        small=batch <= 1024,
    )
    for batch, count, widths, name in [
        (1024, 128, (64, 128), "float32"),
        (4096, 256, (16, 32, 64, 128), "float32"),
        (4096, 256, (16, 32, 64, 128), "bfloat16"),
        (4096, 512, (4, 8, 12, 20), "float16"),
    ]
]
