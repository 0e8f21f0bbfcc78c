"""`torch.ops.fbgemm`. What the ops promise is tested in their own wheels."""

import io
from pathlib import Path

import pytest
import torch

from oprack import core

pytestmark = pytest.mark.usefixtures("fbgemm_gpu")
SAVED = Path(__file__).with_name("saved")


class Pad(torch.nn.Module):
    """Swaps two keys' bags and pads them: ops of two wheels, with and without a gradient."""

    def forward(self, lengths: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        swap = torch.ops.fbgemm.invert_permute(permute=(lengths[:, 0] < 2).int())
        lengths, values, _ = torch.ops.fbgemm.permute_2D_sparse_data(
            swap, lengths, values, permuted_lengths_sum=4
        )
        offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(t_in=lengths.flatten())
        return torch.ops.fbgemm.jagged_to_padded_dense(
            values=values, offsets=[offsets], max_lengths=[2], padding_value=-1.0
        )


def inputs(device="cpu"):
    return torch.tensor([[1, 0], [3, 0]]).to(device), torch.tensor([1.0, 2, 3, 4]).to(device)


def check(module, device):
    lengths, values = inputs(device)
    expected = [[2, 3], [-1, -1], [1, -1], [-1, -1]]
    assert module(lengths, values).tolist() == expected
    padded = module(lengths, values.requires_grad_())
    assert padded.tolist() == expected
    padded.backward(torch.arange(1.0, 9, device=device).view(4, 2))
    assert values.grad.tolist() == [5, 1, 2, 0]


def exported(module, example):
    torch.export.save(torch.export.export(module, example), file := io.BytesIO())
    return torch.export.load(file).module()


WAYS = {
    "eager": lambda module, _: module,
    "script": lambda module, _: torch.jit.script(module),
    "fx": lambda module, _: torch.fx.symbolic_trace(module),
    "fx, then script": lambda module, _: torch.jit.script(torch.fx.symbolic_trace(module)),
    "compile": lambda module, _: torch.compile(module, fullgraph=True, dynamic=True),
    "export": exported,
    "strict export": lambda *arguments: torch.export.export(*arguments, strict=True).module(),
}


@pytest.mark.parametrize(
    "way", [pytest.param(way, marks=[pytest.mark.torchscript] * ("script" in way)) for way in WAYS]
)
def test_results_and_gradients(way, device):
    check(WAYS[way](Pad(), inputs(device)), device)


def test_fake_tensors():
    with torch._subclasses.FakeTensorMode():
        assert Pad()(*inputs()).shape == (4, 2)


@pytest.mark.torchscript
def test_a_script_that_fbgemm_saved():
    """`Pad`, scripted on fbgemm-gpu-cpu 1.8.0."""
    scripted = torch.jit.load(SAVED / "fbgemm-1.8.0-scripted.pt")
    assert "fbgemm::permute_2D_sparse_data" in str(scripted.graph)
    check(scripted, "cpu")


def test_an_export_that_fbgemm_saved():
    check(torch.export.load(SAVED / "fbgemm-1.8.0-exported.pt2").module(), "cpu")


def test_every_op_is_its_own_alias():
    names = {op for plugin in core.list_plugins() for op in plugin.ops}
    names = {name for name in names if not isinstance(core.get_op(name), type)}
    assert set(torch.ops.fbgemm) == names
    for name in names:
        op = getattr(torch.ops.oprack, name)
        assert getattr(torch.ops.fbgemm, name) is op
        (schema,) = torch._C._jit_get_schemas_for_operator(f"fbgemm::{name}")
        assert str(schema) == str(op.default._schema).replace("oprack::", "fbgemm::")


def test_the_dispatchers_name_changes_arguments_in_place():
    call = "torch.ops.fbgemm.scatter_add_along_first_dim(a, b, i)"
    source = f"def add(a: Tensor, b: Tensor, i: Tensor):\n {call}\n"
    totals = torch.zeros(2, 1)
    torch.jit.CompilationUnit(source).add(totals, torch.ones(3, 1), torch.tensor([1, 0, 1]))
    assert totals.tolist() == [[1], [2]]


@pytest.mark.parametrize(
    ("name", "feature"),
    [
        ("FloatToPaddedFP8RowwiseQuantized", "padded FP8 rows"),
        ("lxu_cache_lookup", "UVM cache"),
        ("block_bucketize_sparse_features_2d_weights", "SSD"),
        ("zero_collision_hash", "zero-collision hashing"),
        ("jagged_softmax", "such op"),
    ],
)
def test_missing_ops_name_their_feature(name, feature):
    assert not hasattr(torch.ops.fbgemm, name)
    with pytest.raises(NotImplementedError, match=f"fbgemm.{name}: oprack .* has no {feature}"):
        getattr(torch.ops.fbgemm, name)(torch.ones(1))


def test_other_libraries_can_add_ops():
    with torch.library._scoped_library("fbgemm", "FRAGMENT") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: 2 * x, "CPU")
        assert torch.ops.fbgemm.twice(torch.ones(1)).item() == 2
