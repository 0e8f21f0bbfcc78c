"""The one environment that holds torch and the tools. Each nox session's own environment sees it.

It never holds oprack or FBGEMM, so each session chooses its own of those.
"""

import fcntl
import os
import subprocess
import venv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

HOME = Path(__file__).parents[1] / ".nox" / "shared"


@contextmanager
def lock(name: str) -> Iterator[None]:
    """Lets sessions run side by side."""
    HOME.parent.mkdir(exist_ok=True)
    with (HOME.parent / f"{name}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def install(requirements: tuple[str, ...], *options: str) -> None:
    """Install those of the requirements that no earlier call has."""
    record = HOME / "installed.txt"
    with lock("shared"):
        if not record.exists():
            venv.create(HOME, symlinks=True, with_pip=True)
            record.touch()
        done = record.read_text().split("\n")
        if missing := [each for each in requirements if each not in done]:
            pip = [str(HOME / "bin" / "pip"), "install", "--quiet", "--no-compile"]
            subprocess.run([*pip, *options, *missing], check=True)
            # A pin that has changed replaces the earlier one.
            names = {each.partition("==")[0] for each in missing}
            kept = [each for each in done if each.partition("==")[0] not in names]
            record.write_text("\n".join(kept + missing))


def site_packages(environment: Path) -> Path:
    return next(environment.glob("lib/python*/site-packages"))


def share_with(environment: Path, base: Path = HOME) -> None:
    (site_packages(environment) / "shared.pth").write_text(f"{site_packages(base)}{os.linesep}")
