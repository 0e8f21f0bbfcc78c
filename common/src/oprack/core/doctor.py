"""`oprack doctor`: describe the machine, try every wheel, and explain what is wrong."""

import json
import platform
import subprocess
import sys
from collections import defaultdict
from typing import Any

from .clients import TESTED, describe_client
from .diagnosis import Problem, System, reinstall_command, system_problems, wheel_problems
from .discovery import Plugin, list_plugins
from .probe import MARK
from .provider import examine_provider

NO_WHEELS = "No op wheel is installed. In an oprack checkout, `pip install .` installs them all."


def _probe(*packages: str) -> list[dict[str, Any]]:
    """The facts of torch, or of each package up to the first that fails."""
    command = [sys.executable, "-m", "oprack.core.probe", *packages]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    found: defaultdict[int, dict[str, Any]] = defaultdict(dict, {0: {}})
    for line in done.stdout.splitlines():
        if MARK in line:
            number, facts = json.loads(line.partition(MARK)[2])
            found[number] |= facts
    if done.returncode != 0:
        died = f"the process died with status {done.returncode} {done.stderr[-300:]}"
        found[max(found)]["error"] = died.strip()
    return list(found.values())


def _probe_wheels(plugins: list[Plugin]) -> list[dict[str, Any]]:
    """They share a process, as torch is slow to import. If that fails, each gets its own."""
    modules = [plugin.module for plugin in plugins]
    together = _probe(*modules) if len(modules) > 1 else []
    if len(together) == len(modules) and not any("error" in facts for facts in together):
        return together
    return [_probe(module)[0] for module in modules]


def _driver_version() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).split()[0]
    except (OSError, subprocess.CalledProcessError, IndexError):
        return None


def _show(problems: list[Problem]) -> list[Problem]:
    for problem in problems:
        print(f"  problem: {problem.cause}\n  cure:    {problem.cure}")
    return problems


def _examine(system: System, plugin: Plugin, facts: dict[str, Any]) -> list[Problem]:
    print(f"\n{plugin.wheel} {plugin.version}")
    problems = []
    if build := facts.get("build"):
        target = "any device" if build["architectures"] is None else "the CPU only"
        if build["cuda"]:
            target = f"CUDA {build['cuda']}, {', '.join(build['architectures'])}"
        print(f"  built for: {target}")
        problems = wheel_problems(system, plugin.feature, build)
    for gpu, path in facts.get("gemm_paths", {}).items():
        print(f"  GEMMs:     {path} on {gpu}")
    if "ran" in facts:
        print(f"  self-test: passed on {' and '.join(facts['ran'])}")
    if error := facts.get("error") or plugin.error:
        explained = problems or system_problems(system)
        cure = "mend the problems above first" if explained else reinstall_command(plugin.feature)
        problems.append(Problem(error, cure))
    return _show(problems)


def doctor() -> int:
    """Print the report, and return 1 if it found a problem."""
    system = System(driver=_driver_version(), **_probe()[0])
    flavour = f"CUDA {system.torch_cuda}" if system.torch_cuda else "CPU-only"
    gpus = ", ".join(f"{gpu['name']} (sm_{gpu['arch']})" for gpu in system.gpus)
    print(f"python  {platform.python_version()}")
    print(f"torch   {f'{system.torch} ({flavour})' if system.torch else 'none'}")
    print(f"driver  {system.driver or 'none'}")
    print(f"GPU     {gpus or 'none'}")
    problems = _show(system_problems(system))
    provider, provider_problems = examine_provider()
    print(f"fbgemm_gpu  {provider}")
    problems += _show(provider_problems)
    for client in TESTED:
        print(f"{client}  {describe_client(client)}")
    plugins = list_plugins()
    if not plugins:
        print(f"\n{NO_WHEELS}")
    for plugin, facts in zip(plugins, _probe_wheels(plugins), strict=True):
        problems += _examine(system, plugin, facts)
    print(f"\nProblems found: {len(problems)}")
    return int(bool(problems))
