"""FBGEMM's two classes that reorder the column blocks of pooled embeddings."""

import itertools

import torch
from torch import Tensor


def _lists(
    embs_dims: list[int], permute: list[int], device: torch.device | None
) -> dict[str, Tensor]:
    """The op's four lists, under the keys that FBGEMM's checkpoints give them."""
    blocks = range(len(embs_dims))
    if sorted(permute) != list(blocks):
        raise ValueError(f"permute must name each of {len(blocks)} blocks once, but is {permute}")
    lists = {
        "_offset_dim_list": [0, *itertools.accumulate(embs_dims)],
        "_permute": permute,
        "_inv_permute": sorted(blocks, key=permute.__getitem__),
        "_inv_offset_dim_list": [0, *itertools.accumulate(embs_dims[i] for i in permute)],
    }
    return {k: torch.tensor(v, dtype=torch.int64, device=device) for k, v in lists.items()}


class PermutePooledEmbeddingsSplit(torch.nn.Module):
    """Block i of the output is block `permute[i]` of the input, [B, sum(embs_dims)]."""

    _offset_dim_list: Tensor
    _permute: Tensor
    _inv_permute: Tensor
    _inv_offset_dim_list: Tensor

    def __init__(
        self, embs_dims: list[int], permute: list[int], device: torch.device | None = None
    ) -> None:
        super().__init__()
        for name, values in _lists(embs_dims, permute, device).items():
            self.register_buffer(name, values)

    def forward(self, pooled_embs: Tensor) -> Tensor:
        device = pooled_embs.device
        return torch.ops.fbgemm.permute_pooled_embs_auto_grad_split(
            pooled_embs,
            self._offset_dim_list.to(device),
            self._permute.to(device),
            self._inv_offset_dim_list.to(device),
            self._inv_permute.to(device),
        )


class PermutePooledEmbeddings:
    """The same as a plain callable, which adds nothing to its owner's `state_dict`."""

    def __init__(
        self, embs_dims: list[int], permute: list[int], device: torch.device | None = None
    ) -> None:
        vars(self).update(_lists(embs_dims, permute, device))

    __call__ = PermutePooledEmbeddingsSplit.forward
