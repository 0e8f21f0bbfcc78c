"""Training through the module: eager, compiled and captured."""

import gc
import io
import weakref

import pytest
import torch
from tbe_twin import ADAGRAD, ADAM, PLACES, SGD, Twin, assert_close, batch_for, build, name_of

from oprack.tbe_training import (
    EmbOptimType,
    PoolingMode,
    SparseType,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from oprack.testing import assert_same_bits

SHAPES = [(30, 8), (7, 16)]


@pytest.mark.parametrize("pooling", PoolingMode, ids=name_of)
@pytest.mark.parametrize("features", [[0, 1, 1], [1, 0, 1]], ids=["adjacent", "apart"])
def test_poolings_over_shared_tables(device, pooling, features):
    module = build([(30, 8), (7, 8)], device, pooling_mode=pooling, feature_table_map=features)
    twin = Twin(module)
    for _ in range(3):
        twin.train_both(*batch_for(module, 50))


@pytest.mark.parametrize("pooling", [PoolingMode.SUM, PoolingMode.MEAN], ids=name_of)
@pytest.mark.parametrize("wanted", [None, [1, 0, 1], [False, True, True]], ids=str)
def test_sample_weights_take_their_gradient_from_the_old_rows(device, pooling, wanted):
    module = build(SHAPES, device, pooling_mode=pooling, feature_table_map=[0, 1, 1])
    indices, offsets = batch_for(module, 50)
    weights = torch.randn(len(indices), device=device, requires_grad=True)
    Twin(module).train_both(
        indices, offsets, weights, wanted and torch.tensor(wanted, device=device)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_sample_weights_of_other_dtypes(device, dtype):
    module = build(SHAPES, device)
    indices, offsets = batch_for(module, 9)
    weights = torch.randn(len(indices), device=device).to(dtype).requires_grad_()
    Twin(module).train_both(indices, offsets, weights)


def test_sample_weights_are_ignored_without_pooling(device):
    module = build([(9, 4)], device, pooling_mode=PoolingMode.NONE)
    indices, offsets = batch_for(module, 9)
    weights = torch.randn(len(indices), device=device)
    assert_same_bits(module(indices, offsets, weights), module(indices, offsets))


def test_frozen_tables_give_sample_gradients_and_stay(device):
    module = build(SHAPES, device).requires_grad_(False)
    twin, (indices, offsets) = Twin(module), batch_for(module, 9)
    weights = torch.ones(len(indices), device=device, requires_grad=True)
    module(indices, offsets, weights).sum().backward()
    assert_close(weights.grad, twin.gradients(indices, offsets, torch.ones(9, 24))[2])
    twin.assert_same_state()


def test_a_kept_loss_keeps_the_tables_only_while_it_can_train_them():
    module = build(SHAPES)
    loss, weights = module(*batch_for(module, 4)).sum(), weakref.ref(module.weights_host)
    del module
    for retain in (True, False):
        loss.backward(retain_graph=retain)
        gc.collect()
        assert (weights() is not None) == retain
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()


def test_a_second_derivative_is_an_error():
    module = build(SHAPES)
    indices, offsets = batch_for(module, 3)
    weights = torch.ones(len(indices), requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(module(indices, offsets, weights).sum(), weights, create_graph=True)


def test_one_id_in_every_lookup(device):
    module = build([(10, 64), (10, 64)], device)
    indices, offsets = batch_for(module, 2000, longest=20)
    Twin(module).train_both(torch.full_like(indices, 7), offsets)


@pytest.mark.parametrize("width", [8, 7])
@pytest.mark.parametrize("output", [SparseType.FP16, SparseType.BF16])
def test_output_dtype(device, output, width):
    module = build([(20, width)], device, output_dtype=output)
    twin, batch = Twin(module), batch_for(module, 30)
    result = module(*batch)
    grad = torch.randn_like(result)
    result.backward(grad)
    torch.testing.assert_close(result.cpu(), twin.step(*batch, grad).to(output.as_dtype()))
    twin.assert_same_state()


@pytest.mark.parametrize("optimizer", [ADAGRAD, ADAM], ids=name_of)
def test_each_backward_uses_the_learning_rate_of_its_forward(device, optimizer):
    module = build(SHAPES, device, optimizer=optimizer)
    twin, steps = Twin(module), []
    for lr in (0.5, 0.02):
        module.set_learning_rate(lr)
        batch = batch_for(module, 20)
        steps.append((batch, module(*batch), lr))
    module.set_learning_rate(100.0)
    for batch, output, lr in steps:
        output.sum().backward()
        twin.step(*batch, torch.ones_like(output), lr=lr)
    twin.assert_same_state()


@pytest.mark.parametrize("compiled", [False, True])
def test_two_forwards_before_one_backward(device, compiled):
    torch.compiler.reset()
    module = build(SHAPES, device, optimizer=SGD)
    twin, batches = Twin(module), [batch_for(module, 20) for _ in range(2)]

    def loss(first, second):
        return module(*first).sum() + 2 * module(*second).sum()

    (torch.compile(loss, fullgraph=True) if compiled else loss)(*batches).backward()
    for factor, batch in enumerate(batches, 1):
        twin.step(*batch, torch.full((20, 24), factor))
    twin.assert_same_state()


def test_changing_the_ids_before_backward_is_an_error(device):
    module = build(SHAPES, device)
    indices, offsets = batch_for(module, 4)
    output = module(indices, offsets)
    indices.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_is_no_step(device, mode):
    module = build(SHAPES, device, optimizer=ADAM)
    twin, batch = Twin(module), batch_for(module, 9)
    with mode():
        output = module(*batch)
    assert not output.requires_grad
    assert_close(output, twin.forward(*batch).detach())
    twin.train_both(*batch)


@pytest.mark.parametrize(
    "options",
    [{"optimizer": SGD}, {}, {"optimizer": ADAM, "weights_precision": SparseType.BF16}],
    ids=["sgd", "adagrad", "adam-bf16"],
)
def test_compiled_training_updates_in_place_without_recompiling(device, options):
    torch.compiler.reset()
    module = build(SHAPES, device, **options)
    twin, address = Twin(module), module.split_embedding_weights()[0].data_ptr()
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    twin.train_both(*batch_for(module, 11), call=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        module.set_learning_rate(0.7)
        module.set_optimizer_step(40)
        twin.steps = 40
        twin.train_both(*batch_for(module, 23), call=compiled)

        batch = batch_for(module, 17)
        output = compiled(*batch, None, None, None)
        module.set_learning_rate(100.0)
        output.backward(torch.ones_like(output))
        twin.step(*batch, torch.ones_like(output), lr=0.7)
        twin.assert_same_state()
    assert module.split_embedding_weights()[0].data_ptr() == address


def test_compiled_training_with_sample_weights(device):
    torch.compiler.reset()
    module = build(SHAPES, device)
    twin, compiled = Twin(module), torch.compile(module, fullgraph=True, dynamic=True)
    for size in (11, 23):
        indices, offsets = batch_for(module, size)
        weights = torch.randn(len(indices), device=device, requires_grad=True)
        twin.train_both(indices, offsets, weights, call=compiled)


@pytest.mark.parametrize("output", [SparseType.FP32, SparseType.FP16], ids=name_of)
def test_export_with_a_dynamic_batch(device, output):
    module = build(SHAPES, device, output_dtype=output)
    shapes = ({0: torch.export.Dim("ids")}, {0: 2 * torch.export.Dim("batch") + 1})
    file = io.BytesIO()
    torch.export.save(
        torch.export.export(module, batch_for(module, 5), dynamic_shapes=shapes), file
    )
    batch = batch_for(module, 12)
    assert_same_bits(torch.export.load(file).module()(*batch), module(*batch))


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", [ADAGRAD, ADAM], ids=name_of)
@pytest.mark.parametrize("size", [400, 9000])
def test_captured_step_follows_new_ids_learning_rates_and_steps(optimizer, size):
    module = build(SHAPES, "cuda", optimizer=optimizer)
    twin = Twin(module)
    indices, offsets = batch_for(module, size)
    grad = torch.randint(-3, 4, (size, 24), device="cuda").float()  # Whose sums are exact.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = module(indices, offsets)
        output.backward(grad)
    for lr, steps in [(0.3, None), (0.05, None), (0.05, 70)]:
        module.set_learning_rate(lr)
        if steps:
            module.set_optimizer_step(steps)
            twin.steps = steps
        indices.random_(7)
        graph.replay()
        assert_close(output.detach(), twin.step(indices, offsets, grad))
        twin.assert_same_state()


@pytest.mark.gpu
def test_ids_are_not_copied():
    module = build([(10, 4)], "cuda")
    for dtypes in [
        (torch.int32, torch.int32),
        (torch.int32, torch.int64),
        (torch.int64, torch.int32),
    ]:
        batch = batch_for(module, 100, dtypes=dtypes)
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        module(*batch)
        # The output, and the snapshot of the hyperparameters.
        assert torch.cuda.memory_stats()["allocation.all.allocated"] - before == 2


@pytest.mark.large
@pytest.mark.parametrize(
    ("rows", "width"), [(2**24 + 5, 128), (2**31 - 1, 1)], ids=["wide", "2^32-rows"]
)
def test_more_than_2_31_elements_with_int32_ids(device, rows, width):
    specs = [(rows, width, *PLACES[device])] * 2 + [(5, width, *PLACES[device])]
    module = SplitTableBatchedEmbeddingBagsCodegen(specs, learning_rate=1.0)
    indices = torch.tensor([rows - 1, rows - 1, rows - 1, 4], dtype=torch.int32, device=device)
    offsets = torch.tensor([0, 1, 3, 4], dtype=torch.int32, device=device)
    module(indices, offsets).sum().backward()
    assert [table[-1, -1].item() for table in module.split_embedding_weights()] == [-1, -2, -1]
    assert module(indices, offsets)[0, ::width].tolist() == [-1, -4, -1]


@pytest.mark.large
@pytest.mark.parametrize("pooling", [PoolingMode.SUM, PoolingMode.NONE], ids=name_of)
def test_state_and_output_above_2_31_elements(device, pooling):
    rows, width = 2**22 + 3, 512
    module = SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, width, *PLACES[device])],
        optimizer=EmbOptimType.EXACT_ADAGRAD,
        learning_rate=1.0,
        pooling_mode=pooling,
        weights_precision=SparseType.BF16,
        output_dtype=SparseType.BF16,
        stochastic_rounding=False,
    )
    offsets = torch.arange(rows + 1, dtype=torch.int32, device=device)
    indices = offsets[:-1].flip(0)
    grad = torch.ones(rows, width, dtype=torch.bfloat16, device=device)
    grad[0], grad[-1] = -2, 3
    module(indices, offsets).backward(grad)
    del grad
    assert module.get_optimizer_state()[0]["sum"][[0, 1, -1], -1].tolist() == [9, 1, 4]
    assert module(indices, offsets)[[0, 1, -1], -1].tolist() == [1, -1, -1]


@pytest.mark.large
@pytest.mark.gpu
def test_more_than_2_31_ids():
    lookups = 2**31 + 1024
    module = SplitTableBatchedEmbeddingBagsCodegen([(1024, 1, *PLACES["cuda"])], learning_rate=1.0)
    indices = torch.arange(1024, dtype=torch.int32, device="cuda").repeat(lookups // 1024)
    offsets = torch.arange(0, lookups + 1, 256, device="cuda")
    module(indices, offsets).sum().backward()
    assert (module.split_embedding_weights()[0] == -(2**21) - 1).all()
    module.init_embedding_weights_uniform(1, 1)
    assert (module(indices, offsets) == 256).all()
