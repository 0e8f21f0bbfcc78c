"""The module under each of torch's tracers and compilers."""

import io

import pytest
import torch
from quantized_tables import MIXED, batch_for, build
from torch import nn

from oprack import tbe_inference
from oprack.testing import assert_same_bits, to_device


class Model(nn.Module):
    """TorchRec calls `forward` itself on tables that it has not registered."""

    def __init__(self, device):
        super().__init__()
        self.tables = build(MIXED, device)
        self.unregistered = [build(MIXED, device, managed=[0])]

    def forward(self, indices, offsets):
        hidden = self.unregistered[0].forward(indices=indices, offsets=offsets)
        return self.tables(indices, offsets) + hidden


class LeafTracer(torch.fx.Tracer):
    def is_leaf_module(self, module, name):
        return name == "tables"


def scripted(module):
    return torch.jit.load(io.BytesIO(torch.jit.script(module).save_to_buffer()))


def exported(model, batch):
    sizes = [{0: torch.export.Dim.DYNAMIC}, {0: 5 * torch.export.Dim("samples") + 1}]
    return torch.export.export(model, batch, dynamic_shapes=sizes)


def exported_and_loaded(model, batch):
    torch.export.save(exported(model, batch), file := io.BytesIO())
    return torch.export.load(file).module()


def aot_compiled(model, batch):
    package = torch._inductor.aoti_compile_and_package(exported(model, batch))
    return torch._inductor.aoti_load_package(package)


WAYS = {
    "fx": lambda model, _: torch.fx.symbolic_trace(model),
    "fx, then script": lambda model, _: scripted(torch.fx.symbolic_trace(model)),
    "fx leaf, then script": lambda model, _: scripted(
        torch.fx.GraphModule(model, LeafTracer().trace(model))
    ),
    "jit.trace": lambda model, example: torch.jit.trace(model, example),
    "export": exported_and_loaded,
    "AOTInductor": aot_compiled,
    "compile": lambda model, _: torch.compile(model, fullgraph=True, dynamic=True),
}


@pytest.mark.parametrize("way", WAYS)
def test_other_batches_give_the_eager_bits(device, way):
    model = Model(device)
    first, *others = (to_device(batch_for(model.tables, size, 5), device) for size in (4, 9, 2))
    traced = WAYS[way](model, first)
    for batch in others:
        assert_same_bits(traced(*batch), model(*batch))


def test_a_scripted_module_keeps_its_methods(device):
    module = build(MIXED, device, weight_lists=None)
    copy = scripted(module)
    for each in (module, copy):
        each.initialize_weights()
        each.split_embedding_weights_with_scale_bias(1)[0][1].fill_(60)
    assert_same_bits(copy.split_embedding_weights(), module.split_embedding_weights())
    batch = batch_for(module, 3, 4)
    assert copy(*batch).any()
    assert_same_bits(copy(*batch), module(*batch))


@pytest.mark.gpu
def test_a_cuda_graph():
    model = Model("cuda")
    indices, offsets = to_device(batch_for(model.tables, 4, 5), "cuda")
    static, graph = torch.zeros_like(indices), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = model(static, offsets)
    static.copy_(indices)
    graph.replay()
    assert_same_bits(output, model(indices, offsets))


def test_an_exported_program_changes_nothing_and_still_warns(device):
    module = build(MIXED, device)
    indices, offsets = to_device(batch_for(module, 4, 5), device)
    program = exported(module, (indices, offsets)).run_decompositions()
    assert "auto_functionalized" not in str(program.graph)
    with pytest.warns(UserWarning, match="is 99, outside"):
        program.module()(torch.full_like(indices, 99), offsets)
        tbe_inference.check_errors()
