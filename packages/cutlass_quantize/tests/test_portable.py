"""The portable GEMM: its plans on the cards that people own, and each of its kernels.

On Hopper, most of it runs only with OPRACK_FORCE_GEMM_FALLBACK, in a process of its own.
"""

import contextlib
import os
from pathlib import Path

import experts_cases
import gemm_cases as cases
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from oprack import cutlass_quantize as ops
from oprack.cutlass_quantize._native import grouped_kernel_pays, plan_slabs, portable_candidates
from oprack.cutlass_quantize._runtime.kernels import kernel_library
from oprack.testing import assert_same_bits, poisoned_allocations, to_device
from oprack.testing.processes import run_python

KINDS = "bf16", "fp8", "fp8_precise", "fp8_blocks", "int8", "bf16_int4", "fp8_int4"
# The architecture, the SMs, and the KB of shared memory that a block can have.
CARDS = {
    "A100": (80, 108, 163),
    "RTX 3090": (86, 82, 99),
    "RTX 4090": (89, 128, 99),
    "L40S": (89, 142, 99),
    "H100": (90, 132, 227),
    "B200": (100, 148, 227),
    "RTX 5090": (120, 170, 99),
}
SIZES = st.integers(1, 300) | st.integers(1, 40_000)
E5M2 = torch.float8_e5m2
FORCED = os.environ.get("OPRACK_FORCE_GEMM_FALLBACK") == "1"


def candidates(card, kind, *shape, **options):
    arch, sm_count, kilobytes = CARDS[card]
    options = {"rare": kind == "fp8_int4", "has_clusters": arch >= 90} | options
    return portable_candidates(
        kind, *shape, sm_count=sm_count, shared_bytes=kilobytes << 10, **options
    )


def chosen(*arguments, **options):
    return min(candidates(*arguments, **options), key=lambda plan: plan["ns"])


@pytest.mark.parametrize("card", CARDS)
@given(st.sampled_from(KINDS), SIZES, SIZES, SIZES, st.integers(1, 300), st.booleans())
def test_every_plan_fits_the_card_and_covers_the_output(card, kind, m, n, k, groups, rare):
    arch, _, kilobytes = CARDS[card]
    plans = candidates(card, kind, m, n, k, groups, groups > 1, rare=rare or kind == "fp8_int4")
    assert plans
    for plan in plans:
        assert plan["shared_bytes"] <= kilobytes << 10 and 0 < plan["ns"] < float("inf")
        assert plan["split"] == 1 or arch >= 90
        # Each group but the last may have a single row.
        singles = min(groups - 1, m)
        down = singles + -(-(m - singles) // plan["tokens"])
        assert plan["blocks"] >= down * -(-n // plan["channels"]) * plan["split"]


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("kind", ["fp8", "int8", "bf16_int4"])
def test_plans_suit_decoding_and_prefill(card, kind):
    for n, k in [(4096, 4096), (14336, 4096), (4096, 14336)]:
        for m in (1, 16):
            plan = chosen(card, kind, m, n, k)
            assert plan["tokens"] <= 16 and plan["blocks"] >= CARDS[card][1] / 2
        assert chosen(card, kind, 4096, n, k)["tokens"] >= 64


@pytest.mark.parametrize("card", CARDS)
@given(st.sampled_from(KINDS), SIZES, SIZES, SIZES)
def test_slabs_take_at_most_64_mb(card, kind, m, n, sixteenths):
    if plan := plan_slabs(kind, m, n, 16 * sixteenths, *CARDS[card][:2]):
        assert plan["bytes"] <= 60e6 and m >= 512


def test_slabs_serve_where_cublas_is_quicker():
    def cards_for(kind):
        return {
            name for name, card in CARDS.items() if plan_slabs(kind, 2048, 14336, 4096, *card[:2])
        }

    assert cards_for("bf16_int4") == set(CARDS) and cards_for("int8") == set()
    assert cards_for("fp8") == {"A100", "RTX 3090", "H100", "B200"}


def test_experts_leave_the_portable_kernel_once_wide_tiles_fill_hopper():
    assert not grouped_kernel_pays(8, 1536, 128) and not grouped_kernel_pays(2, 4096, 8)
    assert grouped_kernel_pays(128, 1536, 128) and grouped_kernel_pays(512, 4096, 8)


@contextlib.contextmanager
def candidate(number):
    kernel_library.oprack_force_gemm_candidate(number)
    try:
        with poisoned_allocations():
            yield
    finally:
        kernel_library.oprack_force_gemm_candidate(-1)


@pytest.fixture
def portable():
    if not FORCED and torch.cuda.get_device_capability() == (9, 0):
        pytest.skip("test_it_passes_on_hopper_too runs it")


def in_e5m2(arguments, *positions):
    return [each.to(E5M2) if i in positions else each for i, each in enumerate(arguments)]


ROWWISE = ops.f8f8bf16_rowwise, cases.rowwise
BLOCKWISE = ops.f8f8bf16_blockwise, cases.blockwise
INT4 = ops.bf16i4bf16_rowwise, cases.bf16_int4
BF16 = torch.bfloat16
# The planner's kind, whether it is rare, the op, its reference, and a maker of its operands.
PRODUCTS = {
    "fp8": ("fp8", False, *ROWWISE, lambda *s: cases.rowwise_operands(*s, torch.float16)),
    "e5m2 x": ("fp8", True, *ROWWISE, lambda *s: in_e5m2(cases.rowwise_operands(*s), 0)),
    "e5m2": ("fp8", True, *ROWWISE, lambda *s: in_e5m2(cases.rowwise_operands(*s), 0, 1)),
    "blocks": (
        "fp8_blocks",
        False,
        *BLOCKWISE,
        lambda *s: cases.blockwise_operands(*s, (3, 7, 256)),
    ),
    "odd blocks": (
        "fp8_blocks",
        True,
        *BLOCKWISE,
        lambda *s: cases.blockwise_operands(*s, (1, 64, 50)),
    ),
    "int8": ("int8", False, ops.i8i8bf16, cases.scaled, cases.int8_operands),
    "int4 32": (
        "bf16_int4",
        False,
        *INT4,
        lambda *s: cases.bf16_int4_operands(*s, 32, BF16, bias=BF16),
    ),
    "int4 64": ("bf16_int4", False, *INT4, lambda *s: cases.bf16_int4_operands(*s, 64, BF16)),
    "int4 256": ("bf16_int4", False, *INT4, lambda *s: cases.bf16_int4_operands(*s, 256, BF16)),
    "int4 20": ("bf16_int4", True, *INT4, lambda *s: cases.bf16_int4_operands(*s, 20, BF16)),
    "int4 fp32": (
        "bf16_int4",
        True,
        *INT4,
        lambda *s: cases.bf16_int4_operands(*s, 128, torch.float32),
    ),
    "fp8 int4": ("fp8_int4", True, ops.f8i4bf16_rowwise, cases.fp8_int4, cases.fp8_int4_operands),
}


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3, 200, 8352), (150, 331, 1057)], ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
def test_each_kernel(portable, name, shape):
    (kind, rare, op, exact, operands), (m, n, k) = PRODUCTS[name], shape
    with torch.device("cuda"):
        arguments = operands((m,), n, k)
    expected = exact(*arguments)
    for number in range(len(portable_candidates(kind, m, n, k, rare=rare))):
        with candidate(number):
            cases.assert_within_an_ulp(result := op(*arguments), expected)
            assert_same_bits(op(*arguments), result)


@pytest.mark.gpu
@pytest.mark.parametrize("format", experts_cases.FORMATS)
def test_each_kernel_on_experts(portable, format):
    arguments = experts_cases.operands(format, 40, 2, 3, 1040, 1056, bias=True, skipped=1)
    expected, on_gpu = experts_cases.reference(*arguments), to_device(arguments, "cuda")
    for number in range(24):
        with candidate(number):
            experts_cases.assert_near(ops.fused_experts(*on_gpu), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8", "e5m2 x", "e5m2", "int4 32", "int4 20"])
@pytest.mark.parametrize("shape", [(2200, 4100, 528), (600, 2504, 8192)], ids=str)
def test_slabs(portable, name, shape):
    (_, _, op, exact, operands), (m, n, k) = PRODUCTS[name], shape
    with torch.device("cuda"):
        arguments = operands((2, m // 2), n, k)
    with poisoned_allocations():
        cases.assert_within_an_ulp(op(*arguments), exact(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [cases.E4M3, E5M2])
@pytest.mark.parametrize("m", [1, 600])
def test_every_fp8_value_comes_through(portable, dtype, m):
    with torch.device("cuda"):
        codes = torch.arange(1024).to(torch.uint8).view(dtype)
        w, x = torch.zeros(1024, 16).to(dtype), torch.ones(m, 16).to(cases.E4M3)
        w.view(torch.uint8)[torch.arange(1024), torch.arange(1024) // 256 * 5] = codes.view(
            torch.uint8
        )
        result = ops.f8f8bf16_rowwise(x, w, torch.ones(m), torch.ones(1024))
    torch.testing.assert_close(result, codes.to(BF16).expand(m, -1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 2048])
@pytest.mark.parametrize("k", [8192, 8190])
@pytest.mark.parametrize("name", ["fp8", "int4 64"])
def test_a_call_takes_at_most_64_mb_more(portable, name, k, m):
    _, _, op, exact, operands = PRODUCTS[name]
    with torch.device("cuda"):
        arguments = operands((m,), 16_384, k)
    op(*arguments)  # cuBLAS gets its workspace.
    torch.cuda.reset_peak_memory_stats()
    before, result = torch.cuda.memory_allocated(), op(*arguments)
    assert torch.cuda.max_memory_allocated() - before - result.nbytes <= 64e6
    cases.assert_within_an_ulp(result, exact(*arguments))


@pytest.mark.gpu
@pytest.mark.skipif(FORCED, reason="this process has the portable kernels already")
@pytest.mark.parametrize(
    "file", ["test_portable.py", "test_gemm.py", "test_int8.py", "test_int4.py", "test_experts.py"]
)
def test_it_passes_on_hopper_too(file):
    some = "matches_reference or cuda_graph or bad_contents or nan or round or autocast or uneven"
    options = ["-p", "no:cacheprovider", "-m", "gpu", *["-k", some] * (file != "test_portable.py")]
    done = run_python(
        "-m", "pytest", Path(__file__).with_name(file), *options, OPRACK_FORCE_GEMM_FALLBACK="1"
    )
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr
