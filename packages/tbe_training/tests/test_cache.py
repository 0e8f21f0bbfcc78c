"""The cache changes no result."""

import itertools

import pytest
import torch
from tbe_cached import MIXED, SHAPES, Pair, build_cached
from tbe_twin import ADAM, FUSED, batch_for, build, name_of

from oprack import tbe_training
from oprack.tbe_training import BoundsCheckMode, PoolingMode, SparseType
from oprack.testing import assert_same_bits
from oprack.testing.memory import resident_bytes, with_growing_memory


@pytest.mark.parametrize("optimizer", FUSED, ids=name_of)
@pytest.mark.parametrize(
    ("widths", "options"),
    [
        ([8, 4, 12, 160], {"cache_load_factor": 0.3}),
        ([3, 3, 5, 3], {"cache_sets": 1, "weights_precision": SparseType.FP16}),
        ([6, 2, 2, 6], {"weights_precision": SparseType.BF16, "pooling_mode": PoolingMode.MEAN}),
        ([600] * 4, {"cache_load_factor": 1.0, "pooling_mode": PoolingMode.NONE}),
        ([4] * 4, {"weights_precision": SparseType.FP16, "feature_table_map": [3, 0, 1, 3, 2]}),
    ],
    ids=["mixed widths", "overflowing", "mean", "whole", "shared table"],
)
def test_trains_to_the_same_bits(device, optimizer, widths, options):
    shapes = [(rows, width) for (rows, _), width in zip(SHAPES, widths, strict=True)]
    pair = Pair(device, shapes, MIXED, optimizer=optimizer, **options)
    for _ in range(5):
        pair.train()
    counts = pair.cached.cache_statistics()
    assert 0 < counts.hit_rate < 1
    assert (counts.bytes_written > 0) == (options.get("cache_load_factor") != 1)
    pair.assert_same_state()


def test_variable_batches_long_bags_and_empty_ones(device):
    pair = Pair(device, [*SHAPES, (0, 8)], [*MIXED, "cached"], optimizer=ADAM)
    for _ in range(2):
        pair.train(sizes=[[30, 2], [0, 5], [1, 1], [0, 50], [2, 2]])
        pair.train(batch_for(pair.plain, 2, longest=3000))
        pair.train(batch_for(pair.plain, 3, longest=0, dtypes=(torch.int64, torch.int32)))
    pair.assert_same_state()


@pytest.mark.parametrize("pooling", PoolingMode, ids=name_of)
def test_bad_ids_bad_offsets_and_padding(device, pooling):
    pair = Pair(device, pooling_mode=pooling, bounds_check_mode=BoundsCheckMode.IGNORE)
    for _ in range(10):
        indices, offsets = batch_for(pair.plain, 10)
        indices[torch.randint(len(indices), (9,))] = indices.new_tensor([-1, -7, 400] * 3)
        offsets[torch.randint(len(offsets), (3,))] = offsets.new_tensor([-4, 30, 10**6])
        batch = torch.nn.functional.pad(indices, (0, 20), value=-1), offsets
        pair.cached.prefetch(*batch)
        pair.train(batch)
    pair.assert_same_state()


def test_rows_can_be_evicted_between_a_forward_and_its_backward(device):
    pair = Pair(device, optimizer=ADAM, cache_sets=2)
    batches = [batch_for(pair.plain, 40) for _ in range(4)]

    def step(module):
        first, second = module(*batches[0]), module(*batches[1])
        with torch.no_grad():
            evaluated = module(*batches[2])
        module.prefetch(*batches[3])
        (first * second).sum().backward()
        return evaluated

    for _ in range(2):
        pair.both(step)
    pair.assert_same_state()


def test_under_a_grad_scaler(device):
    pair = Pair(device)
    for scale in (2.0**10, torch.inf):
        batch = batch_for(pair.plain, 40)
        for module in (pair.cached, pair.plain):
            torch.amp.GradScaler(device, scale).scale(module(*batch).sum()).backward()
    pair.assert_same_state()


def test_compiled(device):
    torch.compiler.reset()
    pair = Pair(device, SHAPES, MIXED, optimizer=ADAM)
    compiled = torch.compile(pair.cached, fullgraph=True, dynamic=True)
    for _ in range(3):
        pair.train(call=compiled)
    assert pair.cached.cache_statistics().bytes_written > 0
    pair.assert_same_state()


@pytest.mark.parametrize("strict", [False, True])
def test_export_is_refused_by_name(device, strict):
    module = build_cached(device)
    with pytest.raises(Exception, match="exporting MANAGED_CACHING tables is not supported"):
        torch.export.export(module, batch_for(module, 4), strict=strict)


@pytest.mark.gpu
def test_in_a_cuda_graph():
    pair, graph = Pair("cuda", SHAPES, MIXED, optimizer=ADAM), torch.cuda.CUDAGraph()
    pair.train()
    indices, offsets = batch_for(pair.plain, 40)
    with torch.cuda.graph(graph):
        pair.cached(indices, offsets).square().sum().backward()
    views = [module.split_embedding_weights()[0] for module in (pair.cached, pair.plain)]
    for _ in range(4):
        indices.add_(1).remainder_(9)[: offsets[40]].random_(500)
        pair.cached.prefetch(indices, offsets)
        graph.replay()
        pair.plain(indices, offsets).square().sum().backward()
        assert_same_bits(*(view.mul_(0.5) for view in views))
    pair.assert_same_state()


@pytest.mark.gpu
def test_a_step_never_waits():
    module, side = build(SHAPES, MIXED, optimizer=ADAM), torch.cuda.Stream()
    batch = batch_for(module, 40)
    for sleep in (1, 10**9):  # The first step loads the kernels.
        torch.cuda.synchronize()
        torch.cuda._sleep(sleep)
        output = module(*batch)
        with torch.cuda.stream(side):
            module.prefetch(*batch)
        output.sum().backward()
    assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("ahead", [1, 2, 3])
def test_prefetched_batches_that_share_rows(device, ahead):
    """On a GPU, either stream is held up in turn."""
    pair = Pair(device, [(20_000, 32)] * 2, optimizer=ADAM, cache_load_factor=0.05)
    batches = [batch_for(pair.plain, 150) for _ in range(12)]
    streams, outputs = torch.get_device_module(device), []
    side = streams.Stream()
    streams.synchronize()

    def prefetch(step):
        with streams.stream(side):
            if device == "cuda" and step % 3 == 0:
                torch.cuda._sleep(10**7)
            if step < len(batches):
                pair.cached.prefetch(*batches[step])

    for step in range(ahead):
        prefetch(step)
    for step, batch in enumerate(batches):
        outputs.append(pair.cached(*batch))
        prefetch(step + ahead)
        if device == "cuda" and step % 3 == 1:
            torch.cuda._sleep(10**7)
        outputs[-1].square().sum().backward()
    for output, batch in zip(outputs, batches, strict=True):
        expected = pair.plain(*batch)
        expected.square().sum().backward()
        assert_same_bits(output, expected)
    pair.assert_same_state()


@pytest.mark.parametrize("abandons_one", [False, True])
@pytest.mark.parametrize("before_the_forward", [False, True])
def test_a_prefetch_leaves_its_forward_nothing_to_read(device, before_the_forward, abandons_one):
    module = build_cached(device, [(10**5, 4)], cache_load_factor=0.1)
    batches = [batch_for(module, 50) for _ in range(7)]
    if abandons_one:
        module.prefetch(*batches.pop())
    module.prefetch(*batches[0])
    for batch, following in itertools.pairwise(batches):
        if before_the_forward:
            module.prefetch(*following)
        module(*batch)
        if not before_the_forward:
            module.prefetch(*following)
        assert (module._cache.arguments.directory[following[0].long()] >= 0).all()


def test_a_step_without_memory_changes_nothing(device):
    pair = Pair(device, [(3000, 8), (7, 8)], optimizer=ADAM, cache_sets=9)
    pair.train()
    batch = batch_for(pair.plain, 300 if device == "cuda" else 1_000_000)
    _, failures = with_growing_memory(
        lambda: pair.cached(*batch).sum().backward(), lambda: None, device
    )
    assert failures > 1
    pair.plain(*batch).sum().backward()
    pair.train()
    pair.assert_same_state()


@pytest.mark.gpu
@pytest.mark.large
def test_tables_larger_than_the_gpu_memory_allowed():
    rows, total = 80_000_000, torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, 8e9 / total))
    try:
        Pair("cuda").train()  # So that the libraries have been loaded.
        at_first = resident_bytes()
        sgd = tbe_training.EmbOptimType.EXACT_SGD
        module = build([(rows, 128)], "cached", optimizer=sgd, cache_load_factor=0.05)
        (table,) = module.split_embedding_weights()
        ids = torch.arange(rows - 1, 0, -80, device="cuda")
        offsets, before = torch.arange(len(ids) + 1, device="cuda"), table[ids - 39]
        for shift in range(40):
            module(ids - shift, offsets).sum().backward()
        assert module.cache_statistics().bytes_written > 0
        torch.testing.assert_close(table[ids - 39], before - 0.1)
        assert 0.95 < (resident_bytes() - at_first) / table.nbytes < 1.05
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
