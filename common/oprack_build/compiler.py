"""Compile a package's `csrc/` into its kernel library and its pybind11 module, with ninja.

`module.cpp` is the pybind11 module. Every other `.cpp` and `.cu` file goes into the kernel
library; `*_sm90a.cu` files are compiled for sm_90a alone, and only when it is a target.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from .manifest import source_files
from .toolchain import Arch, BuildError, Target

KERNEL_LIBRARY = "libkernels.so"
_MODULE_SOURCE = "module.cpp"
_VERSION_FILES = {
    "torch": "version.py",
    "pybind11": "_version.py",
    "cutlass": "include/cutlass/version.h",
}
# Hidden symbols keep two wheels in one process from sharing the statics of inline functions.
_HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-Wall"]
# These change no result, and let loops with square roots or selections use vectors.
_VECTOR_FLAGS = ["-fno-math-errno", "-fno-trapping-math"]
_LINKER_OPTIONS = ["-s", "--version-script=exports.map", "--gc-sections"]
# -fvisibility hides neither the standard library's templates nor what static libraries bring.
_EXPORTS = "{ global: oprack_*; PyInit_*; local: *; };"
_RULES = """
rule cxx
  command = $cache $cxx -MMD -MF $out.d $flags -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = compile $in
rule nvcc
  command = $cache $nvcc -MMD -MF $out.d $flags -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = compile $in
rule link
  command = $linker $in $flags -o $out
  description = link $out
"""


def _link_folder(link: Path, folder: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(folder, target_is_directory=True)


def _headers(name: str, dependencies: dict[str, Path]) -> str:
    """Flags for a dependency's headers, which count as changed only when its version does.

    Every isolated build installs them afresh, so their dates say nothing.
    """
    version = (dependencies[name] / _VERSION_FILES[name]).read_bytes()
    stamp = hashlib.sha256(version).hexdigest()[:8]
    return f"-isystem deps/{name}/include -DOPRACK_{name.upper()}_STAMP=0x{stamp}"


def _compile_step(source: str, target: Target, dependencies: dict[str, Path]) -> list[str] | None:
    """The rule and flags for a source file, or None if this target leaves it out."""
    shared = [
        "-std=c++20 -O3 -DNDEBUG -Ideps/csrc",
        f"-DOPRACK_WITH_CUDA={int(bool(target.archs))}",
        f"-DOPRACK_WITH_SM90A={int(target.has_sm90a)}",
    ]
    host = ["cxx", *shared, *_HOST_FLAGS, *_VECTOR_FLAGS, os.environ.get("CXXFLAGS", "")]
    device = [
        "nvcc",
        *shared,
        f"-Xcompiler={','.join(_HOST_FLAGS)} --expt-relaxed-constexpr -Xfatbin=-compress-all",
        os.environ.get("NVCC_FLAGS", ""),
    ]
    if source == _MODULE_SOURCE:
        archs = ",".join(arch.name + "+PTX" * arch.ptx for arch in target.archs)
        facts = f"""-DOPRACK_CUDA_VERSION='"{target.cuda_version}"' -DOPRACK_ARCHS='"{archs}"'"""
        return [*host, "-Os -isystem deps/python", _headers("pybind11", dependencies), facts]
    if source.endswith(".cpp"):
        return [*host, _headers("torch", dependencies), "-DTORCH_TARGET_VERSION=0x020b000000000000"]
    if not source.endswith("_sm90a.cu"):
        codes = [flag for arch in target.archs for flag in arch.flags()]
        return [*device, *codes] if codes else None
    if not target.has_sm90a:
        return None
    cutlass = [_headers("cutlass", dependencies)] if "cutlass" in dependencies else []
    # CUTLASS is C++17, and C++20 warns of its implicit captures of `this`.
    return [*device, *Arch("90a").flags(), *cutlass, "-diag-suppress=2908"]


def _build_file(
    sources: list[str], target: Target, dependencies: dict[str, Path], module: str
) -> str:
    lines = [
        f"cache = {shutil.which('ccache') or shutil.which('sccache') or ''}",
        f"cxx = {os.environ.get('CXX', 'c++')}",
        f"nvcc = {target.nvcc}" + " -ccbin $cxx" * ("CXX" in os.environ),
        _RULES,
    ]
    objects = {}
    for source in sources:
        if step := _compile_step(source, target, dependencies):
            objects[source] = f"objects/{module if source == _MODULE_SOURCE else source}.o"
            lines.append(f"build {objects[source]}: {step[0]} deps/csrc/{source}")
            lines.append(f"  flags = {' '.join(step[1:])}")

    def link(output: str, inputs: list[str], linker: str, options: list[str], libs: str) -> None:
        passed = " ".join(f"-Xlinker {option}" for option in _LINKER_OPTIONS + options)
        lines.append(f"build {output}: link {' '.join(inputs)}\n  linker = {linker}")
        lines.append(f"  flags = -shared {passed} {libs} {os.environ.get('LDFLAGS', '')}")

    link(module, [objects.pop(_MODULE_SOURCE)], "$cxx", [], "")
    # nvcc knows where its static runtime lives.
    linker = "$nvcc -cudart=static --no-device-link" if target.archs else "$cxx"
    # libtorch_cpu exports some of libstdc++'s symbols too, which must not be taken from there.
    torch = "-lstdc++ -Ldeps/torch/lib -ltorch_cpu"
    link(KERNEL_LIBRARY, [*objects.values()], linker, ["--no-undefined"], torch)
    return "\n".join(lines) + "\n"


def compile_package(root: Path, target: Target, dependencies: dict[str, Path]) -> list[Path]:
    """Build under `root/build/<local version>` and return the two libraries.

    Sources and `dependencies` are reached through links with fixed relative names, so command
    lines, and with them compiler cache keys, are the same in every checkout and environment.
    """
    build = root / "build" / target.local_version
    csrc = root / "csrc"
    folders = {"csrc": csrc, "python": Path(sysconfig.get_path("include")), **dependencies}
    for name, folder in folders.items():
        _link_folder(build / "deps" / name, folder)
    module = "_native" + sysconfig.get_config_var("EXT_SUFFIX")
    sources = [str(path.relative_to(csrc)) for path in source_files(csrc, ".cpp", ".cu")]
    (build / "exports.map").write_text(_EXPORTS)
    (build / "build.ninja").write_text(_build_file(sources, target, dependencies, module))

    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    ninja = [found] if (found := shutil.which("ninja")) else [sys.executable, "-m", "ninja"]
    # ccache takes nvcc's -gencode for -g, and would then put the folder into every cache key.
    env = {"CCACHE_NOHASHDIR": "1", **os.environ}
    if subprocess.run([*ninja, "-j", jobs], cwd=build, env=env, check=False).returncode != 0:
        raise BuildError(f"compiling {csrc} failed; the compiler's messages are above")
    return [build / KERNEL_LIBRARY, build / module]
