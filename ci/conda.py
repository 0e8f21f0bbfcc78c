"""Programs from conda-forge, each set in an environment of its own."""

import shutil
import subprocess
import sys
from pathlib import Path

from shared_environment import HOME, lock


def conda_environment(name: str, *packages: str) -> Path:
    """Create it, unless it exists with these packages."""
    prefix = HOME.with_name("manylinux") / name
    record = prefix / "packages.txt"
    with lock(f"conda-{name}"):
        if not record.exists() or record.read_text() != " ".join(packages):
            if not shutil.which("micromamba"):
                sys.exit("this needs micromamba on PATH; see https://mamba.readthedocs.io")
            shutil.rmtree(prefix, ignore_errors=True)
            create = ["micromamba", "create", "--quiet", "--yes", "--prefix", str(prefix)]
            channel = ["--override-channels", "--channel", "conda-forge"]
            subprocess.run([*create, *channel, *packages], check=True)
            record.write_text(" ".join(packages))
    return prefix
