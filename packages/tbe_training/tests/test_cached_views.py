"""The cache loses nothing, whoever reads or writes the tables, and however old their views are."""

import copy
import functools
import io
import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch
from tbe_cached import MIXED, SHAPES, Pair, build_cached
from tbe_twin import ADAM, batch_for, build, stored
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from oprack.tbe_training import _family, _storage
from oprack.testing import assert_same_bits

SAVED = Path(__file__).parent / "saved"


@pytest.fixture
def pair(device):
    return Pair(device, SHAPES, MIXED, optimizer=ADAM, cache_load_factor=0.5)


def saved(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


class Slice(nn.Parameter):
    """As TorchRec has them."""


def in_inference_mode(view):
    with torch.inference_mode():
        return view.to(torch.float64).reshape(-1), view.t().contiguous()


def indices(view):
    return torch.tensor([0, 2, 499], device=view.device)


READS = {
    "clone": lambda view: view.clone(),
    "cpu": lambda view: view.cpu() + 0,
    "tolist": lambda view: torch.tensor(view.tolist()),
    "item": lambda view: torch.tensor(view[0, 3].item()),
    "gather": lambda view: view[indices(view)],
    "cat": lambda view: torch.cat([view[:2], view[400:]]),
    "save": lambda view: saved(view)[:],
    "deepcopy": copy.deepcopy,
    "inference mode": in_inference_mode,
}
WRITES = {
    "element": lambda view: view[0, 3].fill_(7),
    "zero": lambda view: view[:2].zero_(),
    "scale": lambda view: view.mul_(0.5),
    "column": lambda view: view.t()[2].add_(1),
    "data": lambda view: view.data.abs_(),
    "index": lambda view: view.__setitem__(indices(view), 3.0),
    "out": lambda view: torch.mul(view[1], view[2], out=view[0]),
    "foreach": lambda view: torch._foreach_add_([view[0], view[1:5]], 1),
    "bytes": lambda view: view.view(torch.uint8)[0, 31:].zero_(),
    "unsafe split": lambda view: view.unsafe_split(3)[0].add_(2),
}
KINDS = {
    "weights": lambda module: module.split_embedding_weights()[0],
    "state": lambda module: module.get_optimizer_state()[0]["exp_avg"],
    "parameter": lambda module: nn.Parameter(module.split_embedding_weights()[0], False),
    "subclass": lambda module: module.split_embedding_weights()[0].as_subclass(Slice),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", READS)
def test_an_old_view_reads_the_latest_values(pair, kind, name):
    views = [KINDS[kind](module) for module in (pair.cached, pair.plain)]
    for _ in range(2):
        pair.train()
        assert_same_bits(READS[name](views[0]), READS[name](views[1].detach()))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", WRITES)
def test_a_write_through_an_old_view_reaches_the_next_step(pair, kind, name):
    views = [KINDS[kind](module) for module in (pair.cached, pair.plain)]
    pair.train()
    for view in views:
        WRITES[name](view)
    pair.train()
    pair.assert_same_state()


def test_a_write_evicts_only_its_own_rows(device):
    module = build_cached(device, cache_load_factor=1)
    batch = batch_for(module, 40)
    module(*batch).sum().backward()
    table = module.split_embedding_weights()[0]
    table[int(batch[0][0])] = table.sum(0)
    module.cache_statistics(reset=True)
    module(*batch)
    assert module.cache_statistics()[1:] == (1, 32, 0)


def test_flushing_serves_those_who_use_addresses(pair):
    def by_address():
        whole = pair.cached.weights_uvm
        return torch.empty(0, device=whole.device).set_(whole.untyped_storage())[:4000].view(-1, 8)

    table = pair.plain.split_embedding_weights()[0]
    for flush in (pair.cached.flush, pair.cached.state_dict, pair.cached.reset_cache_states):
        pair.train()
        assert not torch.equal(by_address(), table)
        flush()
        assert_same_bits(by_address(), table)
    by_address().fill_(2), table.fill_(2)
    pair.train()


def test_eviction_by_managed_collision(pair):
    pair.train()
    pruned = [torch.tensor(values) for values in ([0, 1, 0, 5], [0, 2, 4], [0, 3], [0, 1])]
    for module in (pair.cached, pair.plain):
        module.reset_embedding_weight_momentum(*pruned)
    pair.train()
    pair.assert_same_state()


def cast(module, dtype):
    """On the CPU, a cast would otherwise make them HOST tables."""
    allocate = functools.partial(module._allocate, module._place)
    with mock.patch.object(module, "_allocate_on", allocate):
        return module.to(dtype)


CHANGES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "cast": lambda module: cast(module, torch.bfloat16),
    "through fp64": lambda module: cast(cast(module, torch.float64), torch.float32),
    "stay": lambda module: module.to(module.current_device).float(),
    "to the CPU and back": lambda module, device: module.cpu().to(device),
}


@pytest.mark.parametrize("name", CHANGES)
def test_copies_and_moves(pair, device, name):
    pair.train()
    more = [device] * (name == "to the CPU and back")
    pair.cached, pair.plain = (CHANGES[name](each, *more) for each in (pair.cached, pair.plain))
    pair.train()
    pair.assert_same_state()
    assert pair.cached.cache_statistics().requested > 0 or device == "cpu"


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("where", ["cached", "managed", "cuda"])
def test_checkpoints_move_between_locations(pair, device, where, assign):
    other = build_cached(device, SHAPES, where, optimizer=ADAM)
    other(*batch_for(other, 40)).sum().backward()
    pair.train()
    other.load_state_dict(pair.cached.state_dict(), assign=assign)
    expected = copy.deepcopy(stored(pair.plain))
    pair.train()
    assert_same_bits(stored(other), expected)
    for module in (pair.cached, pair.plain):
        module.load_state_dict(saved(other.state_dict(), weights_only=True), assign=assign)
    pair.train()
    pair.assert_same_state()


def test_a_state_dict_outlives_its_module(pair):
    state = pair.cached.state_dict()
    pair.train()
    pair.cached = build(SHAPES, optimizer=ADAM)
    pair.cached.load_state_dict(state)
    assert_same_bits(stored(pair.cached), stored(pair.plain.cpu()))


def test_a_moving_average(pair):
    # On a GPU, torch's default average refuses integer buffers.
    average = None if pair.plain.use_cpu else get_ema_multi_avg_fn(0.35)
    averaged = [
        AveragedModel(each, multi_avg_fn=average, use_buffers=True)
        for each in (pair.cached, pair.plain)
    ]
    if pair.plain.use_cpu:  # A copy has no cache there, and other buffers.
        averaged[0].module = build_cached("cpu", SHAPES, MIXED, optimizer=ADAM)
    for _ in range(3):
        pair.train()
        averaged[0].update_parameters(pair.cached)
        averaged[1].update_parameters(pair.plain)
    torch.testing.assert_close(*(stored(each.module) for each in averaged))


def test_a_replaced_buffer_is_an_error(pair):
    pair.cached.weights_uvm = pair.cached.weights_uvm.clone()
    with pytest.raises(RuntimeError, match="weights_uvm was replaced"):
        pair.train()


@pytest.mark.parametrize("failing", [(_family, "allocate"), (_storage, "RowCache")])
def test_a_move_without_memory_leaves_the_tables(pair, failing):
    pair.train()
    with mock.patch.object(*failing, side_effect=MemoryError), pytest.raises(MemoryError):
        cast(pair.cached, torch.float16)
    assert pair.cached.placeholder_autograd_tensor.dtype == torch.float32
    pair.train()
    pair.assert_same_state()


def test_more_than_the_host_has_is_refused_at_once(device):
    with pytest.raises(RuntimeError, match=r"Tried to pin 13,510,798,882,111,488 bytes for tables"):
        build_cached(device, [(2**40, 1024)], optimizer=ADAM)


def test_a_saved_module_keeps_its_cache_options(device):
    module, batch, expected = torch.load(SAVED / "0.3.0-cached.pt", weights_only=False)
    output = module.to(device)(*(each.to(device) for each in batch))
    torch.testing.assert_close(output.cpu(), expected)
    assert module.to("meta")._cache_options == ((0,), 0.5, 0.0)
