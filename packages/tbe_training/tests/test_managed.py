"""Tables in pinned host memory."""

import copy
import pickle

import pytest
import torch
from tbe_twin import ADAM, FUSED, Twin, batch_for, build, name_of, stored

from oprack.tbe_training import EmbOptimType, PoolingMode, SparseType, is_uvm_tensor
from oprack.testing import assert_same_bits

SHAPES, MIXED = [(50, 8), (7, 8), (90, 8)], ["managed", "cuda", "managed"]


def test_layout_is_fbgemms():
    optimizer = EmbOptimType.PARTIAL_ROWWISE_ADAM
    module = build(SHAPES, MIXED, optimizer=optimizer, device="meta")
    sizes = {name: len(t) for name, t in module.state_dict().items() if name[-3:] in ("dev", "uvm")}
    assert sizes == {
        "weights_dev": 56,
        "weights_uvm": 1120,
        "momentum1_dev": 56,
        "momentum1_uvm": 1120,
        "momentum2_dev": 147,
        "momentum2_uvm": 0,
    }
    assert module.weights_physical_offsets == [0, 0, 400]


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["managed", MIXED], ids=["all", "mixed"])
@pytest.mark.parametrize("optimizer", FUSED, ids=name_of)
@pytest.mark.parametrize(
    ("width", "options"),
    [
        (8, {}),
        (3, {"weights_precision": SparseType.FP16}),
        (600, {"pooling_mode": PoolingMode.NONE}),
    ],
)
def test_trains_to_the_same_bits_as_on_the_device(where, optimizer, width, options):
    shapes = [(rows, width) for rows, _ in SHAPES]
    ours, plain = (build(shapes, w, optimizer=optimizer, **options) for w in (where, "cuda"))
    ours.load_state_dict(plain.state_dict())
    for _ in range(2):
        indices, offsets = batch_for(plain, 100)
        results = []
        for module in (ours, plain):
            weights = torch.ones(len(indices), device="cuda", requires_grad=True)
            output = module(indices, offsets, weights)
            output.square().sum().backward()
            results.append([output, weights.grad, stored(module)])
        assert_same_bits(*results)


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_only_cuda_tensors_are_uvm_tensors(where):
    assert is_uvm_tensor(torch.ones(3, device=where)) is False


@pytest.mark.gpu
def test_managed_tables_are_uvm_tensors():
    tables = build(SHAPES, MIXED).split_embedding_weights()
    others = [tables[0].clone(), tables[0][:0], tables[0].cpu().pin_memory()]
    assert [is_uvm_tensor(t) for t in tables + others] == [True, False, True, False, False, False]


@pytest.mark.gpu
def test_tables_never_take_gpu_memory():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    module = build([(2**16, 64)], "managed", optimizer=ADAM)
    module(*batch_for(module, 9)).sum().backward()
    on_cpu = build([(2**16, 64)], optimizer=ADAM)
    on_cpu.load_state_dict(module.state_dict())
    copies = [copy.deepcopy(module), pickle.loads(pickle.dumps(module))]
    copies.append(copy.deepcopy(module).cpu().cuda().to("cuda"))
    copies.append(
        build([(2**16, 64)], "managed", optimizer=ADAM, device="meta").to_empty(device="cuda")
    )
    copies[-1].load_state_dict(on_cpu.state_dict())
    assert torch.cuda.max_memory_allocated() - before < module.weights_uvm.nbytes / 4
    for other in copies:
        assert len(other.weights_uvm) == len(other.momentum2_uvm) == 2**22
        assert_same_bits(stored(other), stored(on_cpu))
        Twin(other, steps=1).train_both(*batch_for(other, 9))


@pytest.mark.gpu
def test_mixed_tables_move_cast_compile_and_capture():
    torch.compiler.reset()
    module = build(SHAPES, MIXED, optimizer=ADAM)
    twin = Twin(module)
    for where in ("cpu", "cuda"):
        twin.train_both(*batch_for(module.to(where), 20))
    assert module.weights_placements.tolist() == [1, 0, 1]
    address = module.weights_uvm.data_ptr()
    twin.train_both(*batch_for(module, 20), call=torch.compile(module, fullgraph=True))
    assert module.weights_uvm.data_ptr() == address

    twin, batch, graph = Twin(module.bfloat16(), 3), batch_for(module, 20), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        module(*batch).sum().backward()
    graph.replay()
    twin.step(*batch, torch.ones(20, 24))
    twin.assert_same_state()


@pytest.mark.gpu
def test_too_large_a_table_is_an_error_that_the_gpu_survives():
    with pytest.raises(RuntimeError, match=r"the host is out of memory .* Tried to pin"):
        build([(2**40, 1024)], "managed", optimizer=EmbOptimType.EXACT_SGD)
    module = build(SHAPES, MIXED)
    Twin(module).train_both(*batch_for(module, 9))
