"""Options that are refused, ignored or wrong, and the members that TorchRec calls."""

import enum

import pytest
import torch
from tbe_twin import ADAGRAD, ADAM, PLACES, SGD, Twin, batch_for, build, stored

from oprack.tbe_training import (
    BoundsCheckMode,
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    PoolingMode,
    SparseType,
    SplitTableBatchedEmbeddingBagsCodegen,
    WeightDecayMode,
)
from oprack.testing import assert_same_bits, to_device

SHAPES = [(30, 8), (7, 16)]


@pytest.mark.parametrize(
    "option",
    [
        {"optimizer": EmbOptimType.ROWWISE_ADAGRAD},
        {"weights_precision": SparseType.INT8},
        {"output_dtype": SparseType.INT8},
        {"weight_decay": 0.1, "weight_decay_mode": WeightDecayMode.L2, "optimizer": SGD},
        {"weight_decay_mode": WeightDecayMode.COWCLIP},
        {"max_norm": 1.0, "optimizer": ADAM},
        {"optimizer_state_dtypes": {"momentum1": SparseType.BF16}},
        {"enable_raw_embedding_streaming": True},
    ],
    ids=lambda option: next(iter(option)),
)
def test_missing_features_are_refused_by_name(option):
    with pytest.raises(NotImplementedError, match=f"{next(iter(option))}=.* is not supported"):
        build(SHAPES, **option)


@pytest.mark.parametrize("name", ["hash_zch_identities", "hash_zch_runtime_meta"])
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
        ([(4, 4, *PLACES["cached"])], {"optimizer": "none"}, "CACHING with optimizer=NONE"),
        ([(4, 4, *PLACES["cached"])], {"cache_algorithm": 1}, "cache_algorithm=1 is not supported"),
        ([(4, 4, *PLACES["cached"])], {"cache_precision": "fp16"}, "cache_precision=FP16 is not"),
        ([(4, 4, *PLACES["cached"])], {"cache_load_factor": 0}, "cache_load_factor must be"),
        ([(4, 4, *PLACES["cached"])], {"cache_reserved_memory": -1}, "cache_reserved_memory must"),
        ([(4, 4, *PLACES["managed"])], {"optimizer": "none"}, "MANAGED with optimizer=NONE"),
        ([(4, 4, *PLACES["cpu"]), (4, 8, *PLACES["cpu"])], {"optimizer": "none"}, "one width"),
        (
            [(4, 4, *PLACES["cpu"]), (4, 8, *PLACES["cpu"])],
            {"pooling_mode": PoolingMode.NONE},
            "one width",
        ),
        ([(4, 4, *PLACES["cpu"])], {"optimizer": ADAM, "beta2": 1}, r"beta2 must be in \[0, 1\)"),
        (
            [(4, 4, *PLACES["cpu"])],
            {"max_norm": -1, "optimizer": ADAGRAD},
            "max_norm must not be negative",
        ),
        ([(4, 4, *PLACES["cuda"])], {"device": "cpu"}, "device is cpu"),
        ([(4, 4, *PLACES["cpu"])], {"optimizer": "sdg"}, "optimizer must be a EmbOptimType"),
        ([(4, 4, *PLACES["cpu"])], {"lr": 0.1}, "unexpected keyword argument 'lr'"),
    ],
)
def test_bad_constructor_arguments(specs, options, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        SplitTableBatchedEmbeddingBagsCodegen(specs, **options)


def test_sparse_types_have_fbgemms_numbers_and_sizes():
    assert [SparseType.from_int(n).bit_rate() for n in range(9)] == [32, 16, 8, 4, 2, 16, 8, 4, 8]
    assert all(SparseType.from_int(member.as_int()) is member for member in SparseType)
    with pytest.raises(ValueError, match="no SparseType has the number -1"):
        SparseType.from_int(-1)


def test_takes_foreign_enums_and_hints():
    foreign = enum.Enum("EmbOptimType", {"EXACT_SGD": "exact_sgd"})
    module = build(SHAPES, optimizer=foreign.EXACT_SGD, cache_load_factor=0.2, res_params=object())
    assert module.optimizer is SGD


@pytest.mark.parametrize(
    ("options", "effect"),
    [
        ({}, "has no effect"),
        ({"optimizer": SGD}, "has no effect"),
        ({"optimizer": ADAM, "weight_decay_mode": WeightDecayMode.L2}, "is applied as DECOUPLE"),
    ],
)
def test_weight_decay_that_is_not_as_asked_warns(options, effect):
    with pytest.warns(UserWarning, match=f"weight_decay=0.5 .* {effect}"):
        module = build(SHAPES, weight_decay=0.5, **options)
    Twin(module).train_both(*batch_for(module, 9))


def test_the_environment_overrides_the_bounds_mode(monkeypatch):
    monkeypatch.setenv("FBGEMM_TBE_BOUNDS_CHECK_MODE", "0")
    assert build(SHAPES).bounds_check_mode is BoundsCheckMode.FATAL
    monkeypatch.setenv("FBGEMM_TBE_BOUNDS_CHECK_MODE", "loud")
    with pytest.raises(ValueError, match="FBGEMM_TBE_BOUNDS_CHECK_MODE must be a BoundsCheckMode"):
        build(SHAPES)


def test_cache_calls_change_nothing(device):
    module = build(SHAPES, device, prefetch_pipeline=True, table_names=["a", "b"])
    twin, batch = Twin(module), batch_for(module, 9)
    module.prefetch(*batch, forward_stream=None)
    twin.train_both(*batch)
    module.flush()
    module.reset_cache_states()
    twin.assert_same_state()
    assert (module.prefetch_pipeline, module.table_names) == (True, ["a", "b"])
    assert module.uuid != build(SHAPES).uuid
    assert module.weights_physical_offsets == [0, 240]


def test_reassigned_weights_of_another_precision(device):
    module = build(SHAPES, device)
    for name in ("weights_host", "weights_dev", "weights_uvm"):
        setattr(module, name, getattr(module, name).half())
    module.weights_precision = SparseType.FP16
    assert module.split_embedding_weights()[0].dtype == torch.float16
    Twin(module).train_both(*batch_for(module, 9))


def test_resetting_rows(device):
    module = build(
        SHAPES, device, optimizer=EmbOptimType.PARTIAL_ROWWISE_ADAM, feature_table_map=[0, 0, 1]
    )
    Twin(module).train_both(*batch_for(module, 90))
    expected = tables, states = to_device(stored(module), "cpu")
    rows, bounds = (
        torch.tensor([0, 6, 1, 29], device=device),
        torch.tensor([0, 2, 4], device=device),
    )
    with pytest.raises(ValueError, match="pruned_indices holds 29, outside table 1"):
        module.reset_embedding_weight_momentum(
            rows, bounds, torch.tensor([0, 1]), torch.tensor([0, 1])
        )
    assert_same_bits(stored(module), expected)

    module.reset_embedding_weight_momentum(rows, bounds, torch.tensor([0, 1]), torch.tensor([1, 0]))
    for table, reset in enumerate([[1, 29], [0, 6]]):
        for values in (tables[table], *states[table]):
            values[reset] = 0
    assert_same_bits(stored(module), expected)
