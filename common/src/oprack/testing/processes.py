"""Running Python in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path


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
