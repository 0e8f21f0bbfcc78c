"""The attributes, enum methods and hooks that FBGEMM's clients use."""

import pytest
import torch
from tbe_twin import ADAM, batch_for, build

from oprack import tbe_training
from oprack.tbe_training import (
    EmbeddingLocation,
    SparseType,
    SplitState,
    WeightDecayMode,
    apply_split_helper,
    is_uvm_tensor,
    new_unified_tensor,
)


def test_attributes(device):
    options = {"weight_decay": 0.5, "weight_decay_mode": WeightDecayMode.DECOUPLE, "eps": 0.25}
    module = build(
        [(5, 4), (3, 8)],
        device,
        feature_table_map=[1, 0, 1],
        output_dtype=SparseType.BF16,
        optimizer=ADAM,
        stochastic_rounding=False,
        **options,
    )
    assert (module.output_dtype, module.use_cpu, module.dims) == (5, device == "cpu", (4, 8))
    assert module.optimizer_args == (False, False, 1.0, 0.0, 0.25, 0.9, 0.999, 0.5, 2, 0.001, 0.9)
    module.update_hyper_parameters({"beta1": 0.5})
    assert module.optimizer_args.beta1 == 0.5
    for count in range(3):
        assert module.step == count
        module(*batch_for(module, 2))


def test_sparse_types():
    assert [each.align_size() for each in SparseType] == [1, 2, 4, 8, 16, 2, 4, 8, 4]
    assert [str(each) for each in SparseType if not each.is_float()] == [
        "int8",
        "int4",
        "int2",
        "mx4",
    ]
    assert SparseType.FP8.as_dtype() == SparseType.MX4.as_dtype() == torch.uint8
    assert (
        SparseType.from_dtype(torch.int8) == SparseType.from_dtype(torch.uint8) == SparseType.INT8
    )
    assert SparseType.from_dtype(torch.uint8, is_mx=True) == SparseType.MX4
    assert SparseType.FP8.default_config().get("exponent_bias") == 7
    assert SparseType.INT8 not in ("int8", SparseType.FP8)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int64, torch.bool])
def test_new_unified_tensor(device, dtype):
    like = torch.zeros(1, dtype=dtype, device=device)
    tensor = new_unified_tensor(like, [3, 5], False).fill_(1)
    assert (tensor.shape, tensor.dtype, tensor.device) == ((3, 5), dtype, like.device)
    assert tensor.is_contiguous() and tensor.sum() == 15
    assert is_uvm_tensor(tensor) == (device == "cuda")
    assert new_unified_tensor(like, [0, 2], True).shape == (0, 2)
    assert new_unified_tensor(like.to("meta"), [4], True).shape == (4,)
    for sizes in ([-1], [2**40, 2**40]):
        with pytest.raises(RuntimeError, match="new_unified_tensor: "):
            new_unified_tensor(like, sizes, True)


def test_the_helper_makes_fbgemms_buffers():
    owner, places = torch.nn.Module(), [EmbeddingLocation.HOST] * 2
    split = SplitState(0, 12, 0, places, [0, 8])
    functions = owner.register_buffer, owner.__setattr__
    apply_split_helper(*functions, torch.device("cpu"), True, [1, 0, 1], split, "m", torch.float16)
    assert {name: buffer.tolist() for name, buffer in owner.named_buffers()} == {
        "m_placements": [3, 3, 3],
        "m_offsets": [8, 0, 8],
        "m_host": [0] * 12,
        "m_dev": [],
        "m_uvm": [],
    }
    assert (owner.m_physical_offsets, owner.m_physical_placements) == ([0, 8], places)


def test_a_replacement_sets_the_initial_state(device, monkeypatch):
    def replacement(register, set_attribute, *arguments, **keywords):
        def fill(name, buffer):
            if name in ("momentum1_host", "momentum1_dev", "momentum1_uvm"):
                return set_attribute(name, torch.nn.Parameter(buffer.fill_(0.5)))
            register(name, buffer)

        apply_split_helper(fill, set_attribute, *arguments, **keywords)

    monkeypatch.setattr(tbe_training, "apply_split_helper", replacement)
    module = build(
        [(5, 4), (3, 8)], [device, "managed" if device == "cuda" else device], optimizer=ADAM
    )
    assert [
        [state.unique().tolist() for state in each] for each in module.split_optimizer_states()
    ] == [[[0.5], [0]]] * 2
    assert [name for name, _ in module.named_parameters()] == ["placeholder_autograd_tensor"]


def test_a_replacement_that_makes_other_buffers_is_refused(monkeypatch):
    monkeypatch.setattr(tbe_training, "apply_split_helper", lambda *_, **__: None)
    with pytest.raises(ValueError, match="apply_split_helper must make weights_host 20 values"):
        build([(5, 4)])
