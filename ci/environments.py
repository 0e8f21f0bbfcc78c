"""Throwaway environments outside the checkout, and the checks that the matrix runs in them."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from distributions import ROOT
from shared_environment import HOME, share_with

Python = Callable[..., str]  # Runs an environment's interpreter, and returns what it prints.

# Fails unless exactly the features named as arguments are installed, and each of them works.
# Prints the seconds that importing them takes after torch.
_RUN_FEATURES = """
import importlib, importlib.metadata, pathlib, sys, time, torch
found = {entry.name: entry for entry in importlib.metadata.entry_points(group="oprack.ops")}
assert sorted(found) == sorted(sys.argv[1:]), found
start = time.perf_counter()
modules = [importlib.import_module(entry.value) for entry in found.values()]
seconds = time.perf_counter() - start
for module in modules:
    assert module.__file__.startswith(sys.prefix), module.__file__
    assert pathlib.Path(module.__file__).with_name("py.typed").exists()
    build = module.build_info()
    target = build["version"].partition("+")[2]  # A wheel that comes from an sdist names none.
    assert not target or target.startswith("cu") == bool(build["cuda"]), build
    module.self_test("cpu")
print(seconds)
"""


def run(*command: str | Path, cwd: Path = ROOT, **env: str) -> str:
    done = subprocess.run(
        command,
        cwd=cwd,
        env=os.environ | {"PIP_COMPILE": "false"} | env,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    if done.returncode != 0:
        sys.exit(f"{done.stdout}\nFAILED: {' '.join(map(str, command))}")
    return done.stdout


def snapshot(target: Path) -> None:
    """Commit a copy of the working tree, so that the git installs see uncommitted work too."""
    for name in run("git", "ls-files", "-coz", "--exclude-standard").split("\0"):
        if name and os.path.lexists(ROOT / name):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, target / name, follow_symlinks=False)
    run("git", "init", "-q", cwd=target)
    run("git", "add", "-A", cwd=target)
    author = ["-c", "user.name=oprack", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    run("git", *author, "commit", "-qm", "Snapshot", cwd=target)


@contextmanager
def installed(label: str, *requirements: str | Path, base: Path = HOME) -> Iterator[Python]:
    """A new environment. It also sees the packages of `base`: torch, pip, and nothing of oprack."""
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        run(base / "bin" / "python", "-m", "venv", "--without-pip", home)
        share_with(home, base)
        python = partial(run, home / "bin" / "python", cwd=home)
        if requirements:
            python("-m", "pip", "install", *requirements)
        yield python
    print(f"ok  {label} ({time.monotonic() - start:.0f} s)", flush=True)


def check_features(python: Python, *features: str) -> float:
    """Return the seconds that importing them adds to `import torch`."""
    return float(python("-c", _RUN_FEATURES, *features).split()[-1])


def doctor(python: Python, passing: int, **env: str) -> str:
    report = python("-c", "import os; os.execl('bin/oprack', 'oprack', 'doctor')", **env)
    assert report.count("self-test: passed") == passing, report
    return report
