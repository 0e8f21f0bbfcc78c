"""How each of a package's sources is compiled.

`module.cpp` is the pybind11 module. Every other `.cpp` and `.cu` file goes into the kernel library.
`*_sm90a.cu` files are compiled for sm_90a alone, and only when it is a target.
"""

import hashlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from .toolchain import Arch, Target

MODULE_SOURCE = "module.cpp"
_VERSION_FILES = {
    "torch": "version.py",
    "pybind11": "_version.py",
    "cutlass": "include/cutlass/version.h",
}
# Hidden symbols keep two wheels in one process from sharing the statics of inline functions.
_HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-Wall"]
# These change no result, and let loops with square roots or selections use vectors.
_VECTOR_FLAGS = ["-fno-math-errno", "-fno-trapping-math"]


class Step(NamedTuple):
    """One run of a compiler. Any C++ compiler takes the `source_flags`."""

    source: str
    output: str
    source_flags: list[str]
    compiler_flags: list[str]

    @property
    def is_cuda(self) -> bool:
        return self.source.endswith(".cu")


def _headers(name: str, dependencies: dict[str, Path]) -> str:
    """Flags for a dependency's headers, which count as changed only when its version does.

    Every isolated build installs them afresh, so their dates say nothing.
    """
    version = (dependencies[name] / _VERSION_FILES[name]).read_bytes()
    stamp = hashlib.sha256(version).hexdigest()[:8]
    return f"-isystem deps/{name}/include -DOPRACK_{name.upper()}_STAMP=0x{stamp}"


def _flags(
    source: str, target: Target, dependencies: dict[str, Path]
) -> tuple[list[str], list[str]] | None:
    """The two kinds of flags of a `Step`, or None if this target leaves the source out."""
    shared = ["-std=c++20 -DNDEBUG -Ideps/csrc", f"-DOPRACK_WITH_CUDA={int(bool(target.archs))}"]
    host = ["-O3", *_HOST_FLAGS, *_VECTOR_FLAGS, os.environ.get("CXXFLAGS", "")]
    device = [
        f"-O3 -Xcompiler={','.join(_HOST_FLAGS)} --expt-relaxed-constexpr -Xfatbin=-compress-all",
        os.environ.get("NVCC_FLAGS", ""),
    ]
    if source == MODULE_SOURCE:
        archs = ",".join(arch.name + "+PTX" * arch.ptx for arch in target.archs)
        facts = f"""-DOPRACK_CUDA_VERSION='"{target.cuda_version}"' -DOPRACK_ARCHS='"{archs}"'"""
        headers = ["-isystem deps/python", _headers("pybind11", dependencies)]
        return [*shared, *headers, facts], [*host, "-Os"]
    # The shared sources do without CUTLASS, and so compile alike in every wheel.
    with_cutlass = "cutlass" in dependencies and not source.startswith("oprack/")
    if source.endswith(".cpp"):
        stable = "-DTORCH_TARGET_VERSION=0x020b000000000000"
        hopper = ["-DOPRACK_WITH_SM90A"] * (with_cutlass and target.has_sm90a)
        return [*shared, _headers("torch", dependencies), stable, *hopper], host
    if with_cutlass:
        shared.append(_headers("cutlass", dependencies))
        # CUTLASS is C++17, and C++20 warns of its implicit captures of `this`.
        device.append("-diag-suppress=2908")
    if not source.endswith("_sm90a.cu"):
        codes = [flag for arch in target.archs for flag in arch.flags()]
        return (shared, [*device, *codes]) if codes else None
    if not target.has_sm90a:
        return None
    # nvcc's fast compilation makes ptxas several times slower on CUTLASS's Hopper templates.
    device = [re.sub(r"-Ofc=\w+", "", flags) for flags in device]
    return shared, [*device, *Arch("90a").flags()]


def compile_steps(
    sources: list[str], target: Target, dependencies: dict[str, Path], parts: dict[str, int]
) -> list[Step]:
    """A source in `parts` is compiled that many times, and told which part it is."""
    steps = []
    for source in sources:
        if not (flags := _flags(source, target, dependencies)):
            continue
        if source not in parts:
            steps.append(Step(source, f"objects/{source}.o", *flags))
        for part in range(parts.get(source, 0)):
            numbers = f"-DOPRACK_PART={part} -DOPRACK_PARTS={parts[source]}"
            steps.append(Step(source, f"objects/{source}.{part}.o", [*flags[0], numbers], flags[1]))
    return steps
