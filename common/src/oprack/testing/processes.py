"""Running Python in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

import torch


def run_python(*arguments: str | Path, **env: str | None) -> subprocess.CompletedProcess[str]:
    """`env` changes this process's environment; None unsets a variable."""
    variables = {name: value for name, value in (os.environ | env).items() if value is not None}
    return subprocess.run(
        [sys.executable, *arguments], env=variables, capture_output=True, text=True, timeout=900
    )


def python_output(*arguments: str | Path, **env: str | None) -> str:
    """What `run_python` prints, which must succeed."""
    done = run_python(*arguments, **env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def leave_process_group() -> NoReturn:
    """End a rank whose work has succeeded, without the interpreter's shutdown.

    A gloo thread that frees its last tensors during that shutdown aborts the process.
    """
    torch.distributed.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)
