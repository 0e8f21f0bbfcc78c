"""One model that uses five wheels, through each of torch's compilers."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

from oprack import cutlass_quantize, jagged_cumsum, moe_gather, permute_embeddings, tbe_training

WIDTH, EXPERTS, HISTORY = 32, 4, 3


class Ranker(nn.Module):
    """Returns a trainable score, and the same from an FP8 head."""

    def __init__(self, device):
        super().__init__()
        bags = [nn.EmbeddingBag(rows, WIDTH, mode="sum", device=device) for rows in (50, 9)]
        tables = tbe_training.SplitTableBatchedEmbeddingBagsCodegen
        self.tables = tables.from_embeddings(bags, learning_rate=0.01)
        self.regroup = permute_embeddings.Regroup(
            [["a", "b"]], [[WIDTH] * 2], [["b"], ["a"]], device
        )
        self.router = nn.Linear(WIDTH, EXPERTS, device=device)
        self.gains = nn.Parameter(torch.rand(WIDTH, device=device))
        head = nn.Linear(WIDTH, 16, device=device, dtype=torch.bfloat16)
        self.head = cutlass_quantize.quantize_model(nn.Sequential(head), "fp8")

    def forward(self, lengths, ids, times):
        offsets = jagged_cumsum.asynchronous_complete_cumsum(lengths.flatten())
        item, user = self.regroup([self.tables(ids, offsets)])
        recent = jagged_cumsum.jagged_to_padded_dense(times, [offsets], [HISTORY])
        x = item + user * recent.view(2, -1, HISTORY).sum((0, 2))[:, None]
        weights, experts = self.router(x).softmax(1).topk(2)
        rows, plan = moe_gather.dispatch(x, experts, EXPERTS)
        mixed = moe_gather.combine(moe_gather.silu_mul(rows, rows * self.gains), plan, weights)
        return mixed.mean(1), self.head(mixed.detach().bfloat16())


def batch(size, device):
    lengths = torch.randint(1, 5, (2, size), dtype=torch.int32, device=device)
    count = int(lengths.sum())
    return lengths, torch.randint(9, (count,), device=device), torch.rand(count, device=device)


def assert_agree(actual, expected):
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-4, atol=1e-4)
    # A last bit of difference can move an FP8 value by a whole step.
    assert (actual[1] - expected[1]).float().norm() < 0.01 * expected[1].float().norm()


@pytest.fixture
def model(device):
    torch.compiler.reset()
    return Ranker(device)


@pytest.fixture
def program(model, device):
    size, count = torch.export.Dim("size", min=2, max=4096), torch.export.Dim("count", min=2)
    with torch.no_grad():
        return torch.export.export(
            model, batch(8, device), dynamic_shapes=({1: size}, {0: count}, {0: count})
        )


def test_training_with_inductor(model, device):
    eager, compiled = copy.deepcopy(model), torch.compile(model, fullgraph=True, dynamic=True)
    before = copy.deepcopy(model.tables.split_embedding_weights())
    for size in (8, 21):
        inputs = batch(size, device)
        results = [each(*inputs) for each in (compiled, eager)]
        assert_agree(*results)
        for scores, _ in results:
            scores.sum().backward()
    for states in [
        [[each.gains.grad, each.router.weight.grad] for each in (model, eager)],
        [each.tables.split_embedding_weights() for each in (model, eager)],
    ]:
        torch.testing.assert_close(*states, rtol=1e-4, atol=1e-4)
    assert not torch.equal(model.tables.split_embedding_weights()[0], before[0])


def test_export(model, program, device, tmp_path):
    torch.export.save(program, tmp_path / "model.pt2")
    inputs = batch(21, device)
    with torch.no_grad():
        assert_agree(torch.export.load(tmp_path / "model.pt2").module()(*inputs), model(*inputs))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it was exported by torch 2.13")
def test_what_0_2_0_exported_still_runs():
    saved = Path(__file__).with_name("saved")
    inputs, expected = torch.load(saved / "0.2.0-ranker-results.pt")
    with torch.no_grad():
        assert_agree(torch.export.load(saved / "0.2.0-ranker.pt2").module()(*inputs), expected)


def test_aot_inductor(model, program, device, tmp_path):
    path = str(tmp_path / "model.pt2")
    loaded = torch._inductor.aoti_load_package(
        torch._inductor.aoti_compile_and_package(program, package_path=path)
    )
    for size in (8, 21):
        inputs = batch(size, device)
        with torch.no_grad():
            assert_agree(loaded(*inputs), model(*inputs))
