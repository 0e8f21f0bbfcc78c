"""TorchRec's features besides sharded training, which ci/tests/test_torchrec.py has."""

import copy
import importlib
import inspect

import pytest
import torch

from oprack import tbe_training as tbe


@pytest.fixture
def torchrec(fbgemm_gpu):
    return importlib.import_module("torchrec")


@pytest.fixture
def features(torchrec, device):
    ids, lengths = torch.tensor([1, 2, 3, 4, 5, 1, 7]), torch.tensor([2, 0, 1, 1, 3, 0])
    return torchrec.KeyedJaggedTensor(["a", "b"], ids, lengths=lengths).to(torch.device(device))


def configs(torchrec):
    return [torchrec.EmbeddingBagConfig(9, 8, f"{key}_table", feature_names=[key]) for key in "ab"]


def test_keyed_jagged_tensors_in_torchscript_and_fx(torchrec, features):
    class Pad(torch.nn.Module):
        def forward(self, features: torchrec.KeyedJaggedTensor):
            return features.permute([1, 0])["b"].to_padded_dense(2)

    traced = torchrec.fx.symbolic_trace(Pad())
    for module in (traced, torch.jit.script(traced)):
        assert module(features).tolist() == [[4, 0], [5, 1], [0, 0]]


def test_unsharded_fused_tables_train_as_plain_ones(torchrec, features, device):
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    where = torch.device(device)
    plain = torchrec.EmbeddingBagCollection(configs(torchrec), device=where)
    fused = FusedEmbeddingBagCollection(
        configs(torchrec), torch.optim.SGD, {"lr": 0.1}, device=where
    )
    fused.load_state_dict(copy.deepcopy(plain.state_dict()))
    for module in (plain, fused):
        module(features).values().square().sum().backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    torch.testing.assert_close(fused(features).values(), plain(features).values())


@pytest.mark.parametrize(
    "location", ["HOST", *(pytest.param(n, marks=pytest.mark.gpu) for n in ("DEVICE", "MANAGED"))]
)
def test_converting_the_precision_of_tables(torchrec, location):
    from torchrec.distributed.utils import _convert_weights

    if location == "MANAGED" and "is_uvm_tensor" not in inspect.getsource(_convert_weights):
        pytest.skip("this TorchRec cannot convert tables in host memory")
    device = "cpu" if location == "HOST" else "cuda"
    place = (tbe.EmbeddingLocation[location], tbe.ComputeDevice[device.upper()])
    tables = tbe.SplitTableBatchedEmbeddingBagsCodegen([(2, 4, *place)])
    tables.init_embedding_weights_uniform(1 / 3, 1 / 3)
    for name in ("weights_host", "weights_dev", "weights_uvm"):
        setattr(tables, name, _convert_weights(getattr(tables, name), tbe.SparseType.FP16))
    ids = torch.tensor([0, 1], device=device)
    assert tables(ids[1:], ids).tolist() == [[torch.tensor(1 / 3).half().item()] * 4]


def test_managed_collision_maps_large_ids_and_trains(torchrec, tmp_path):
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.types import ShardingPlan
    from torchrec.modules import mc_modules
    from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    meta, tables = torch.device("meta"), configs(torchrec)
    policy = mc_modules.DistanceLFU_EvictionPolicy()
    mappers = {t.name: mc_modules.MCHManagedCollisionModule(9, meta, policy, 2) for t in tables}
    model = ManagedCollisionEmbeddingBagCollection(
        torchrec.EmbeddingBagCollection(tables, device=meta),
        mc_modules.ManagedCollisionCollection(mappers, tables),
    )
    apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.1})
    ids, lengths = torch.tensor([10**9, 10**12, 10**15, 10**9]), torch.ones(4, dtype=torch.int64)
    features = torchrec.KeyedJaggedTensor(["a", "b"], ids, lengths=lengths)
    targets = torch.tensor([[1.0], [-1.0]])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group("gloo", f"file://{tmp_path}/s", rank=0, world_size=1)
    try:
        places = {table.name: sharding_plan.row_wise() for table in tables}
        plan = sharding_plan.construct_module_sharding_plan(model, places, device_type="cpu")
        sharded = DistributedModelParallel(
            model, device=torch.device("cpu"), plan=ShardingPlan({"": plan})
        )
        for _ in range(50):
            pooled = sharded(features)[0].values()
            (pooled - targets).square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    # Ids that shared a row could not reach opposite targets.
    torch.testing.assert_close(pooled, targets.expand(2, 16), rtol=0, atol=0.01)
