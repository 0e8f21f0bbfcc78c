"""The module: its forward, options and bad input."""

import os

import pytest
import torch
from quantized_tables import (
    CASES,
    FP16,
    FP32,
    INT4,
    INT8,
    MEAN,
    MIXED,
    UNPOOLED,
    assert_close,
    batch_for,
    build,
    expected_of,
)
from torch import tensor

from oprack import tbe_inference
from oprack.tbe_inference import (
    BoundsCheckMode,
    EmbeddingLocation,
    IntNBitTableBatchedEmbeddingBagsCodegen,
    SparseType,
    rounded_row_size_in_bytes,
)
from oprack.testing import assert_same_bits, to_device
from oprack.testing.processes import python_output

HOST = EmbeddingLocation.HOST


@pytest.mark.parametrize("name", CASES)
def test_forward(device, name):
    """On a GPU, the second table is in pinned memory, and the inputs come from the CPU."""
    case = CASES[name]
    module = build(case.shapes, device, managed=[1], **case.options)
    batch = batch_for(module, case.size, case.longest)
    factors = torch.randn(len(batch[0])) if case.weighted else None
    assert_close(module(*batch, factors), expected_of(module, *batch, factors))
    tbe_inference.check_errors()
    assert module.bounds_check_warning == 0


def test_a_worked_example(device):
    codes = tensor([[0x21, 0xF0], [0x00, 0x11]], dtype=torch.uint8)
    headers = tensor([[0.5, -1], [2, 10]]).half().view(torch.uint8)
    module = build([(2, 4, INT4)], device, weight_lists=[(codes, headers)], **MEAN)
    output = module(tensor([0, 1, -1, 0]), tensor([0, 1, 1, 3, 4]), tensor([1, 3, 5, 2.0]))
    assert output.tolist() == [[-0.5, 0, -1, 6.5], [0] * 4, [15, 15, 18, 18], [-1, 0, -2, 13]]


@pytest.mark.parametrize("options", [{}, MEAN, UNPOOLED], ids=["sum", "mean", "unpooled"])
@pytest.mark.parametrize("longest", [5, 900])
def test_pruned_ids(device, options, longest):
    remappings = [torch.randint(-1, 9, (50,)), None, torch.randint(-1, 5, (3,), dtype=torch.int32)]
    shapes = [(9, 16, INT8), (20, 16, INT4), (5, 16, FP16)]
    module = build(
        shapes, device, index_remapping=remappings, feature_table_map=[2, 0, 1, 0], **options
    )
    batch = batch_for(module, 3, longest)
    assert_close(module(*batch), expected_of(module, *batch, None, remappings))
    assert module.bounds_check_warning == 0


@pytest.mark.parametrize("options", [{}, UNPOOLED], ids=["pooled", "unpooled"])
def test_bad_ids_read_zeros_and_are_reported(device, options):
    def run(mode):
        torch.manual_seed(0)
        module = build([(4, 8, INT8), (3, 8, FP32)], device, bounds_check_mode=mode, **options)
        batch = tensor([1, 3, -1, 0, 3, 2, -1, -1]), tensor([0, 2, 3, 5, 6])
        given = to_device(batch, device)
        output = module(*given)
        tbe_inference.check_errors()
        assert_same_bits(given, batch)
        assert_close(output, expected_of(module, *batch))
        return int(module.bounds_check_warning)

    message = r"indices\[4\] is 3, outside \[0, 3\), the rows of table 1 \(t1\)"
    with pytest.warns(UserWarning, match=message):
        assert run(BoundsCheckMode.WARNING) == 1
    assert run(BoundsCheckMode.IGNORE) == run(BoundsCheckMode.NONE) == 0
    with pytest.raises(RuntimeError, match=r"outside|offsets give"):
        run(BoundsCheckMode.FATAL)


def test_stray_padding_is_counted_once_for_all_types(device):
    module = build(MIXED, device)
    with pytest.warns(UserWarning, match=r"indices\[6\] is 2, but lies in the padding"):
        module(tensor([0, 0, 0, 0, 0, -1, 2]), torch.arange(6))
        tbe_inference.check_errors()
    assert module.bounds_check_warning == 1


def test_a_gradient_is_refused_and_inference_mode_works(device):
    module = build(MIXED, device)
    batch = to_device(batch_for(module, 2, 3), device)
    factors = torch.ones(len(batch[0]), device=device, requires_grad=True)
    output = module(*batch, factors)
    with pytest.raises(RuntimeError, match="not differentiable; quantized tables are for serving"):
        output.sum().backward()
    with torch.inference_mode():
        assert_same_bits(module(*batch), output)


def test_the_meta_device():
    module = build(MIXED, "meta")
    assert module(
        torch.empty(9, device="meta").int(), torch.empty(16, device="meta").int()
    ).shape == (3, 72)


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ((4, 3, INT4, HOST), {}, "table 0: 3 values of INT4 are no whole bytes"),
        ((4, 8, SparseType.FP8, HOST), {}, "a table's type=FP8 is not supported"),
        ((4, 8, INT8, EmbeddingLocation.MANAGED_CACHING), {}, "MANAGED_CACHING is not supported"),
        ((4, 8, INT8, EmbeddingLocation.DEVICE), {"device": "cpu"}, "but embedding_specs asks for"),
        ((-1, 8, INT8, HOST), {}, "has -1 rows of width 8"),
        ((4, 8, INT8, HOST), {"output_dtype": INT8}, "output_dtype=INT8 is not supported"),
        ((4, 8, INT8, HOST), {"reverse_qparam": True}, "reverse_qparam=True is not supported"),
        ((4, 8, INT8, HOST), {"scale_bias_size_in_bytes": 8}, "scale_bias_size_in_bytes=8 is not"),
        ((4, 8, INT8, HOST), {"row_alignment": 12}, "row_alignment must be a power of two"),
        ((4, 8, INT8, HOST), {"feature_table_map": [1]}, "feature_table_map must name each"),
        ((4, 8, INT8, HOST), {"index_remapping": [tensor([0, 4])]}, "names row 4 of table 0"),
        ((4, 8, INT8, HOST), {"index_remapping": [tensor([0.0])]}, "int32 or int64"),
        ((4, 8, INT8, HOST), {"cache_set": 3}, "unexpected keyword argument 'cache_set'"),
    ],
)
def test_bad_options_are_named(spec, options, message):
    with pytest.raises(Exception, match=f"^IntNBitTableBatchedEmbeddingBagsCodegen: .*{message}"):
        IntNBitTableBatchedEmbeddingBagsCodegen([("a", *spec)], **options)


def test_row_sizes():
    assert [rounded_row_size_in_bytes(20, kind, 16) for _, _, kind in MIXED] == [32, 16, 16, 48, 80]
    assert [rounded_row_size_in_bytes(20, kind, 1) for _, _, kind in MIXED] == [24, 14, 9, 40, 80]


def test_every_instruction_set_gives_the_same_bits():
    code = """
import hashlib, torch, quantized_tables as q
torch.manual_seed(0)
for case in q.CASES.values():
    module, *batch = q.inputs_of(case)
    print(hashlib.sha1(bytes(module(*batch).untyped_storage())).hexdigest())
"""
    outputs = {
        python_output("-c", code, OPRACK_CPU_ISA=isa, PYTHONPATH=os.path.dirname(__file__))
        for isa in ("baseline", None)
    }
    assert len(outputs) == 1


@pytest.mark.large
def test_a_table_of_more_than_2_32_bytes(device):
    location = HOST if device == "cpu" else EmbeddingLocation.DEVICE
    specs = [("", 2**25, 128, INT8, location), ("", 3, 8, FP32, location)]
    module = IntNBitTableBatchedEmbeddingBagsCodegen(specs, device=device)
    module.initialize_weights()
    (codes, scale, _), (floats, _, _) = module.split_embedding_weights_with_scale_bias(2)
    codes[-1], scale[-1] = 3, 2
    floats.view(torch.float32)[2] = 6
    assert (module(tensor([2**25 - 1, 2]), tensor([0, 1, 2])) == 6).all()
