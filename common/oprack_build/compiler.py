"""Compile a package's `csrc/` into its kernel library and its pybind11 module, with ninja."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from .flags import MODULE_SOURCE, Step, compile_steps
from .manifest import source_files
from .toolchain import BuildError, Target

KERNEL_LIBRARY = "libkernels.so"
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


def _build_file(steps: list[Step], target: Target, module: str) -> str:
    lines = [
        f"cache = {shutil.which('ccache') or shutil.which('sccache') or ''}",
        f"cxx = {os.environ.get('CXX', 'c++')}",
        f"nvcc = {target.nvcc}" + " -ccbin $cxx" * ("CXX" in os.environ),
        _RULES,
    ]
    objects = []
    for step in steps:
        # Each Python has a module of its own, beside the one kernel library.
        objects.append(f"objects/{module}.o" if step.source == MODULE_SOURCE else step.output)
        rule = "nvcc" if step.is_cuda else "cxx"
        lines.append(f"build {objects[-1]}: {rule} deps/csrc/{step.source}")
        lines.append(f"  flags = {' '.join(step.source_flags + step.compiler_flags)}")

    def link(output: str, inputs: list[str], linker: str, options: list[str], libs: str) -> None:
        passed = " ".join(f"-Xlinker {option}" for option in _LINKER_OPTIONS + options)
        lines.append(f"build {output}: link {' '.join(inputs)}\n  linker = {linker}")
        lines.append(f"  flags = -shared {passed} {libs} {os.environ.get('LDFLAGS', '')}")

    objects.remove(binding := f"objects/{module}.o")
    link(module, [binding], "$cxx", [], "")
    # nvcc knows where its static runtime lives.
    linker = "$nvcc -cudart=static --no-device-link" if target.archs else "$cxx"
    # libtorch_cpu exports some of libstdc++'s symbols too, which must not be taken from there.
    torch = "-lstdc++ -Ldeps/torch/lib -ltorch_cpu"
    link(KERNEL_LIBRARY, objects, linker, ["--no-undefined"], torch)
    return "\n".join(lines) + "\n"


def _clang_cuda_flags(target: Target) -> list[str]:
    """nvcc knows its toolkit's folders, also where the command on PATH is only a wrapper."""
    command = [str(target.nvcc), "--dryrun", "-c", "any.cu"]
    settings = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    flags = ["-xcuda", "--cuda-gpu-arch=sm_90a", "--no-cuda-version-check"]
    flags += [f"--cuda-path={top}" for top in re.findall(r" TOP=(.*)", settings)]
    return flags + shlex.split(" ".join(re.findall(r"INCLUDES=(.*)", settings)))


def _compile_commands(steps: list[Step], target: Target, csrc: Path, build: Path) -> str:
    """For clangd, which takes clang's flags, and knows files by the paths that editors open."""
    cuda = _clang_cuda_flags(target) if target.archs else []
    commands = []
    for step in steps:
        flags = shlex.split(" ".join(step.source_flags)) + cuda * step.is_cuda
        file = str(csrc / step.source)
        arguments = ["c++", f"-I{csrc}", *flags, "-c", file]
        commands.append({"directory": str(build), "file": file, "arguments": arguments})
    return json.dumps(commands, indent=1)


def compile_package(
    root: Path, target: Target, dependencies: dict[str, Path], parts: dict[str, int]
) -> list[Path]:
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
    steps = compile_steps(sources, target, dependencies, parts)
    (build / "exports.map").write_text(_EXPORTS)
    (build / "build.ninja").write_text(_build_file(steps, target, module))
    (root / "build/compile_commands.json").write_text(_compile_commands(steps, target, csrc, build))

    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    ninja = [found] if (found := shutil.which("ninja")) else [sys.executable, "-m", "ninja"]
    # ccache takes nvcc's -gencode for -g, and would then put the folder into every cache key.
    env = {"CCACHE_NOHASHDIR": "1", **os.environ}
    if subprocess.run([*ninja, "-j", jobs], cwd=build, env=env, check=False).returncode != 0:
        raise BuildError(f"compiling {csrc} failed; the compiler's messages are above")
    return [build / KERNEL_LIBRARY, build / module]
