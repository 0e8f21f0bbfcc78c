"""Tables that are parameters: the dense module, and optimizer NONE."""

import copy

import pytest
import torch
from tbe_twin import Twin, assert_close, batch_for, build, name_of

from oprack.tbe_training import (
    BoundsCheckMode,
    DenseTableBatchedEmbeddingBagsCodegen,
    EmbOptimType,
    PoolingMode,
    SparseType,
    check_errors,
)
from oprack.testing import assert_same_bits

SHAPES = [(30, 8), (7, 8)]


def dense(where, shapes=SHAPES, **options):
    return DenseTableBatchedEmbeddingBagsCodegen(shapes, use_cpu=where == "cpu", **options)


def sparse(where, shapes=SHAPES, **options):
    return build(shapes, where, optimizer=EmbOptimType.NONE, **options)


def table_parameter(module):
    (parameter,) = (parameter for parameter in module.parameters() if parameter.numel())
    return parameter


def check_gradient(module, indices, offsets, *others, call=None, **named):
    twin = Twin(module)
    module.zero_grad()
    output = (module if call is None else call)(indices, offsets, *others, **named)
    grad = torch.randn_like(output)
    output.backward(grad)
    expected, tables, samples = twin.gradients(indices, offsets, grad, *others)
    assert_close(output, expected)
    gradient = table_parameter(module).grad
    assert_close(gradient.to_dense().flatten(), torch.cat([table.flatten() for table in tables]))
    if others and others[0] is not None:
        assert_close(others[0].grad, samples)
    assert_same_bits([t.double() for t in module.split_embedding_weights()], twin.tables)
    return gradient, torch.cat(twin.used)


@pytest.mark.parametrize("make", [dense, sparse])
class TestBoth:
    @pytest.mark.parametrize("pooling", PoolingMode, ids=name_of)
    @pytest.mark.parametrize("precision", [SparseType.FP32, SparseType.BF16], ids=name_of)
    def test_gradient(self, make, device, pooling, precision):
        options = {"weights_precision": precision, "output_dtype": precision}
        module = make(device, feature_table_map=[0, 1, 1], pooling_mode=pooling, **options)
        for size in (0, 9, 6000):
            check_gradient(module, *batch_for(module, size))

    def test_sample_weights_in_a_variable_batch(self, make, device):
        module, sizes = make(device, pooling_mode=PoolingMode.MEAN), [[3, 0, 5], [2, 4, 2]]
        indices, offsets = batch_for(module, sizes)
        weights = torch.randn(len(indices), device=device, requires_grad=True)
        check_gradient(
            module, indices, offsets, weights, torch.tensor([0, 1], device=device), sizes
        )

    def test_several_steps_of_torch_sgd(self, make, device):
        module = make(device)
        twin, optimizer = Twin(module), torch.optim.SGD(module.parameters(), lr=0.1)
        twin.options.optimizer = EmbOptimType.EXACT_SGD
        for _ in range(3):
            optimizer.zero_grad()
            batches = [batch_for(module, 20) for _ in range(2)]
            sum(module(*batch).sum() for batch in batches).backward()
            optimizer.step()
            for batch in batches:
                twin.step(*batch, torch.ones(20, 16), lr=0.1)
        for ours, theirs in zip(module.split_embedding_weights(), twin.tables, strict=True):
            assert_close(ours, theirs)

    def test_compiled(self, make, device):
        torch.compiler.reset()
        module = make(device)
        compiled = torch.compile(module, fullgraph=make is dense, dynamic=True)
        for size in (9, 20):
            indices, offsets = batch_for(module, size)
            weights = torch.randn(len(indices), device=device, requires_grad=True)
            check_gradient(module, indices, offsets, weights, call=compiled)

    def test_exported(self, make, device):
        module = make(device)
        batch = batch_for(module, 5)
        assert_same_bits(torch.export.export(module, batch).module()(*batch), module(*batch))

    def test_frozen(self, make, device):
        module = make(device).requires_grad_(False)
        indices, offsets = batch_for(module, 5)
        weights = torch.ones(len(indices), device=device, requires_grad=True)
        module(indices, offsets, weights).sum().backward()
        assert weights.grad.any()
        assert table_parameter(module).grad is None

    def test_changing_the_rows_before_a_sample_gradient_is_an_error(self, make, device):
        module = make(device)
        indices, offsets = batch_for(module, 5)
        output = module(indices, offsets, torch.ones(len(indices), device=device).requires_grad_())
        module.init_embedding_weights_uniform(0, 1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.sum().backward()

    def test_moved_copied_and_loaded(self, make, device):
        module = make("cpu")
        parameter = table_parameter(module)
        assert table_parameter(module.to(device)) is parameter
        loaded, assigned, emptied = (
            make("cpu"),
            make(device, device="meta"),
            make(device, device="meta"),
        )
        loaded.load_state_dict(module.state_dict())
        assigned.load_state_dict(copy.deepcopy(module.state_dict()), assign=True)
        emptied.to_empty(device=device).load_state_dict(loaded.state_dict())
        for other in (module, copy.deepcopy(module), loaded, assigned, emptied):
            assert_same_bits(table_parameter(other), parameter)
            check_gradient(other, *batch_for(other, 9))


def test_dense_widths_members_and_format(device):
    module = dense(device, [(5, 3), (7, 600)], feature_table_map=[0, 0, 1])
    check_gradient(module, *batch_for(module, 30))
    assert module.weights_physical_offsets == [0, 15, 4215]
    assert 0.9 < module.weights.std() < 1.1
    state = module.state_dict()
    assert state.pop("weights").shape == (4215,)
    assert {name: (t.dtype, t.tolist()) for name, t in state.items()} == {
        "D_offsets": (torch.int32, [0, 3, 6, 606]),
        "feature_dims": (torch.int64, [3, 3, 600]),
        "hash_size_cumsum": (torch.int64, [0, 0, 5, 12]),
        "weights_offsets": (torch.int64, [0, 0, 15]),
    }
    with pytest.raises(RuntimeError, match="saved from other tables"):
        dense(device, [(4, 8)]).load_state_dict(dense(device, [(8, 4)]).state_dict())


def test_dense_errors_name_the_dense_module(device):
    module = dense(device, [(3, 4)], bounds_check_mode=BoundsCheckMode.FATAL)
    with pytest.raises(RuntimeError, match=r"^DenseTable.*: indices\[0\] is 3"):
        module(*torch.tensor([[3, 0], [0, 2]], device=device))
    with pytest.raises(NotImplementedError, match=r"^DenseTable.*: use_mtia=True"):
        dense(device, use_mtia=True)


def test_sparse_gradient_names_just_the_rows_that_were_looked_up(device):
    module = sparse(device, [(900, 4), (300, 4)])
    batch = batch_for(module, 30)
    batch[0].clamp_(min=1)
    gradient, used = check_gradient(module, *batch)
    assert table_parameter(module).shape == (1200, 4)
    assert gradient.coalesce().indices()[0].tolist() == used.nonzero()[:, 0].tolist()

    count = int(used.sum())
    assert check_gradient(module, *batch, total_unique_indices=count)[0]._nnz() == count
    with pytest.raises(
        RuntimeError, match=f"total_unique_indices is {count - 1}, but {count} rows"
    ):
        module(*batch, total_unique_indices=count - 1).sum().backward()
        check_errors()
