"""Every op's test of running out of host memory, in a process whose allocations can fail."""

import re
import subprocess
from pathlib import Path

from oprack.testing.processes import python_output

HERE = Path(__file__).parent


def test_each_allocation_of_each_op_fails_in_turn(tmp_path):
    library = tmp_path / "failing_allocator.so"
    source = HERE / "failing_allocator.cpp"
    subprocess.run(
        ["c++", "-O2", "-std=c++20", "-shared", "-fPIC", source, "-o", library], check=True
    )
    folders = sorted(HERE.parents[1].glob("packages/*/tests"))
    chosen = ["-k", "out_of_host_memory or without_memory", "-m", "not gpu"]
    report = python_output("-m", "pytest", "-q", *chosen, *folders, LD_PRELOAD=str(library))
    assert "skipped" not in report, report
    assert int(re.findall(r"(\d+) passed", report)[-1]) >= 75
