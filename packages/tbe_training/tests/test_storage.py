"""Checkpoints, copies and moves."""

import copy
import pickle

import pytest
import torch
from tbe_twin import SGD, Twin, batch_for, build

from oprack.testing import assert_same_bits

SHAPES = [(5, 4), (7, 8)]


def stored(module):
    return [module.split_embedding_weights(), module.split_optimizer_states()]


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
def test_copies_train_on_their_own(device, clone):
    module = build(SHAPES, device)
    untouched, other = Twin(module), clone(module)
    Twin(other).train_both(*batch_for(other, 10))
    untouched.assert_same_state()


def test_to_device(device):
    module = build(SHAPES)
    twin = Twin(module)
    for where in (device, "cpu"):
        module.to(where)
        assert module.get_buffer("weights_host" if where == "cpu" else "weights_dev").numel() == 76
        twin.train_both(*batch_for(module, 10))


def test_built_on_meta_then_materialized(device):
    module = build(SHAPES, device, device="meta")
    output = module(
        torch.empty(9, dtype=torch.int32, device="meta"),
        torch.empty(7, dtype=torch.int32, device="meta"),
    )
    assert (output.shape, output.is_meta) == ((3, 12), True)
    module.to_empty(device=device).init_embedding_weights_uniform(-1, 1)
    assert module.rows_per_table.tolist() == [5, 7]
    assert not any(state["sum"].any() for state in module.get_optimizer_state())
    Twin(module).train_both(*batch_for(module, 10))
