"""An exported program holds the internal ops of its forward, so their schemas are stored formats.

Run as a script, this saves a new sample under the name that it is given.
"""

import copy
import functools
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from oprack import (
    cutlass_quantize,
    jagged_cumsum,
    moe_gather,
    permute_embeddings,
    rowwise_quantize,
    tbe_inference,
    tbe_training,
)
from oprack.testing import assert_same_bits

# These serve only a backward, a constructor or the cache, or the programs of older samples.
NEVER_EXPORTED = ("_backward", "_gradient", "_update", "_tbe_lookup", "_int_nbit_quantize")
NEVER_EXPORTED += ("_pinned_empty", "_cache", "_cached_forward", "_move_expert_rows")
# TorchScript files hold this one; see the saved samples of tbe_inference.
NEVER_EXPORTED += ("_int_nbit_forward",)

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 exported them")


class EveryInternalOp(nn.Module):
    def __init__(self):
        super().__init__()
        bag = nn.EmbeddingBag.from_pretrained(torch.arange(40.0).view(5, 8), False, mode="sum")
        self.tables = tbe_training.SplitTableBatchedEmbeddingBagsCodegen.from_embeddings([bag])

    def forward(self, x, ids, offsets):
        shared = {"vbe_output": x.new_zeros(20), "vbe_output_offsets": offsets[None, 1:2]}
        pooled = self.tables(ids, offsets, None, None, [[2]], **shared)
        values, _ = jagged_cumsum.dense_to_jagged(x.view(2, 2, 16), [offsets], total_L=4)
        (swapped,) = permute_embeddings.regroup_keyed_tensor(
            [x], [["a", "b"]], [[4, 12]], [["b", "a"]]
        )
        rows, plan = moe_gather.dispatch(x, ids[:, None], 5)
        q, scale = cutlass_quantize.quantize_fp8_per_row(x)
        batched = q[None], q[None], scale, scale
        return [
            pooled,
            values,
            swapped,
            moe_gather.combine(rows, plan),
            cutlass_quantize.f8f8bf16_cublas(q, q),
            cutlass_quantize.f8f8bf16_cublas(q, q, output=x.new_zeros(4, 4).bfloat16()),
            cutlass_quantize.f8f8bf16_rowwise_batched(*batched),
            cutlass_quantize.f8f8bf16_rowwise_batched(
                *batched, output=x.new_zeros(1, 4, 4).bfloat16()
            ),
        ]


class Layer(nn.Module):
    def __init__(self, format="fp8"):
        super().__init__()
        plain = nn.Linear(16, 8, bias=False)
        plain.weight = nn.Parameter(torch.arange(128.0).view(8, 16))
        self.layer = cutlass_quantize.quantize_model(plain, format)

    def forward(self, x, ids, offsets):
        return self.layer(x)


class Layers(Layer):
    def __init__(self):
        super().__init__()
        plain = cutlass_quantize.dequantize_model(self.layer)
        self.layer = nn.ModuleList(
            cutlass_quantize.quantize_model(copy.deepcopy(plain), format)
            for format in ("block_fp8", "int8")
        )

    def forward(self, x, ids, offsets):
        return [layer(x) for layer in self.layer]


class Experts(nn.Module):
    def forward(self, x, ids, offsets):
        weights = torch.arange(5 * 16 * 16).view(5, 16, 16).sin()
        return cutlass_quantize.fused_experts(x, ids[:, None], x[:, :1], weights, weights[..., :8])


class Serving(nn.Module):
    def __init__(self):
        super().__init__()
        kind = tbe_inference.IntNBitTableBatchedEmbeddingBagsCodegen
        self.tables = kind.from_trained(EveryInternalOp().tables, tbe_inference.SparseType.INT4)

    def forward(self, x, ids, offsets):
        return [
            self.tables(ids, offsets),
            rowwise_quantize.QuantizedCommCodec(rowwise_quantize.SparseType.FP8).encode(x.tanh()),
            rowwise_quantize.mx4_to_fp32(rowwise_quantize.fp32_to_mx4(x)),
            jagged_cumsum.jagged_dense_elementwise_mul(x, [offsets], x.view(2, 2, 16))[0],
            jagged_cumsum.jagged_dense_elementwise_add_jagged_output(
                x, [offsets], x.view(2, 2, 16)
            )[0],
        ]


# By the end of a sample's name.
MODULES = {
    "internal-ops": EveryInternalOp,
    "fp8-layer": Layer,
    "8-bit-layers": Layers,
    "int4-layer": functools.partial(Layer, "int4"),
    "serving": Serving,
    "experts": Experts,
}
SAVED = Path(__file__).with_name("saved")
SAMPLES = sorted(path for ending in MODULES for path in SAVED.glob(f"*-{ending}.pt2"))


def module_of(path):
    return MODULES[Path(path).stem.split("-", 1)[1]]()


def inputs():
    return torch.randn(4, 16), torch.tensor([4, 0, 3, 3]), torch.tensor([0, 2, 4])


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
@torch.no_grad()
def test_a_sample_gives_what_the_functions_give(sample):
    arguments = inputs()
    assert_same_bits(torch.export.load(sample).module()(*arguments), module_of(sample)(*arguments))


def test_the_samples_have_every_internal_op_of_a_forward():
    names = torch._C._dispatch_get_all_op_names()
    internal = {name.replace("::", ".") for name in names if name.startswith("oprack::_")}
    wanted = {f"{name}.default" for name in internal if not name.endswith(NEVER_EXPORTED)}
    saved = {str(node.target) for path in SAMPLES for node in torch.export.load(path).graph.nodes}
    assert wanted and wanted <= saved


if __name__ == "__main__":
    with torch.no_grad():
        program = torch.export.export(module_of(sys.argv[1]), inputs())
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It has the paths of the machine.
    torch.export.save(program, sys.argv[1])
