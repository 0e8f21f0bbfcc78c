"""What holds across the wheels, in one process or a fresh one."""

import os

import pytest
import torch

from oprack import core, cutlass_quantize, jagged_cumsum, moe_gather
from oprack.testing.processes import python_output, run_python

OVERFLOWING = "torch.full((3,), 2**30, dtype=torch.int32, device='cuda')"


def run_code(code, **env):
    prelude = "import torch\nfrom oprack import core, jagged_cumsum\n"
    return run_python("-c", prelude + code, **env)


def test_listed_ops_are_the_registered_and_exported_ones():
    modules = core.load_all()
    registered = {
        name.removeprefix("oprack::")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("oprack::") and not name.startswith("oprack::_")
    }
    listed = {op: plugin.feature for plugin in core.list_plugins() for op in plugin.ops}
    classes = {f"{kind}TableBatchedEmbeddingBagsCodegen" for kind in ("Split", "Dense", "IntNBit")}
    assert set(listed) == registered | classes | {"Regroup", "QuantizedExperts"}
    for op, feature in listed.items():
        assert op in modules[feature].__all__
        assert core.get_op(op) is getattr(modules[feature], op)


def test_doctor_passes_every_wheel():
    report = python_output("-m", "oprack.core", "doctor")
    where = "cpu and cuda" if torch.cuda.is_available() else "cpu"
    assert report.count(f"self-test: passed on {where}\n") == len(core.list_plugins()) > 0
    assert f"torch   {torch.__version__}" in report


@pytest.mark.gpu
def test_doctor_names_the_portable_gemms_when_they_are_forced():
    report = python_output("-m", "oprack.core", "doctor", OPRACK_FORCE_GEMM_FALLBACK="1")
    assert f"GEMMs:     the portable kernels (mma.sync) on {torch.cuda.get_device_name()}" in report


def test_only_sm_90_with_a_build_for_it_gets_hoppers_gemms():
    built = "sm_90a" in "".join(cutlass_quantize.build_info()["architectures"])
    hoppers = [
        arch for arch in (80, 89, 90, 100, 120) if "Hopper" in cutlass_quantize._gemm_path(arch)
    ]
    assert hoppers == [90] * (built and os.environ.get("OPRACK_FORCE_GEMM_FALLBACK") != "1")


def test_out_of_memory_gives_the_size(device):
    huge = torch.zeros(1, dtype=torch.int32, device=device).expand(2**50)
    with pytest.raises(RuntimeError, match=f"out of memory.*allocate {2**52} bytes on {device}"):
        jagged_cumsum.asynchronous_inclusive_cumsum(huge)
    jagged_cumsum.self_test(device)


def test_batch_size_finders_recognize_running_out_of_memory(device):
    memory = pytest.importorskip("accelerate.utils.memory")
    one = torch.zeros(1, dtype=torch.int32, device=device)

    @memory.find_executable_batch_size(starting_batch_size=2)
    def run(size):
        jagged_cumsum.asynchronous_inclusive_cumsum(one.expand(2 ** (49 * size - 48)))
        return size

    assert run() == 1
    with pytest.raises(RuntimeError) as caught:
        jagged_cumsum.asynchronous_inclusive_cumsum(one.expand(2**50))
    # The words that Lightning looks for.
    words = (
        "CUDA out of memory" if device == "cuda" else "DefaultCPUAllocator: can't allocate memory"
    )
    assert len(caught.value.args) == 1 and words in caught.value.args[0]


@pytest.mark.gpu
def test_each_wheel_keeps_its_own_errors():
    jagged_cumsum.asynchronous_complete_cumsum(torch.full((3,), 2**30, dtype=torch.int32).cuda())
    moe_gather.self_test("cuda")
    moe_gather.check_errors()
    with pytest.raises(RuntimeError, match="overflows"):
        jagged_cumsum.check_errors()


@pytest.mark.gpu
def test_sync_checks_raise_from_the_guilty_call():
    code = f"jagged_cumsum.asynchronous_complete_cumsum({OVERFLOWING})"
    assert "overflows int32" in run_code(code, OPRACK_SYNC_CHECKS="1").stderr


@pytest.mark.gpu
def test_the_first_call_can_be_in_a_capture_or_a_forked_child():
    code = f"""
import os
core.load_all()
jagged_cumsum.self_test("cpu")
if os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
lengths = {OVERFLOWING}
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    offsets = jagged_cumsum.asynchronous_complete_cumsum(lengths)
graph.replay()
print(offsets.tolist())
jagged_cumsum.check_errors()
"""
    done = run_code(code)
    assert done.stdout == f"[0, {2**30}, 0, 0]\n"
    assert "overflows int32 at output element" in done.stderr


@pytest.mark.gpu
def test_back_to_back_kernels_see_each_others_writes():
    """Launches overlap on Hopper, and each result reuses memory that the last call has read."""

    def chain(values):
        for _ in range(200):
            values = jagged_cumsum.asynchronous_inclusive_cumsum(values)
            values = jagged_cumsum.asynchronous_exclusive_cumsum(values) % 3
        return values

    for size in (1000, 50_000):
        start = torch.randint(3, (size,))
        on_gpu = start.cuda()
        torch.cuda._sleep(200_000_000)
        assert torch.equal(chain(on_gpu).cpu(), chain(start))
