"""Training through the module: eager, compiled and captured."""

import enum
import io

import pytest
import torch
from tbe_twin import ADAGRAD, PLACES, SGD, Twin, assert_close, batch_for, build

from oprack.tbe_training import (
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    PoolingMode,
    SparseType,
    SplitTableBatchedEmbeddingBagsCodegen,
    WeightDecayMode,
    _native,
)
from oprack.testing import assert_same_bits

SHAPES = [(30, 8), (7, 16)]


@pytest.mark.parametrize("optimizer", [SGD, ADAGRAD])
@pytest.mark.parametrize("pooling", [PoolingMode.SUM, PoolingMode.MEAN])
def test_several_steps_match_float64(device, optimizer, pooling):
    module = build(
        SHAPES, device, optimizer=optimizer, pooling_mode=pooling, feature_table_map=[0, 1, 1]
    )
    twin = Twin(module)
    for step in range(5):
        module.set_learning_rate(0.1 / (step + 1))
        twin.train_both(*batch_for(module, 50))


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


def test_each_backward_uses_the_learning_rate_of_its_forward(device):
    module = build(SHAPES, device)
    twin, steps = Twin(module), []
    for lr in (0.5, 0.02):
        module.set_learning_rate(lr)
        batch = batch_for(module, 20)
        steps.append((batch, module(*batch), lr))
    module.set_learning_rate(100.0)
    for batch, output, lr in steps:
        output.sum().backward()
        twin.step(*batch, torch.ones_like(output), lr)
    twin.assert_same_state()


def test_changing_the_ids_before_backward_is_an_error(device):
    module = build(SHAPES, device)
    indices, offsets = batch_for(module, 4)
    output = module(indices, offsets)
    indices.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation(device, mode):
    module = build(SHAPES, device)
    twin, batch = Twin(module), batch_for(module, 9)
    with mode():
        output = module(*batch)
    assert not output.requires_grad
    assert_close(output, twin.forward(*batch).detach())
    twin.train_both(*batch)


@pytest.mark.parametrize("optimizer", [SGD, ADAGRAD])
def test_compiled_training_updates_in_place_without_recompiling(device, optimizer):
    torch.compiler.reset()
    module = build(SHAPES, device, optimizer=optimizer)
    twin, address = Twin(module), module.split_embedding_weights()[0].data_ptr()
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    twin.train_both(*batch_for(module, 11), call=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        module.set_learning_rate(0.7)
        twin.train_both(*batch_for(module, 23), call=compiled)

        batch = batch_for(module, 17)
        output = compiled(*batch)
        module.set_learning_rate(100.0)
        output.backward(torch.ones_like(output))
        twin.step(*batch, torch.ones_like(output), lr=0.7)
        twin.assert_same_state()
    assert module.split_embedding_weights()[0].data_ptr() == address


def test_export_with_a_dynamic_batch(device):
    module = build(SHAPES, device)
    shapes = ({0: torch.export.Dim("ids")}, {0: 2 * torch.export.Dim("batch") + 1})
    file = io.BytesIO()
    torch.export.save(
        torch.export.export(module, batch_for(module, 5), dynamic_shapes=shapes), file
    )
    batch = batch_for(module, 12)
    assert_same_bits(torch.export.load(file).module()(*batch), module(*batch))


@pytest.mark.gpu
def test_captured_step_follows_new_ids_and_learning_rates():
    module = build(SHAPES, "cuda")
    twin = Twin(module)
    indices, offsets = batch_for(module, 400)
    grad = torch.randn(400, 24, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = module(indices, offsets)
        output.backward(grad)
    for lr in (0.3, 0.05):
        module.set_learning_rate(lr)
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
        # The output, and the two floats of learning rate and eps.
        assert torch.cuda.memory_stats()["allocation.all.allocated"] - before == 2


@pytest.mark.parametrize(
    "option",
    [
        {"optimizer": EmbOptimType.ADAM},
        {"pooling_mode": PoolingMode.NONE},
        {"weights_precision": SparseType.FP16},
        {"output_dtype": SparseType.INT8},
        {"weight_decay": 0.1},
        {"weight_decay_mode": WeightDecayMode.COWCLIP},
        {"max_norm": 1.0},
        {"gradient_clipping": True},
        {"optimizer_state_dtypes": {"momentum1": SparseType.BF16}},
        {"enable_raw_embedding_streaming": True},
    ],
    ids=lambda option: next(iter(option)),
)
def test_missing_features_are_refused_by_name(option):
    with pytest.raises(NotImplementedError, match=f"{next(iter(option))}=.* is not supported"):
        build(SHAPES, **option)


@pytest.mark.parametrize(
    "name", ["per_sample_weights", "batch_size_per_feature_per_rank", "vbe_output"]
)
def test_missing_forward_features_are_refused_by_name(name):
    module = build(SHAPES)
    with pytest.raises(NotImplementedError, match=name):
        module(*batch_for(module, 2), **{name: torch.ones(1)})


@pytest.mark.parametrize(
    ("specs", "options", "message"),
    [
        ([], {}, "embedding_specs is empty"),
        ([(4, 0, *PLACES["cpu"])], {}, r"embedding_specs\[0\] has 4 rows of width 0"),
        ([(4, 4, *PLACES["cpu"])], {"feature_table_map": [0, 1]}, "feature_table_map must name"),
        ([(4, 4, *PLACES["cpu"]), (4, 4, *PLACES["cuda"])], {}, "mixes CPU and CUDA"),
        ([(4, 4, EmbeddingLocation.DEVICE, ComputeDevice.CPU)], {}, "needs EmbeddingLocation.HOST"),
        ([(4, 4, EmbeddingLocation.MANAGED, ComputeDevice.CUDA)], {}, "location=MANAGED"),
        ([(4, 4, *PLACES["cuda"])], {"device": "cpu"}, "device is cpu"),
        ([(4, 4, *PLACES["cpu"])], {"optimizer": "sdg"}, "optimizer must be a EmbOptimType"),
        ([(4, 4, *PLACES["cpu"])], {"lr": 0.1}, "unexpected keyword argument 'lr'"),
    ],
)
def test_bad_constructor_arguments(specs, options, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        SplitTableBatchedEmbeddingBagsCodegen(specs, **options)


def test_takes_foreign_enums_and_hints():
    foreign = enum.Enum("EmbOptimType", {"EXACT_SGD": "exact_sgd"})
    module = build(SHAPES, optimizer=foreign.EXACT_SGD, cache_load_factor=0.2, res_params=object())
    assert module.optimizer is SGD


@pytest.mark.parametrize("width", [4, 16, 20, 128, 132, 512, 516, 8192])
def test_update_plan_covers_the_row_with_no_spare_slab(width):
    for vector in (1, 4):
        plan = _native.plan_update(width, vectorized=vector == 4)
        slab = plan["lanes"] * plan["slots"] * vector
        assert (plan["slabs"] - 1) * slab < width <= plan["slabs"] * slab


def test_only_few_long_bags_get_deep_lookups():
    assert _native.plan_lookup_depth(lookups=10**5, bags=1000, threads=32_000) == 8
    assert _native.plan_lookup_depth(lookups=1000, bags=1000, threads=32_000) == 2
    assert _native.plan_lookup_depth(lookups=10**7, bags=10**5, threads=3_200_000) == 2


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
