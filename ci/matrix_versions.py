"""The same kernel libraries under each supported Python and several releases of torch."""

import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

from build_dist import ROOT
from environments import check_features, doctor, installed, run

Wheels = dict[str, Path]  # By package.


class Row(NamedTuple):
    python: str
    torch: str
    fbgemm: str  # The release for that torch.


def pinned(name: str) -> str:
    """The requirement for `name` in the root's dependency groups."""
    (requirement,) = re.findall(rf'"({name}==[^"]+)"', (ROOT / "pyproject.toml").read_text())
    return requirement


USUAL = Row("3.12", pinned("torch"), pinned("fbgemm-gpu-cpu"))
ROWS = [
    Row("3.12", "torch==2.11.0", "fbgemm-gpu-cpu==1.6.0"),
    Row("3.12", "torch", "fbgemm-gpu-cpu"),
    *(USUAL._replace(python=version) for version in ("3.10", "3.11", "3.12", "3.13")),
]
TEST_TOOLS = ["hypothesis", "numpy", "pytest", "pytest-xdist", "safetensors"]
# What leans on torch's behaviour, rather than on the kernels' arithmetic.
TESTS = "(matches_reference or gradient or opcheck or export or keywords) and plain or keywords"
TESTS += " or test_aliases or test_one_model or test_storage"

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


def beside_fbgemm(wheels: Wheels, base: Path, row: Row) -> str:
    """Return the table's entry."""
    with installed("beside FBGEMM", "--no-deps", row.fbgemm, "numpy", base=base) as python:
        version = python("-c", FBGEMM_VERSION).strip()
        # The newest torch may have no FBGEMM yet. oprack must then still stand in for the newest.
        loads = "==" in row.torch or python("-c", FBGEMM_LOADS).split()[-1] == "True"
        python("-m", "pip", "install", *wheels.values())
        for switch in "01" if loads else "1":
            provider = python("-c", RUN_BESIDE, OPRACK_REPLACE_FBGEMM=switch).split()[-1]
            assert ("oprack" in provider) == (switch == "1"), provider
        check_features(python, *wheels.keys() - {"core", "fbgemm_compat"})
        assert "fbgemm_gpu  FBGEMM" in doctor(python, len(wheels) - 2)
    return f"{version}: " + ("both work" if loads else "oprack works; FBGEMM does not load")


def find_python(version: str) -> Path:
    """On PATH, or among pyenv's."""
    found = [shutil.which(f"python{version}")]
    if shutil.which("pyenv"):
        found += map(
            str, Path(run("pyenv", "root").strip()).glob(f"versions/{version}.*/bin/python")
        )
    for python in filter(None, found):
        if subprocess.run([python, "-c", ""], capture_output=True).returncode == 0:
            return Path(python)
    sys.exit(f"FAILED: the full matrix needs python{version}")


def kernels_of(wheel: Path, feature: str) -> bytes:
    return zipfile.ZipFile(wheel).read(f"oprack/{feature}/libkernels.so")


def try_row(row: Row, home: Path, checkout: Path, built: Wheels, features: list[str]) -> list[str]:
    run(find_python(row.python), "-m", "venv", home)
    base, wheels = home / "bin" / "python", dict(built)
    run(base, "-m", "pip", "install", row.torch, *TEST_TOOLS)
    # Against the torch of the first build, only the pybind11 modules are compiled anew.
    torch = run(sys.executable, "-c", "import torch; print(torch.__path__[0])").split()[-1]
    slowest = 0.0
    for feature in features:
        build = ["wheel", "--no-deps", "-w", str(home / feature), f"./packages/{feature}"]
        run(base, "-m", "pip", *build, cwd=checkout, OPRACK_TORCH_DIR=torch)
        (wheels[feature],) = (home / feature).glob("*.whl")
        assert kernels_of(wheels[feature], feature) == kernels_of(built[feature], feature), feature
        with installed(f"{feature} alone", wheels[feature], base=home) as python:
            slowest = max(slowest, min(check_features(python, feature) for _ in range(3)))
    with installed("all together", *wheels.values(), base=home) as python:
        folders = [f"packages/{name}/tests" for name in [*features, "fbgemm_compat"]]
        command = ["-m", "pytest", "-q", "-n", "auto", "-m", "not gpu", "-k", TESTS]
        skipped = "--ignore=packages/moe_gather/tests/test_transformers.py"
        report = python(*command, skipped, *folders, "ci/tests/test_one_model.py", cwd=checkout)
        passed = report.splitlines()[-1].partition(" passed")[0]
    version = run(base, "-c", "import torch; print(torch.__version__)").split()[-1]
    fbgemm = beside_fbgemm(wheels, home, row)
    return [
        row.python,
        version,
        f"works, {slowest:.2f} s",
        f"{passed} tests pass",
        fbgemm,
    ]


def print_table(checkout: Path, built: Wheels, features: list[str]) -> None:
    lines = [["Python", "torch", "Each wheel alone, slowest import", "Together", "Beside FBGEMM"]]
    lines.append(["-"] * 5)
    for row in ROWS:
        print(f"Python {row.python}, {row.torch}", flush=True)
        with tempfile.TemporaryDirectory() as home:
            lines.append(try_row(row, Path(home), checkout, built, features))
    print(*(f"| {' | '.join(line)} |" for line in lines), sep="\n")
