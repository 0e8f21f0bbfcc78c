"""Find what a build needs (installed packages, nvcc) and decide between CPU-only and CUDA."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

OLDEST_TORCH = (2, 11)
OLDEST_CUDA = (12, 8)
_FIND_PACKAGE = (
    "import importlib.util, sys;"
    "print(importlib.util.find_spec(sys.argv[1]).submodule_search_locations[0])"
)


class BuildError(RuntimeError):
    """The build cannot go on; the message names the cure."""


def _output(*command: str, env: dict[str, str] | None = None) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    except OSError:
        return None
    return done.stdout.strip() if done.returncode == 0 else None


def find_package(name: str) -> Path | None:
    """Locate an installed package without importing it, looking past build isolation.

    pip hides the user's packages with environment variables; uv and `build` use another
    interpreter, which leaves the active virtual environment and PATH as clues.
    """
    unhidden = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    candidates = [(sys.executable, dict(os.environ)), (sys.executable, unhidden)]
    if venv := os.environ.get("VIRTUAL_ENV"):
        candidates.append((f"{venv}/bin/python", unhidden))
    candidates += [(f"{folder}/python3", unhidden) for folder in os.get_exec_path()]
    for python, env in candidates:
        if found := _output(python, "-c", _FIND_PACKAGE, name, env=env):
            return Path(found)
    return None


def find_torch() -> Path | None:
    """The `torch` folder to build against: OPRACK_TORCH_DIR, or the installed one."""
    chosen = os.environ.get("OPRACK_TORCH_DIR")
    torch = Path(chosen).absolute() if chosen else find_package("torch")
    if torch is None:
        return None
    source = torch / "version.py"
    version = source.exists() and re.search(r"__version__ = .(\d+)\.(\d+)", source.read_text())
    if not version:
        raise BuildError(f"{torch} is not a torch package folder; check OPRACK_TORCH_DIR")
    if (int(version[1]), int(version[2])) < OLDEST_TORCH:
        raise BuildError(
            f"oprack needs torch 2.11 or later, but {torch} is {version[1]}.{version[2]}; "
            "upgrade it, or set OPRACK_TORCH_DIR to a newer torch package folder"
        )
    return torch


@dataclass(frozen=True)
class Arch:
    """One entry of TORCH_CUDA_ARCH_LIST: "8.0+PTX" is Arch("80", ptx=True)."""

    name: str
    ptx: bool = False

    def flags(self) -> list[str]:
        flags = [f"-gencode=arch=compute_{self.name},code=sm_{self.name}"]
        if self.ptx:  # PTX for an "a" target runs on no later GPU, so embed the plain target's.
            plain = self.name.rstrip("af")
            flags.append(f"-gencode=arch=compute_{plain},code=compute_{plain}")
        return flags


def parse_archs(text: str) -> tuple[Arch, ...]:
    """Parse "8.0;9.0+PTX". 9.0 means 9.0a, which runs on the same GPUs and has wgmma."""
    archs: dict[str, bool] = {}
    for word in re.findall(r"[^\s;,]+", text):
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", word)
        if not match:
            raise BuildError(f"TORCH_CUDA_ARCH_LIST has {word!r}; write it like '8.0;9.0a'")
        if int(match[1]) >= 8:  # Container images often list older GPUs as well.
            name = "90a" if match[1] + match[2] == "90" else match[1] + match[2] + match[3]
            archs[name] = archs.get(name, False) or bool(match[4])
    ordered = sorted(archs, key=lambda name: int(name.rstrip("af")))
    return tuple(Arch(name, archs[name]) for name in ordered)


@dataclass(frozen=True)
class Target:
    """What to compile for, and why."""

    reason: str
    archs: tuple[Arch, ...] = ()
    nvcc: str = ""
    cuda_version: str = ""

    @property
    def local_version(self) -> str:
        if not self.archs:
            return "cpu"
        cuda = "cu" + self.cuda_version.replace(".", "")
        return ".".join([cuda, *(f"sm{arch.name}" for arch in self.archs)])

    @property
    def has_sm90a(self) -> bool:
        return any(arch.name == "90a" for arch in self.archs)


def find_nvcc() -> str | None:
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which(f"{home}/bin/nvcc")
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def choose_target() -> Target:
    """Compile for TORCH_CUDA_ARCH_LIST, else for the visible GPUs, else for the CPU only."""
    nvcc = find_nvcc()
    if listed := os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip():
        reason = f"TORCH_CUDA_ARCH_LIST is {listed!r}"
        archs = parse_archs(listed)
        if not archs:
            raise BuildError(f"{reason}, but oprack needs compute capability 8.0 or later")
        if not nvcc:
            raise BuildError(f"{reason}, but nvcc was not found; set CUDA_HOME or unset the list")
    else:
        gpus = _output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
        archs = parse_archs(" ".join(re.findall(r"\d+\.\d", gpus or "")))
        if not archs or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            return Target("no GPU of sm_80 or later is visible and TORCH_CUDA_ARCH_LIST is unset")
        if not nvcc:
            return Target("a GPU is visible but nvcc was not found; set CUDA_HOME to use it")
        reason = "for the visible GPU"
    release = re.search(r"release (\d+\.\d+)", _output(nvcc, "--version") or "")
    if not release:
        raise BuildError(f"`{nvcc} --version` failed; check CUDA_HOME")
    if tuple(map(int, release[1].split("."))) < OLDEST_CUDA:
        raise BuildError(
            f"oprack needs CUDA toolkit 12.8 or later, but {nvcc} is {release[1]}; set CUDA_HOME "
            "to a newer one, or CUDA_VISIBLE_DEVICES= for a CPU-only build"
        )
    return Target(reason, archs, nvcc, release[1])
