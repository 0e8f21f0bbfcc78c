"""The fused module among torch's own tools: DDP, FSDP, clipping, optimizers and averaging."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from tbe_twin import ADAGRAD, ADAM, Twin, batch_for, build, stored
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from oprack.tbe_training import DenseTableBatchedEmbeddingBagsCodegen, EmbOptimType, SparseType
from oprack.testing import assert_same_bits
from oprack.testing.processes import leave_process_group

SHAPES = [(30, 8), (7, 16)]


class Model(nn.Module):
    def __init__(self, device="cpu"):
        super().__init__()
        self.tables = build(SHAPES, device)
        self.bias = nn.Parameter(torch.zeros(24, device=device))

    def forward(self, *batch):
        return self.tables(*batch) + self.bias


@pytest.fixture
def one_rank(tmp_path, device):
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def sharded(model):
    return fully_shard(model, mesh=dist.init_device_mesh(model.bias.device.type, (1,)))


WRAPPERS = {
    "plain": lambda model: model,
    "ddp": DistributedDataParallel,
    "ddp-finding-unused": lambda model: DistributedDataParallel(model, find_unused_parameters=True),
    "fsdp": sharded,
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_placeholder_disturbs_no_tool(device, one_rank, wrapper, compiled):
    torch.compiler.reset()
    model = Model(device)
    if compiled:
        model.tables.compile()
    twin, wrapped = Twin(model.tables), WRAPPERS[wrapper](model)
    optimizer = (torch.optim.Adam if wrapper == "fsdp" else torch.optim.Adafactor)(
        wrapped.parameters()
    )
    for _ in range(3):
        batch = batch_for(model.tables, 9)
        optimizer.zero_grad()
        wrapped(*batch).sum().backward()
        largest = nn.utils.clip_grad_norm_(wrapped.parameters(), 1.0, torch.inf)
        assert largest.item() == 9
        optimizer.step()
        twin.step(*batch, torch.ones(9, 24))
        twin.assert_same_state()


def check_two_ranks(rank, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    torch.manual_seed(rank)
    refused = pytest.raises(RuntimeError, match=r"DenseTableBatchedEmbeddingBagsCodegen.*TorchRec")
    model = Model()
    twin, batch = Twin(model.tables), batch_for(model.tables, 9)
    with refused:
        DistributedDataParallel(model)
    twin.assert_same_state()

    names = [name for name, _ in model.tables.named_buffers("tables")]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    wrapped = DistributedDataParallel(model)
    for _ in range(2):
        twin.train_both(*batch, call=wrapped)

    frozen = Model()
    frozen.tables.requires_grad_(False)
    wrapped = DistributedDataParallel(frozen)
    wrapped(*batch).sum().backward()
    frozen.tables.requires_grad_(True)
    with refused:
        wrapped(*batch).sum().backward()
    leave_process_group()


def test_ddp_over_two_ranks_takes_only_frozen_or_ignored_tables(tmp_path):
    torch.multiprocessing.spawn(check_two_ranks, (f"file://{tmp_path}/store",), nprocs=2)


CHANGES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "half": nn.Module.half,
    "float": nn.Module.float,
    "type": lambda module: module.type(torch.bfloat16),
    "cpu": nn.Module.cpu,
    "meta": lambda module: module.to("meta").to_empty(device="cpu"),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("optimizer", [ADAM, EmbOptimType.NONE])
def test_buffers_keep_their_order(device, change, optimizer):
    if optimizer == EmbOptimType.NONE and change in ("cpu", "meta"):
        device = "cpu"  # On another device, another of the buffers is the parameter.
    module = build([(30, 8), (7, 8)], device, optimizer=optimizer)
    before = [name for name, _ in module.named_buffers()]
    assert [name for name, _ in CHANGES[change](module).named_buffers()] == before


def test_a_moving_average_can_be_saved(device):
    model, tables = Model(device), []
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.35), use_buffers=True)
    for _ in range(2):
        model(*batch_for(model.tables, 9)).sum().backward()
        averaged.update_parameters(model)
        tables.append(model.tables.split_embedding_weights()[1].clone())
    averaged.module.tables.rows_per_table -= 1  # As the average's rounding may.
    model.load_state_dict(averaged.module.state_dict())
    expected = 0.35 * tables[0] + 0.65 * tables[1]
    torch.testing.assert_close(model.tables.split_embedding_weights()[1], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_type_casts_as_to_does(device, dtype):
    module = build(SHAPES, device, optimizer=ADAM, weights_precision=SparseType.BF16)
    module.set_optimizer_step(2**24 + 1)
    pair, batch = [copy.deepcopy(module).to(dtype), module.type(dtype)], batch_for(module, 9)
    for each in pair:
        each(*batch).sum().backward()
    assert_same_bits(*(list(each.state_dict().values()) for each in pair))
    with pytest.raises(TypeError, match=r"tables cannot be torch\.int32"):
        module.type(torch.int32)

    dense = DenseTableBatchedEmbeddingBagsCodegen(SHAPES, device=device)
    assert_same_bits(copy.deepcopy(dense).to(dtype)(*batch), dense.type(dtype)(*batch))


@pytest.mark.parametrize("grad", [torch.enable_grad, torch.no_grad])
def test_forward_mode_is_refused_by_name(device, grad):
    module, dense = (
        build(SHAPES, device, optimizer=ADAGRAD),
        DenseTableBatchedEmbeddingBagsCodegen(SHAPES, device=device),
    )
    batch, before = batch_for(module, 9), copy.deepcopy(stored(module))
    ones = torch.ones(len(batch[0]), device=device)

    def refused(kind):
        return pytest.raises(NotImplementedError, match=f"{kind}TableBatched.* forward-mode")

    with grad(), refused("Split"):
        torch.func.jvp(lambda weights: module(*batch, weights), (ones,), (ones,))
    with grad(), forward_ad.dual_level(), refused("Dense"):
        weights = forward_ad.make_dual(dense.weights.detach(), dense.weights.detach().clone())
        torch.func.functional_call(dense, {"weights": weights}, batch)
    assert_same_bits(stored(module), before)
