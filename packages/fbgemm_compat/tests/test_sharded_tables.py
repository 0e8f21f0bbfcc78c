"""What the tables promise, through TorchRec's DistributedModelParallel on one rank."""

import importlib

import pytest
import torch
import torch.distributed as dist

from oprack.tbe_training import check_errors

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
META = torch.device("meta")


@pytest.fixture
def torchrec(fbgemm_gpu, device, tmp_path):
    for name in ("distributed.sharding_plan", "modules.mc_embedding_modules"):
        importlib.import_module(f"torchrec.{name}")
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield importlib.import_module("torchrec")
    dist.destroy_process_group()


@pytest.fixture
def shard(torchrec, device):
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.types import ShardingPlan
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    def by_rows(module, names, optimizer=torch.optim.SGD, sharder=None):
        apply_optimizer_in_backward(optimizer, module.parameters(), {"lr": 0.1})
        places = dict.fromkeys(names, sharding_plan.row_wise())
        plan = sharding_plan.construct_module_sharding_plan(
            module, places, sharder=sharder, local_size=1, world_size=1, device_type=device
        )
        return DistributedModelParallel(
            module,
            device=torch.device(device, 0) if device == "cuda" else torch.device(device),
            plan=ShardingPlan({"": plan}),
            sharders=sharder and [sharder],
            init_data_parallel=False,
        )

    return by_rows


@pytest.fixture
def features(torchrec, device):
    def one_id_per_bag(keys, ids):
        ids = torch.tensor(ids, device=device)
        return torchrec.KeyedJaggedTensor(keys, ids, lengths=torch.ones_like(ids))

    return one_id_per_bag


def table(model, name="t"):
    (shards,) = (
        value for key, value in model.state_dict().items() if key.endswith(f"{name}.weight")
    )
    return shards.local_shards()[0].tensor


def bags(torchrec):
    config = torchrec.EmbeddingBagConfig(5, 4, "t", feature_names=["f"])
    return torchrec.EmbeddingBagCollection([config], device=META)


def test_eviction_resets_rows_of_its_own_table(torchrec, shard, features):
    from torchrec.modules import mc_embedding_modules, mc_modules

    configs = [
        torchrec.EmbeddingConfig(12, 4, "shop", feature_names=["seen", "bought"]),
        torchrec.EmbeddingConfig(12, 4, "city", feature_names=["home"]),
    ]
    maps = {
        config.name: mc_modules.MCHManagedCollisionModule(
            12, META, mc_modules.LFU_EvictionPolicy(), 1
        )
        for config in configs
    }
    collection = mc_embedding_modules.ManagedCollisionEmbeddingCollection(
        torchrec.EmbeddingCollection(configs, device=META),
        mc_modules.ManagedCollisionCollection(maps, configs),
    )
    model = shard(collection, maps)
    model(features(["seen", "bought", "home"], [501, 502, 900]))[0].wait()
    before = table(model, "shop").clone()
    for step in range(1, 4):
        model(features(["seen", "bought", "home"], [501, 502, 900 + step]))[0].wait()
    assert torch.equal(table(model, "shop"), before) and before.any(1).all()


def test_a_resumed_adam_asks_for_its_step_and_is_then_exact(torchrec, shard, features):
    first, second = (shard(bags(torchrec), ["t"], torch.optim.Adam) for _ in range(2))

    def step(model):
        model(features(["f"], [2])).wait().values().sum().backward()

    for _ in range(20):
        step(first)
    second.load_state_dict(first.state_dict())
    second.fused_optimizer.load_state_dict(first.fused_optimizer.state_dict())
    with pytest.raises(RuntimeError, match="set_optimizer_step"):
        step(second)
    second.fused_optimizer.set_optimizer_step(20)
    step(first)
    step(second)
    assert torch.equal(table(first), table(second))


def test_deduplication_hands_bad_ids_to_the_tables(torchrec, shard, features):
    from torchrec.distributed.embedding import EmbeddingCollectionSharder

    config = torchrec.EmbeddingConfig(5, 4, "t", feature_names=["f"])
    sharder = EmbeddingCollectionSharder(use_index_dedup=True)
    model = shard(torchrec.EmbeddingCollection([config], device=META), ["t"], sharder=sharder)
    with pytest.warns(UserWarning, match=r"is 7, outside \[0, 5\), the rows of table 0 \(t\)"):
        rows = model(features(["f"], [2, 7, -1, 2])).wait()["f"].values()
        check_errors()
    assert torch.equal(rows, table(model)[2] * rows.new_tensor([[1], [0], [0], [1]]))


def test_a_grad_scaler_and_freezing(torchrec, shard, features, device):
    model, head = shard(bags(torchrec), ["t"]), torch.ones(4, device=device, requires_grad=True)
    expected = table(model).clone()
    expected[2] -= 0.1
    scaler = torch.amp.GradScaler(device)
    scaler.scale((model(features(["f"], [2])).wait().values() * head).sum()).backward()
    with torch.no_grad():
        pooled = model(features(["f"], [2])).wait().values()
    (pooled * head).sum().backward()
    torch.testing.assert_close(table(model), expected)


def test_the_default_planner_caches_a_table_that_does_not_fit(torchrec, features, device):
    from torchrec.distributed import DistributedModelParallel, planner, sharding_plan

    if device == "cpu":
        pytest.skip("the cache needs a GPU")
    rows, allowed = 2_000_000, 400 << 20
    config = torchrec.EmbeddingBagConfig(rows, 128, "t", feature_names=["f"])
    module = torchrec.EmbeddingBagCollection([config], device=META)
    topology = planner.Topology(world_size=1, compute_device="cuda", hbm_cap=allowed)
    chooser = planner.EmbeddingShardingPlanner(topology, batch_size=4096)
    plan = chooser.plan(module, sharding_plan.get_default_sharders())
    assert plan.plan[""]["t"].compute_kernel == "fused_uvm_caching"
    (choice,) = chooser._best_plan

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = DistributedModelParallel(module, device=torch.device(device, 0), plan=plan)
    ids = list(range(0, rows, 500))
    expected = table(model)[::500].cpu() - 0.01
    model(features(["f"], ids)).wait().values().sum().backward()
    assert torch.cuda.max_memory_allocated() - before <= choice.total_storage.hbm
    torch.testing.assert_close(table(model)[::500].cpu(), expected)
