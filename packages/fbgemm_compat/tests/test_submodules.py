"""The modules under `fbgemm_gpu`."""

import importlib
import pickle
from unittest import mock

import pytest
import torch

from oprack import tbe_inference, tbe_training
from oprack.fbgemm_compat._submodules import MODULES

pytestmark = pytest.mark.usefixtures("fbgemm_gpu")


def find(module, name):
    return getattr(importlib.import_module(f"fbgemm_gpu.{module}"), name)


def test_every_name_resolves_to_one_object():
    seen = {}
    for module, sources in MODULES.items():
        exec(f"from fbgemm_gpu.{module} import *", found := {})
        for name in sources:
            assert seen.setdefault(name, found[name]) is found[name]
    for name in seen.keys() & tbe_training.__all__:
        assert seen[name] is getattr(tbe_training, name)
    assert seen["OptimType"] is tbe_training.EmbOptimType


def test_submodules_are_attributes_also_after_a_reload(fbgemm_gpu, monkeypatch):
    monkeypatch.setenv("OPRACK_REPLACE_FBGEMM", "1")
    config = importlib.reload(fbgemm_gpu).tbe.config.optimizer_config
    assert config.WeightDecayMode is tbe_training.WeightDecayMode


def test_probes_find_no_unknown_name():
    assert importlib.util.find_spec("fbgemm_gpu.sll") is None
    assert importlib.util.find_spec("fbgemm_gpu.tbe.ss") is None
    assert not hasattr(importlib.import_module("fbgemm_gpu.sparse_ops"), "nothing")


@pytest.mark.parametrize(
    "statement",
    [
        "from fbgemm_gpu.sparse_ops import nothing",
        "from fbgemm_gpu import nothing",
        "import fbgemm_gpu.tbe.nothing",
        "from fbgemm_gpu.nothing.deeper import name",
        "__import__('importlib').import_module('fbgemm_gpu.nothing')",
    ],
)
def test_importing_an_unknown_name_names_oprack(statement):
    with pytest.raises(ImportError, match=r"cannot import fbgemm_gpu\S*nothing: oprack stands in"):
        exec(statement)


def test_a_patched_split_helper_reaches_the_tables():
    module, prefixes = (
        importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training"),
        [],
    )
    usual, bags = module.apply_split_helper, [torch.nn.EmbeddingBag(3, 4, mode="sum")]

    def patched(*arguments, **keywords):
        prefixes.append((arguments[6], len(arguments), len(keywords)))
        usual(*arguments, **keywords)

    with mock.patch.object(module, "apply_split_helper", patched):
        module.SplitTableBatchedEmbeddingBagsCodegen.from_embeddings(
            bags, optimizer=module.OptimType.EXACT_ADAGRAD
        )
    module.SplitTableBatchedEmbeddingBagsCodegen.from_embeddings(bags)
    assert prefixes == [("weights", 12, 3), ("momentum1", 12, 3)]


def test_the_wheels_enums_are_equal():
    for name in ("SparseType", "PoolingMode"):
        first, second = (list(getattr(wheel, name)) for wheel in (tbe_training, tbe_inference))
        assert first == second and set(first) == set(second)


def test_offsets_from_dense_ids():
    convert = find("split_embedding_utils", "get_table_batched_offsets_from_dense")
    ids, offsets = convert(torch.arange(12).view(2, 2, 3), use_cpu=True)
    assert (ids.tolist(), offsets.tolist()) == (list(range(12)), [0, 3, 6, 9, 12])


def test_settings_of_key_value_tables_can_be_built():
    policy = find("tbe.ssd", "EnrichmentPolicy")(provider_name="a")
    assert find("tbe.ssd.ssd_config", "KVZCHTBEConfig")(enrichment_policy=policy)[-1][:2] == (
        0,
        "a",
    )


def test_enums_that_fbgemm_pickled():
    for module, name, value, expected in [
        ("split_embedding_configs", "EmbOptimType", "Vadam", "ADAM"),
        ("tbe.config.embedding_config", "BoundsCheckMode", "I2", "IGNORE"),
        ("tbe.cache.cache_config", "CacheAlgorithm", "I1", "LFU"),
    ]:
        member = pickle.loads(f"cfbgemm_gpu.{module}\n{name}\n({value}\ntR.".encode())
        assert member is find(module, name)[expected]


@pytest.mark.parametrize(
    ("module", "name", "feature"),
    [
        ("tbe.ssd", "SSDTableBatchedEmbeddingBags", "SSD"),
        ("tbe.ssd", "KVZCHParams", "SSD or key-value tables"),
        ("tbe.monitoring", "TBEStatsReporterConfig", "TBE statistics"),
    ],
)
def test_missing_classes_can_be_subclassed_but_not_used(module, name, feature):
    missing = find(module, name)
    assert not issubclass(missing, find("tbe.ssd", "EvictionPolicy"))
    for kind in (missing, type("Derived", (missing, torch.nn.Module), {})):
        with pytest.raises(NotImplementedError, match=f"{name}: oprack .* has no {feature}"):
            kind([(4, 4)], device="cpu")


@pytest.fixture(params=["", "Split"])
def permuter(request):
    module = "permute_pooled_embedding_modules" + "_split" * bool(request.param)
    return find(module, f"PermutePooledEmbeddings{request.param}")


def test_permuting_columns(permuter, device):
    for where in (None, torch.device(device)):
        pooled = torch.arange(6.0, device=device)[None].requires_grad_()
        permuted = permuter([1, 3, 2], [2, 0, 1], device=where)(pooled)
        assert permuted.tolist() == [[4, 5, 0, 1, 2, 3]]
        permuted.backward(permuted.detach())
        assert torch.equal(pooled.grad, pooled)


def test_permuting_in_fx_torchscript_and_compile(permuter):
    class Owner(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.permute = permuter([1, 2], [1, 0])

        def forward(self, pooled):
            return self.permute(pooled)

    traced = torch.fx.symbolic_trace(Owner())
    compiled = torch.compile(Owner(), fullgraph=True, backend="aot_eager")
    for module in (traced, torch.jit.script(traced), compiled):
        assert module(torch.tensor([[1.0, 2, 3]])).tolist() == [[2, 3, 1]]


def test_what_is_no_permutation_is_refused(permuter):
    with pytest.raises(ValueError, match=r"each of 2 blocks once, but is \[1, 1\]"):
        permuter([1, 2], [1, 1])


def test_the_permuting_module_has_fbgemms_checkpoint():
    kind = find("permute_pooled_embedding_modules_split", "PermutePooledEmbeddingsSplit")
    assert {key: t.tolist() for key, t in kind([1, 3, 2], [2, 0, 1]).state_dict().items()} == {
        "_offset_dim_list": [0, 1, 4, 6],
        "_permute": [2, 0, 1],
        "_inv_permute": [1, 2, 0],
        "_inv_offset_dim_list": [0, 2, 3, 6],
    }
