"""A C++ or CUDA file's path tells what it may include, as docs/architecture.md has it."""

import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOPS = [ROOT / "common" / name for name in ("native", "sparse", "lookup", "pairs")]
TOPS += ROOT.glob("packages/*/csrc")
FILES = [Path(at, name) for top in TOPS for at, _, names in os.walk(top) for name in names]
MAY_INCLUDE = {
    "shared": {"shared", "plan"},
    "plan": {"shared", "plan"},
    "cpu": {"shared", "plan", "cpu"},
    "gpu": {"shared", "plan", "gpu"},
    "binding": {"shared", "plan", "cpu", "binding"},
    "module": {"shared", "plan", "cpu"},  # For the instruction set.
}


def role_of(path):
    if "ops" in path.parts[-2:]:
        return "binding"
    if path.suffix in (".cu", ".cuh"):
        return "gpu"
    if path.name == "module.cpp":
        return "module"
    return {"cpu": "cpu", "plan": "plan"}.get(path.stem.rpartition("_")[2], "shared")


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(ROOT)))
def test_a_file_keeps_to_its_role(path):
    text, role = path.read_text(encoding="utf-8"), role_of(path)
    assert path.suffix in (".h", ".cuh") or role != "shared", "a .cpp is a binding or a CPU kernel"
    assert {role_of(Path(name)) for name in re.findall(r'#include "(.*)"', text)} <= MAY_INCLUDE[
        role
    ]
    assert role in ("binding", "cpu") or "<torch/csrc" not in text
    assert role == "binding" or not re.search(r"\bTensor&|STABLE_TORCH_LIBRARY", text)
    assert role == "plan" or not re.search(r"^\w[^(\n]* plan_\w+\(", text, re.MULTILINE)
    assert role == "gpu" or "__global__" not in text
