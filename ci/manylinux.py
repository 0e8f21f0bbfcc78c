"""The compilers and Pythons that make manylinux_2_28 wheels, all from conda-forge."""

import subprocess
import sys
from pathlib import Path

from conda import conda_environment

PLATFORM = "manylinux_2_28_x86_64"
PYTHONS = ("3.10", "3.11", "3.12", "3.13")
_GCC = ("gxx_impl_linux-64=12.4", "sysroot_linux-64=2.28")
_CUDA = ("cuda-version=13.0", "cuda-nvcc-impl", "cuda-cudart-static", "cuda-cccl")


def python(version: str, *requirements: str) -> Path:
    found = conda_environment(f"python{version}", f"python={version}", "pip") / "bin" / "python"
    if requirements:
        install = ["-m", "pip", "install", "--quiet", "--root-user-action=ignore"]
        subprocess.run([found, *install, *requirements], check=True)
    return found


def certify(wheel: Path, output: Path) -> None:
    """auditwheel gives the wheel the platform's tag, or fails. torch brings its own library."""
    repair = [sys.executable, "-m", "auditwheel", "repair", "--plat", PLATFORM, "--only-plat"]
    subprocess.run([*repair, "--exclude", "libtorch_cpu.so", "-w", output, wheel], check=True)


def compiler_settings() -> dict[str, str]:
    """The environment variables under which a build uses these compilers."""
    prefix = conda_environment("compilers", *_GCC, *_CUDA)
    # The platform promises only GCC 7's libstdc++. What that lacks is linked from GCC 12's archive.
    # Linking all of it statically would give each wheel an exception runtime apart from torch's.
    oldest = conda_environment("libstdcxx", "libstdcxx-ng=7.5") / "lib" / "libstdc++.so.6"
    (archive,) = prefix.glob("lib/gcc/*/*/libstdc++.a")
    # Unlike GCC's built-in specs, conda's would put this prefix into each library's RPATH.
    archive.with_name("specs").unlink(missing_ok=True)
    (prefix.parent / "libstdc++.so").write_text(f'INPUT("{oldest}" "{archive}")\n')
    return {
        "CXX": str(prefix / "bin" / "x86_64-conda-linux-gnu-g++"),
        "CUDA_HOME": str(prefix),
        "LDFLAGS": f"-L{prefix.parent} -lpthread",  # Which glibc 2.28 has apart from libc.
    }
