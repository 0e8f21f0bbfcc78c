"""The path for GPUs other than sm_90, forced in a process of its own."""

from pathlib import Path

import pytest

from oprack.testing.processes import run_python

pytestmark = pytest.mark.gpu


def run_forced(*arguments):
    done = run_python(*arguments, OPRACK_FORCE_GEMM_FALLBACK="1")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_it_warns_once():
    code = "from oprack.cutlass_quantize import self_test; self_test('cuda'); self_test('cuda')"
    assert run_forced("-W", "always", "-c", code).count("slow dequantize and matmul path") == 1


@pytest.mark.parametrize("file", ["test_gemm.py", "test_int8.py", "test_int4.py"])
def test_it_is_right_and_does_not_wait(file):
    chosen = "matches_reference or cuda_graph or bad_contents or nan or round or autocast"
    path = Path(__file__).with_name(file)
    printed = run_forced("-m", "pytest", "-p", "no:cacheprovider", path, "-m", "gpu", "-k", chosen)
    assert " passed" in printed
