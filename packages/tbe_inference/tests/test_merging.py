import pytest
import torch

from oprack import tbe_inference

ops = torch.ops.oprack


def merged(a: torch.Tensor, b: torch.Tensor, target: torch.device):
    return [
        torch.ops.oprack.merge_pooled_embeddings([a, b], 1, target),
        torch.ops.oprack.merge_pooled_embeddings([a, b], 2, target, 0),
        torch.ops.oprack.sum_reduce_to_one([a, b, a], target),
        torch.ops.oprack.all_to_one_device([a, b], target)[1],
    ]


@pytest.mark.parametrize("way", ["eager", "script", "compile"])
def test_results(device, way):
    compiled = torch.compile(merged, fullgraph=True, backend="aot_eager")
    run = {"eager": merged, "script": torch.jit.script(merged), "compile": compiled}[way]
    a, b = torch.tensor([[[1.0, 2]], [[3, 4]]], device=device)
    for target in {a.device, torch.device("cpu")}:
        results = run(a, b, target)
        assert [r.tolist() for r in results] == [
            [[1, 2, 3, 4]],
            [[1, 2], [3, 4]],
            [[5, 8]],
            [[3, 4]],
        ]
        assert {result.device for result in results} == {target}


def test_meta():
    x = torch.empty(3, 2, device="meta")
    assert [list(r.shape) for r in merged(x, x, x.device)] == [[3, 4], [6, 2], [3, 2], [3, 2]]


def test_only_a_move_copies_and_a_sum_is_always_new(device):
    x = torch.ones(2, device=device)
    assert ops.all_to_one_device([x], x.device)[0].data_ptr() == x.data_ptr()
    assert ops.sum_reduce_to_one([x], x.device).data_ptr() != x.data_ptr()


def test_bad_input():
    cpu = torch.device("cpu")
    with pytest.raises(RuntimeError, match=r"sum_reduce_to_one: .* shapes \[\[2\], \[1\]\]"):
        ops.sum_reduce_to_one([torch.ones(2), torch.ones(1)], cpu)
    with pytest.raises(RuntimeError, match="sum_reduce_to_one: the list of tensors is empty"):
        tbe_inference.sum_reduce_to_one([], cpu)
