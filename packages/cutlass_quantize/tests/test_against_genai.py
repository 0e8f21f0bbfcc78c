"""FBGEMM's GenAI wheel as a second reference, on the input that it takes. It has no CPU kernels."""

import importlib

import gemm_cases as cases
import pytest
import torch
from gemm_cases import integers, scales

from oprack import cutlass_quantize as ours
from oprack.testing.tensors import describe, tensors_in, to_device

pytestmark = [pytest.mark.gpu, pytest.mark.fbgemm]
M, N, K = 200, 384, 1024


def normal(*shape):
    return torch.randn(shape).bfloat16()


def product(*rest):
    return integers(M, K), integers(N, K), *rest


OPS = {
    "quantize_fp8_per_row": lambda: (normal(2, M, K), None, torch.tensor([2.0])),
    "quantize_fp8_per_tensor": lambda: (normal(M, K), torch.tensor([3])),
    "quantize_fp8_per_col": lambda: (normal(M, K),),
    "get_fp8_per_tensor_scale": lambda: (normal(4, M, K), torch.tensor([1])),
    "quantize_fp8_per_tensor_fixed_scale": lambda: (normal(M, K), torch.tensor([0.005])),
    "per_tensor_quantize_i8": lambda: (normal(M * K), 0.02),
    "per_tensor_dynamic_quantize_i8": lambda: (normal(M * K),),
    "silu_mul_quantize_i8": lambda: (normal(M, K), normal(M, K), 0.02),
    "f8f8bf16_rowwise": lambda: cases.rowwise_operands((2, M), N, K, torch.float32),
    "f8f8bf16_rowwise_out": lambda: product(scales(M), scales(N), normal(M, N)),
    "f8f8bf16_rowwise_batched": lambda: (
        integers(2, M, K),
        integers(2, N, K),
        scales(2, M),
        scales(2, N),
        scales(2, N),
    ),
    "f8f8bf16_rowwise_grouped_stacked": lambda: cases.stacked_operands([40, 0, 160], N, K),
    "f8f8bf16": lambda: product(scales(1)),
    "f8f8bf16_tensorwise": lambda: product(0.3),
    "f8f8bf16_cublas": lambda: product(scales(), scales()),
    "f8f8bf16_blockwise": lambda: cases.blockwise_operands((M,), N, K),
    "f8f8bf16_groupwise": lambda: cases.groupwise_operands((M,), N, K),
    "i8i8bf16": lambda: cases.int8_operands((M,), N, K),
    "i8i8bf16_dynamic": lambda: (*cases.int8_operands((M,), N, K)[:2], scales(1)),
    "bf16i4bf16_rowwise": lambda: cases.bf16_int4_operands((2, M), N, K)[:4],
    "f8i4bf16_rowwise": lambda: cases.fp8_int4_operands((M,), N, K)[:5],
}
TRITON, HELPERS = "gemm.triton_gemm.fp8_gemm", "gen_ai.quantize"
FUNCTIONS = {
    "quantize_fp8_block": (TRITON, lambda: (normal(M, K), 128, 256, None, True, None, False)),
    "quantize_fp8_group": (TRITON, lambda: (normal(M, K), 128, torch.tensor([2.0]), None, False)),
    "int4_row_quantize_zp": (HELPERS, lambda: (normal(N, K),)),
    "int4_row_quantize": (HELPERS, lambda: (normal(N, K), 64)),
    "pack_int4": (HELPERS, lambda: (integers(N, K, dtype=torch.int8) * 3,)),
}


def assert_agree(function, theirs, arguments):
    """FBGEMM's inexact divisions round some ties the other way."""
    copies = [to_device(arguments, "cuda") for _ in range(2)]
    actual, expected = (
        tensors_in([f(*given), given]) for f, given in zip((function, theirs), copies, strict=True)
    )
    assert describe(actual) == describe(expected)
    for a, b in zip(actual, expected, strict=True):
        assert (a.double() - b.double()).norm() <= 0.01 * b.double().norm()


@pytest.mark.parametrize("name", OPS)
def test_ops(name):
    importlib.import_module("fbgemm_gpu.experimental.gen_ai")
    op, theirs = (getattr(space, name).default for space in (torch.ops.oprack, torch.ops.fbgemm))
    our_schema, their_schema = (
        [(a.name, str(a.type), a.default_value) for a in each._schema.arguments]
        for each in (op, theirs)
    )
    assert our_schema[: len(their_schema)] == their_schema
    assert_agree(op, theirs, OPS[name]())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    module, arguments = FUNCTIONS[name]
    theirs = getattr(importlib.import_module(f"fbgemm_gpu.experimental.{module}"), name)
    assert_agree(getattr(ours, name), theirs, arguments())
