"""From lists of torch's own embedding modules, and back."""

import pytest
import torch
from tbe_twin import batch_for
from torch import nn

from oprack.tbe_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
    SparseType,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from oprack.testing import assert_same_bits

Split, Dense = SplitTableBatchedEmbeddingBagsCodegen, DenseTableBatchedEmbeddingBagsCodegen


def run_each(modules, indices, offsets):
    size = (len(offsets) - 1) // len(modules)
    outputs = []
    for feature, module in enumerate(modules):
        bounds = offsets[feature * size :][: size + 1]
        ids = indices[bounds[0] : bounds[-1]]
        pooled = isinstance(module, nn.EmbeddingBag)
        outputs.append(module(ids, bounds[:-1] - bounds[0]) if pooled else module(ids))
    return torch.cat(outputs, dim=int(pooled))


@pytest.mark.parametrize("mode", ["sum", "mean", None])
def test_trains_as_the_originals_do_and_converts_back(device, mode):
    made = [
        nn.EmbeddingBag(rows, 6, mode=mode) if mode else nn.Embedding(rows, 6) for rows in (9, 20)
    ]
    originals = nn.ModuleList([made[0], made[1], made[0]]).to(device)
    module = Split.from_embeddings(originals, learning_rate=0.5)
    assert (module.feature_table_map, module.current_device.type) == ([0, 1, 0], device)

    batch = batch_for(module, 12)
    outputs = module(*batch), run_each(originals, *batch)
    torch.testing.assert_close(*outputs)
    for output in outputs:
        output.square().mean().backward()
    torch.optim.SGD(originals.parameters(), lr=0.5).step()

    back = module.to_embeddings()
    assert back[0].weight is back[2].weight
    assert back[0].weight.requires_grad
    module.init_embedding_weights_uniform(0, 0)  # They hold a copy.
    torch.testing.assert_close(run_each(back, *batch), run_each(originals, *batch))


@pytest.mark.parametrize("kind", [Split, Dense])
def test_dtype_carries_over_and_options_override_it(kind, device):
    original = nn.EmbeddingBag(9, 5, dtype=torch.bfloat16)
    (back,) = kind.from_embeddings([original], device=device).to_embeddings("cpu")
    assert_same_bits(back.weight, original.weight)
    wider = kind.from_embeddings([original], weights_precision=SparseType.FP32)
    assert_same_bits(wider.split_embedding_weights(), [original.weight.float()])


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([], "must have one pooling"),
        ([nn.Linear(2, 2)], r"modules\[0\] is a Linear"),
        ([nn.EmbeddingBag(2, 2), nn.Embedding(2, 2)], "must have one pooling"),
        ([nn.EmbeddingBag(2, 2, mode="max")], "mode='max' is not supported"),
        ([nn.Embedding(2, 2, padding_idx=0)], "padding_idx=0 is not supported"),
        ([nn.Embedding(2, 2, max_norm=1)], "max_norm=1 is not supported"),
        ([nn.Embedding(2, 2, scale_grad_by_freq=True)], "scale_grad_by_freq=True is not"),
        ([nn.Embedding(2, 2).requires_grad_(False)], "requires_grad=False is not supported"),
        ([nn.Embedding(2, 2), nn.Embedding(2, 2).half()], "must be all fp32"),
        ([nn.Embedding(2, 2), nn.Embedding(2, 3)], "needs tables of one width"),
    ],
)
def test_what_cannot_carry_over_is_refused(modules, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        Split.from_embeddings(modules)
