"""Checkpoints, copies and moves."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from tbe_twin import ADAM, FUSED, SGD, Twin, assert_close, batch_for, build, name_of, stored

from oprack.tbe_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
    EmbOptimType,
    PoolingMode,
    SparseType,
)
from oprack.testing import assert_same_bits

SHAPES = [(5, 4), (7, 8)]
SAVED = Path(__file__).parent / "saved"
ROUNDED_ADAM = {"optimizer": ADAM, "weights_precision": SparseType.FP16}


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def to_tensors(state, device):
    return {name: tensor.to(device, copy=True) for name, tensor in state.items()}


def flat_values(module):
    tables, states = stored(module)
    return [
        torch.cat([t.flatten() for t in parts]) for parts in (tables, *zip(*states, strict=True))
    ]


def test_state_dict_format():
    """The stored format, which is also FBGEMM's: a change here breaks users' checkpoints."""
    module = build(SHAPES, feature_table_map=[0, 0, 1])
    f32, i32, i64 = torch.float32, torch.int32, torch.int64
    flat = [x for table in module.split_embedding_weights() for x in table.flatten().tolist()]
    assert {name: (t.dtype, t.tolist()) for name, t in module.state_dict().items()} == {
        "placeholder_autograd_tensor": (f32, []),
        "weights_host": (f32, flat),
        "weights_dev": (f32, []),
        "weights_uvm": (f32, []),
        "weights_offsets": (i64, [0, 0, 20]),
        "weights_placements": (i32, [3, 3, 3]),
        "momentum1_host": (f32, [0] * 12),
        "momentum1_dev": (f32, []),
        "momentum1_uvm": (f32, []),
        "momentum1_offsets": (i64, [0, 0, 5]),
        "momentum1_placements": (i32, [3, 3, 3]),
        "D_offsets": (i32, [0, 4, 8, 16]),
        "hash_size_cumsum": (i64, [0, 0, 5, 12]),
        "rows_per_table": (i64, [5, 5, 7]),
        "feature_dims": (i64, [4, 4, 8]),
        "bounds_check_warning": (i64, [0]),
        "table_wise_cache_miss": (i64, []),
        "lxu_cache_weights": (f32, []),
    }
    assert not any("momentum" in name for name in build(SHAPES, optimizer=SGD).state_dict())


def test_state_dict_format_with_moments_and_rounding():
    options = ROUNDED_ADAM | {"optimizer": EmbOptimType.PARTIAL_ROWWISE_LAMB}
    module = build(SHAPES, **options)
    module(*batch_for(module, 2)).sum().backward()
    state = module.state_dict()
    family = {f"momentum2_{name}" for name in ("host", "dev", "uvm", "offsets", "placements")}
    assert state.keys() - build(SHAPES).state_dict().keys() == {*family, "iter", "rounding_state"}
    assert [
        (state[f"{name}_host"].dtype, state[f"{name}_offsets"].tolist())
        for name in ("weights", "momentum1", "momentum2")
    ] == [(torch.float16, [0, 20]), (torch.float32, [0, 20]), (torch.float32, [0, 5])]
    assert state["iter"].tolist() == [1]

    nearest = build(SHAPES, **options, stochastic_rounding=False)
    assert "rounding_state" not in nearest.state_dict()
    nearest.load_state_dict(state)
    module.load_state_dict(nearest.state_dict())  # As FBGEMM's would be.
    assert_same_bits(stored(module), stored(nearest))


@pytest.mark.parametrize("optimizer", FUSED, ids=name_of)
def test_resumed_training_equals_uninterrupted_training(device, optimizer):
    options = ROUNDED_ADAM | {"optimizer": optimizer, "eta": 0.1}
    module = build(SHAPES, device, **options)
    batches = [batch_for(module, 10) for _ in range(4)]
    for batch in batches[:2]:
        module(*batch).square().sum().backward()
    torch.manual_seed(1)
    on_cpu, resumed = build(SHAPES, **options), build(SHAPES, device, **options)
    on_cpu.load_state_dict(saved_and_loaded(module.state_dict()))
    resumed.load_state_dict(on_cpu.state_dict())
    for batch in batches[2:]:
        for side in (module, resumed):
            side(*batch).square().sum().backward()
    assert_same_bits(stored(resumed), stored(module))


@pytest.mark.parametrize("assign", [False, True])
def test_fbgemm_checkpoint_with_tables_in_two_buffers(device, assign):
    shapes = [(5, 4), (7, 8), (3, 4)]
    source, module = (
        build(shapes, optimizer=SGD, feature_table_map=[2, 0, 1, 1]) for _ in range(2)
    )
    first, second, third = (table.flatten() for table in source.split_embedding_weights())
    state = source.state_dict() | {
        "weights_host": torch.empty(0),
        "weights_dev": second,
        "weights_uvm": torch.cat([first, third]),
        "weights_placements": torch.tensor([2, 1, 0, 0], dtype=torch.int32),
        "weights_offsets": torch.tensor([20, 0, 0, 0]),
        "res_count": torch.zeros(1, dtype=torch.int32),
    }
    module.to(device).load_state_dict(to_tensors(state, device), assign=assign)
    assert_same_bits(stored(module), stored(source))
    Twin(module).train_both(*batch_for(module, 10))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights_host": torch.ones(75)}, "size mismatch for weights_"),
        ({"momentum1_host": torch.ones(76)}, "size mismatch for momentum1_"),
        ({"weights_dev": torch.ones(76)}, "size mismatch for weights_"),
        (
            {
                "weights_dev": torch.ones(20),
                "weights_host": torch.ones(56),
                "weights_placements": torch.tensor([9, 3]),
            },
            "size mismatch for weights_",
        ),
    ],
)
def test_damaged_checkpoint_is_refused_whole(change, message):
    module = build(SHAPES)
    before = copy.deepcopy(stored(module))
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(build(SHAPES).state_dict() | change)
    assert_same_bits(stored(module), before)


@pytest.mark.parametrize("name", ["EXACT_SGD", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD", "dense"])
def test_what_fbgemm_saved_loads(device, name):
    """The file has each `state_dict()`, and its tables and states as FBGEMM split them."""
    state, tables, states = torch.load(SAVED / "fbgemm-1.8.0.pt")[name]
    options = {"feature_table_map": [0, 0, 1], "weights_precision": SparseType.FP16}
    if name == "dense":
        module = DenseTableBatchedEmbeddingBagsCodegen(SHAPES, device=device, **options)
    else:
        module = build(SHAPES, device, optimizer=EmbOptimType[name], **options)
    module.load_state_dict(state)
    assert_same_bits(module.split_embedding_weights(), tables)
    assert_same_bits(getattr(module, "split_optimizer_states", list)(), states)


def test_what_0_1_0_saved_still_works(device):
    state = torch.load(SAVED / "0.1.0-state_dict.pt")
    loaded = build(SHAPES, device, feature_table_map=[0, 0, 1], pooling_mode=PoolingMode.MEAN)
    loaded.load_state_dict(state)
    pickled = torch.load(SAVED / "0.1.0-module.pt", weights_only=False).to(device)
    assert_same_bits(flat_values(pickled), [state["weights_host"], state["momentum1_host"]])
    assert_same_bits(stored(pickled), stored(loaded))
    assert pickled.state_dict().keys() == state.keys()
    for module in (loaded, pickled):
        Twin(module).train_both(*batch_for(module, 10))


@pytest.mark.parametrize("kind", ["adam", "dense"])
def test_what_0_2_0_saved_resumes_as_it_did(kind):
    """Per kind, the file has a pickled module, its `state_dict`, a batch, and the step's result."""
    pickled, state, batch, expected = torch.load(SAVED / "0.2.0.pt", weights_only=False)[kind]
    if kind == "adam":
        loaded = build(SHAPES, **ROUNDED_ADAM)
    else:
        loaded = DenseTableBatchedEmbeddingBagsCodegen(SHAPES, use_cpu=True)
    loaded.load_state_dict(state)
    for module in (loaded, pickled):
        output = module(*batch)
        output.square().sum().backward()
        assert_close(output, expected["output"])
        if kind == "dense":
            assert_close(module.weights.grad, expected["gradient"])
        for name, values in module.state_dict().items():
            assert_close(values, expected[name])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it was exported by torch 2.13")
@pytest.mark.parametrize("release", ["0.1.0", "0.3.0"])
def test_what_was_exported_still_runs(release):
    program = torch.export.load(SAVED / f"{release}-exported.pt2")
    batch = program.example_inputs[0]
    twin = Twin(torch.load(SAVED / "0.1.0-module.pt", weights_only=False))
    for each in (program, program.run_decompositions()):
        assert_close(each.module()(*batch), twin.forward(*batch))


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_round_trips_through_the_cpu(device, assign):
    trained = build(SHAPES, device)
    Twin(trained).train_both(*batch_for(trained, 10))
    on_cpu, resumed = build(SHAPES), build(SHAPES, device)
    on_cpu.load_state_dict(trained.state_dict())
    resumed.load_state_dict(copy.deepcopy(on_cpu.state_dict()), assign=assign)
    assert_same_bits(stored(resumed), stored(trained))
    Twin(resumed).train_both(*batch_for(resumed, 10))


def test_checkpoint_of_other_tables_with_the_same_size_is_refused():
    module = build([(4, 8)], optimizer=SGD)
    before = copy.deepcopy(stored(module))
    with pytest.raises(RuntimeError, match=r"rows_per_table is \[8\] in the checkpoint but \[4\]"):
        module.load_state_dict(build([(8, 4)], optimizer=SGD).state_dict())
    assert_same_bits(stored(module), before)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))]
)
@pytest.mark.parametrize("options", [{}, ROUNDED_ADAM], ids=["adagrad", "adam-fp16"])
def test_copies_train_on_their_own(device, clone, options):
    module = build(SHAPES, device, **options)
    untouched, other = Twin(module), clone(module)
    Twin(other).train_both(*batch_for(other, 10))
    untouched.assert_same_state()


def test_a_pickle_follows_map_location(device):
    module = build(SHAPES, device, **ROUNDED_ADAM)
    loaded = saved_and_loaded(module, map_location="cpu", weights_only=False)
    assert_same_bits(flat_values(module)[0], loaded.weights_host)
    Twin(loaded).train_both(*batch_for(loaded, 10))


def test_casting_changes_the_tables_but_not_the_state(device):
    module = build(SHAPES, device)
    Twin(module).train_both(*batch_for(module, 10))
    weights, state = (values.clone() for values in flat_values(module))
    for _ in range(2):
        module.bfloat16()
        assert_same_bits(flat_values(module), [weights.bfloat16(), state])
    assert module.weights_precision is SparseType.BF16
    Twin(module).train_both(*batch_for(module, 10))


def test_views_outlive_a_move_that_changes_nothing(device):
    module = build(SHAPES, device)
    views = stored(module)
    module.to(device).float().load_state_dict(build(SHAPES).state_dict())
    Twin(module).train_both(*batch_for(module, 10))
    assert_same_bits(views, stored(module))


def test_built_on_meta_then_assigned(device):
    source = build(SHAPES, device, **ROUNDED_ADAM)
    with torch.device("meta"):
        module = build(SHAPES, device, **ROUNDED_ADAM)
    module.load_state_dict(to_tensors(source.state_dict(), device), assign=True)
    batch = batch_for(source, 10)
    for side in (source, module):
        side(*batch).sum().backward()
    assert_same_bits(stored(module), stored(source))


def test_to_device(device):
    module = build(SHAPES)
    twin = Twin(module)
    for where in (device, "cpu"):
        module.to(where)
        assert module.get_buffer("weights_host" if where == "cpu" else "weights_dev").numel() == 76
        twin.train_both(*batch_for(module, 10))


@pytest.mark.parametrize("options", [{}, ROUNDED_ADAM], ids=["adagrad", "adam-fp16"])
def test_built_on_meta_then_materialized(device, options):
    module = build(SHAPES, device, device="meta", **options)
    output = module(
        torch.empty(9, dtype=torch.int32, device="meta"),
        torch.empty(7, dtype=torch.int32, device="meta"),
    )
    assert (output.shape, output.is_meta) == ((3, 12), True)
    module.to_empty(device=device).init_embedding_weights_uniform(-1, 1)
    assert module.rows_per_table.tolist() == [5, 7]
    assert not any(values.any() for values in flat_values(module)[1:])
    Twin(module).train_both(*batch_for(module, 10))
