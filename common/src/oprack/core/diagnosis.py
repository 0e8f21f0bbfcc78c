"""The mismatches between torch, the driver, the GPUs and a wheel, each with its cure."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

OLDEST_TORCH = (2, 11)
OLDEST_ARCH = 80
_OLDEST_DRIVER = {12: 525, 13: 580}  # By CUDA major release, on Linux.


class Problem(NamedTuple):
    cause: str
    cure: str


@dataclass
class System:
    torch: str | None = None
    torch_cuda: str | None = None
    driver: str | None = None
    gpus: list[dict[str, Any]] = field(default_factory=list)  # Those that torch can use.
    error: str | None = None


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def _driver_problems(system: System, what: str, cuda: str, otherwise: str) -> list[Problem]:
    needed = _OLDEST_DRIVER.get(_numbers(cuda)[0], 0)
    if system.driver is None or _numbers(system.driver)[0] >= needed:
        return []
    cause = f"{what} was built with CUDA {cuda}, which driver {system.driver} is too old for"
    return [Problem(cause, f"install driver {needed} or later, or {otherwise}")]


def system_problems(system: System) -> list[Problem]:
    if system.torch is None:
        return [Problem(f"torch does not import: {system.error}", "pip install 'torch>=2.11'")]
    problems = []
    if system.error:
        problems.append(Problem(f"torch cannot use CUDA: {system.error}", "check `nvidia-smi`"))
    if _numbers(system.torch)[:2] < OLDEST_TORCH:
        cause = f"torch {system.torch} lacks the stable ABI that oprack is built on"
        problems.append(Problem(cause, "pip install --upgrade 'torch>=2.11'"))
    if system.torch_cuda:
        older = "a torch built for an older CUDA"
        problems += _driver_problems(system, "torch", system.torch_cuda, older)
    elif system.driver:
        cause = f"there is an NVIDIA driver, but torch {system.torch} is CPU-only"
        problems.append(Problem(cause, "install a CUDA build of torch to use the GPU"))
    return problems


def runs_on(architecture: str, gpu: int) -> bool:
    """Whether code for "sm_80", "sm_80+PTX" or "sm_90a" runs on a GPU such as 86."""
    (built,) = _numbers(architecture)
    if architecture.endswith("+PTX"):
        return gpu >= built
    if architecture.endswith("a"):
        return gpu == built
    return gpu // 10 == built // 10 and gpu >= built


def wheel_problems(system: System, feature: str, build: dict[str, Any]) -> list[Problem]:
    problems = []
    if build["cuda"]:
        problems += _driver_problems(
            system, "the wheel", build["cuda"], "rebuild with an older nvcc"
        )
    if build["architectures"] is None:  # A plugin that runs wherever torch does.
        return problems
    for name, arch in sorted({(gpu["name"], gpu["arch"]) for gpu in system.gpus}):
        if arch < OLDEST_ARCH:
            problems.append(Problem(f"{name} is sm_{arch}", "use sm_80 or later, or the CPU"))
        elif not any(runs_on(built, arch) for built in build["architectures"]):
            built = ", ".join(build["architectures"]) or "the CPU only"
            problems.append(
                Problem(
                    f"the wheel was built for {built}, but {name} is sm_{arch}",
                    f"with nvcc installed, run TORCH_CUDA_ARCH_LIST={arch // 10}.{arch % 10} "
                    + reinstall_command(feature),
                )
            )
    return problems


def reinstall_command(feature: str) -> str:
    return f"pip install --force-reinstall --no-deps --no-cache-dir <the folder of {feature}>"
