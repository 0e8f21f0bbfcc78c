"""A release's wheels under each supported Python and each supported release of torch."""

import tempfile
import zipfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import manylinux
from distributions import chosen_by
from environments import check_features, doctor, installed, run
from matrix_index import FROM_INDEX, NO_COMPILER, name_of, uv_of
from package_index import INDEX


class Row(NamedTuple):
    python: str
    torch: str
    fbgemm: str  # The release for that torch. Without a version, there is none yet.


ROWS = [
    Row("3.10", "torch==2.11.0", "fbgemm-gpu-cpu==1.6.0"),
    Row("3.11", "torch==2.12.1", "fbgemm-gpu-cpu==1.7.0"),
    Row("3.12", "torch==2.13.0", "fbgemm-gpu-cpu==1.8.0"),
    Row("3.13", "torch==2.14.1", "fbgemm-gpu-cpu==1.9.0"),
    Row("3.12", "torch==2.15.0", "fbgemm-gpu-cpu"),
    Row("3.13", "torch", "fbgemm-gpu-cpu"),
]
TEST_TOOLS = ["hypothesis", "numpy", "pytest", "pytest-xdist", "safetensors"]
# What leans on torch's behaviour, rather than on the kernels' arithmetic.
TESTS = "(matches_reference or gradient or opcheck or export or keywords) and plain or keywords"
TESTS += " or test_aliases or test_one_model or test_storage or test_torch_internals"

FBGEMM_VERSION = "from importlib import metadata; print(metadata.version('fbgemm-gpu-cpu'))"
FBGEMM_LOADS = """
import subprocess, sys
print(subprocess.run([sys.executable, "-c", "import fbgemm_gpu"]).returncode == 0)
"""
# Prints the version of `fbgemm_gpu` once its op agrees with oprack's, and no file has been harmed.
RUN_BESIDE = """
import base64, hashlib, importlib.metadata, torch, fbgemm_gpu, oprack.jagged_cumsum
for file in importlib.metadata.files("fbgemm-gpu-cpu"):
    if file.hash:
        digest = base64.urlsafe_b64encode(hashlib.sha256(file.read_binary()).digest())
        assert digest.decode().rstrip("=") == file.hash.value, file
for ops in (torch.ops.fbgemm, torch.ops.oprack):
    assert ops.asynchronous_complete_cumsum(torch.tensor([2, 3])).tolist() == [0, 2, 5]
print(fbgemm_gpu.__version__)
"""


def beside_fbgemm(
    everything: Sequence[str | Path], features: list[str], base: Path, fbgemm: str
) -> str:
    """Return the table's entry. `everything` is what pip is told, to install all of oprack."""
    with installed("beside FBGEMM", "--no-deps", fbgemm, "numpy", base=base) as python:
        version = python("-c", FBGEMM_VERSION).strip()
        # The newest torch may have no FBGEMM yet. oprack must then still stand in for the newest.
        loads = "==" in fbgemm or python("-c", FBGEMM_LOADS).split()[-1] == "True"
        python("-m", "pip", "install", "--no-deps", *everything)
        for switch in "01" if loads else "1":
            provider = python("-c", RUN_BESIDE, OPRACK_REPLACE_FBGEMM=switch).split()[-1]
            assert ("oprack" in provider) == (switch == "1"), provider
        check_features(python, *features)
        assert "fbgemm_gpu  FBGEMM" in doctor(python, len(features))
    return f"{version}: " + ("both work" if loads else "oprack works; FBGEMM does not load")


def check_one_kernel_library(feature: str) -> None:
    (distribution,) = chosen_by(feature)
    wheels = list((INDEX / distribution.name).glob(f"*-{distribution.version}-*.whl"))
    libraries = {zipfile.ZipFile(each).read(f"oprack/{feature}/libkernels.so") for each in wheels}
    assert (len(wheels), len(libraries)) == (len(manylinux.PYTHONS), 1), wheels


def try_row(row: Row, home: Path, checkout: Path, features: list[str]) -> list[str]:
    run(manylinux.python(row.python), "-m", "venv", home)
    base = partial(run, home / "bin" / "python", cwd=home)
    uv = uv_of(base)
    uv("install", row.torch, *TEST_TOOLS)
    slowest = 0.0
    for feature in features:
        uv("install", "--index", INDEX.as_uri(), name_of(feature), **NO_COMPILER)
        slowest = max(slowest, min(check_features(base, feature) for _ in range(2)))
        uv("uninstall", name_of(feature))
    with installed("all together, by name", base=home) as python:
        python("-m", "pip", "install", *FROM_INDEX, "oprack", "oprack-fbgemm-compat", **NO_COMPILER)
        folders = [f"packages/{name}/tests" for name in [*features, "fbgemm_compat"]]
        command = ["-m", "pytest", "-q", "-n", "auto", "-m", "not gpu", "-k", TESTS]
        skipped = "--ignore=packages/moe_gather/tests/test_transformers.py"
        files = "ci/tests/test_one_model.py", "common/tests/test_torch_internals.py"
        report = python(*command, skipped, *folders, *files, cwd=checkout)
        passed = report.splitlines()[-1].partition(" passed")[0]
    version = base("-c", "import torch; print(torch.__version__)").split()[-1]
    everything = [*FROM_INDEX, *map(name_of, [*features, "core", "fbgemm_compat"])]
    fbgemm = beside_fbgemm(everything, features, home, row.fbgemm)
    return [row.python, version, f"works, {slowest:.2f} s", f"{passed} tests pass", fbgemm]


def print_table(checkout: Path, features: list[str]) -> None:
    for feature in features:
        check_one_kernel_library(feature)
    lines = [["Python", "torch", "Each wheel alone, slowest import", "Together", "Beside FBGEMM"]]
    lines.append(["-"] * 5)
    for row in ROWS:
        with tempfile.TemporaryDirectory() as home:
            lines.append(try_row(row, Path(home), checkout, features))
        print("ok ", *lines[-1], flush=True)
    print(*(f"| {' | '.join(line)} |" for line in lines), sep="\n")
