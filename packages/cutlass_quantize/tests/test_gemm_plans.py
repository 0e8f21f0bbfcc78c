"""The planner, asked about an H100, and on a GPU every kind of plan that it makes."""

import functools
import itertools
import math
import re

import gemm_cases as cases
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from oprack import cutlass_quantize as ops
from oprack.cutlass_quantize._native import gemm_candidates, gemm_costs, plan_gemm
from oprack.testing import assert_same_bits
from oprack.testing.tensors import poisoned_allocations

KINDS = ["fp8", "fp8_precise", "fp8_blocks", "int8", "bf16_int4", "fp8_int4"]
SIZES = st.integers(1, 300) | st.integers(1, 60_000)


@functools.cache
def smallest_of_each_kind():
    """Ragged shapes, by the kernel, sharing, split and residency that they get."""
    ms = [
        5,
        13,
        30,
        45,
        62,
        90,
        125,
        155,
        190,
        220,
        250,
        310,
        380,
        445,
        505,
        635,
        765,
        1020,
        1530,
        2040,
        4090,
    ]
    ns = [72, 520, 1272, 2040, 4088, 6136, 8184, 16376]
    shapes = sorted(itertools.product(ms, ns, [264, 1000, 4040, 8100]), key=math.prod)
    found = {}
    for name, groups in [*((name, 1) for name in KINDS), ("fp8", 3)]:
        for m, n, k in shapes:
            plan = plan_gemm(name, m, n, k, groups, groups > 1)
            kind = f"{plan['kernel']}-{plan['share']}-{plan['split']}-{plan['resident']}"
            found.setdefault(kind + "-grouped" * (groups > 1), (name, m, n, k, groups))
    return found


def test_every_compiled_kernel_is_chosen_somewhere():
    compiled = {name for name in gemm_costs() if re.search(r"\dx\d", name)} | {"ping_pong"}
    assert {kind.split("-")[0] for kind in smallest_of_each_kind()} == compiled


@given(
    st.sampled_from(KINDS),
    SIZES,
    SIZES,
    SIZES,
    st.integers(1, 9),
    st.booleans(),
    st.sampled_from([2, 15, 16, 78, 114, 132]),
)
def test_every_candidate_can_run(name, rows, n, k, groups, uneven, sm_count):
    groups, uneven = (groups, uneven) if name in ("fp8", "fp8_precise") else (1, False)
    shape = name, rows * groups, n, k, groups, uneven, sm_count
    assert plan_gemm(*shape) in gemm_candidates(*shape)
    for plan in gemm_candidates(*shape):
        assert_can_run(plan, name, rows, n, k, groups, uneven, sm_count)


def assert_can_run(plan, name, rows, n, k, groups, uneven, sm_count):
    if plan["kernel"] == "ping_pong":
        assert (name, groups, uneven, n % 8) == ("fp8", 1, False, 0)
        return
    cluster = plan["split"] * (1 if plan["share"] == "nothing" else 2)
    assert cluster in (1, 2, 4, 8)
    assert 0 < plan["blocks"] <= sm_count * plan["resident"]
    assert plan["blocks"] % cluster == 0
    if plan["split"] > 1:  # Each block has some of k, and exactly one tile.
        rows, n = (n, rows) if plan["swaps_ab"] else (rows, n)
        tiles = groups * math.ceil(rows / plan["tokens"]) * math.ceil(n / plan["channels"])
        assert not uneven
        assert plan["split"] <= math.ceil(k / 128)
        assert plan["blocks"] == tiles * plan["split"]


@pytest.mark.parametrize("name", KINDS)
def test_decoding_keeps_most_sms_busy(name):
    for n in (1280, 4096, 8192):
        plan = plan_gemm(name, 16, n, 8192)
        assert plan["tokens"] <= 32
        assert plan["blocks"] >= 64


def test_grouped_tiles_follow_the_rows_of_a_group():
    tokens = [plan_gemm("fp8", m, 2048, 5120, 16, True)["tokens"] for m in (128, 1024, 16384)]
    assert tokens[0] <= 32 < tokens[1] < tokens[2]


def check_product(op, exact, arguments):
    with poisoned_allocations():
        result = op(*arguments)
    cases.assert_within_an_ulp(result, exact(*arguments))
    assert_same_bits(op(*arguments), result)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", smallest_of_each_kind())
def test_each_kind_of_plan(kind):
    name, m, n, k, groups = smallest_of_each_kind()[kind]
    op, exact, operands = {
        "fp8": (ops.f8f8bf16_rowwise, cases.rowwise, cases.rowwise_operands),
        "fp8_precise": (
            ops.f8f8bf16_rowwise,
            cases.rowwise,
            functools.partial(cases.rowwise_operands, fast=False),
        ),
        "fp8_blocks": (ops.f8f8bf16_blockwise, cases.blockwise, cases.blockwise_operands),
        "int8": (ops.i8i8bf16, cases.scaled, cases.int8_operands),
        "bf16_int4": (ops.bf16i4bf16_rowwise, cases.bf16_int4, cases.bf16_int4_operands),
        "fp8_int4": (ops.f8i4bf16_rowwise, cases.fp8_int4, cases.fp8_int4_operands),
    }[name]
    with torch.device("cuda"):
        if groups > 1:
            op, exact = ops.f8f8bf16_rowwise_grouped_stacked, cases.stacked
            variants = [cases.stacked_operands([m // 5, 0, m - m // 5 - 2], n, k, 2)]
        elif name.endswith("int4"):  # Each has its own loop in the kernel.
            scales = itertools.product([32, 128], [torch.bfloat16, torch.float32])
            variants = [operands((m,), n, k, *each) for each in scales]
        elif name == "fp8_blocks":
            blocks = [(1, 128, 128), (128, 128, 128), (3, 256, 512), (m, n, k)]
            variants = [operands((m,), n, k, each) for each in blocks]
            x, w, *scales = variants[0][:4]  # The same, laid out as the groupwise GEMM has them.
            groupwise = ops.f8f8bf16_groupwise(x, w, *(each.T.contiguous() for each in scales))
            assert_same_bits(groupwise, op(*variants[0]))
        else:
            variants = [operands((m,), n, k)]
    for arguments in variants:
        check_product(op, exact, arguments)
