"""Install oprack in every documented way, each time into a new environment, and run it there.

The environments lie outside the checkout and see only this interpreter's packages, which must
hold torch and pip but nothing of oprack. Name features as arguments to try only those alone.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from build_dist import ROOT, build_all

# Fails unless exactly the features named as arguments are installed, and each of them works.
RUN_FEATURES = """
import importlib, importlib.metadata, pathlib, sys
found = {entry.name: entry for entry in importlib.metadata.entry_points(group="oprack.ops")}
assert sorted(found) == sys.argv[1:], found
for entry in found.values():
    module = importlib.import_module(entry.value)
    assert module.__file__.startswith(sys.prefix), module.__file__
    assert pathlib.Path(module.__file__).with_name("py.typed").exists()
    build = module.build_info()
    assert ("+cu" if build["cuda"] else "+cpu") in build["version"], build
    module.self_test("cpu")
"""
# Prints what `torch.ops.fbgemm` gives with jagged_cumsum and without moe_gather.
RUN_COMPAT = """
import fbgemm_gpu.sparse_ops, torch
print(torch.ops.fbgemm.asynchronous_complete_cumsum(torch.tensor([2])))
try:
    torch.ops.fbgemm.index_shuffling
except AttributeError as error:
    print(error)
"""


def run(*command: str | Path, cwd: Path) -> str:
    done = subprocess.run(
        command, cwd=cwd, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    if done.returncode != 0:
        sys.exit(f"{done.stdout}\nFAILED: {' '.join(map(str, command))}")
    return done.stdout


def snapshot(target: Path) -> None:
    """Commit a copy of the working tree, so that the git installs see uncommitted work too."""
    for name in run("git", "ls-files", "-coz", "--exclude-standard", cwd=ROOT).split("\0"):
        if name and os.path.lexists(ROOT / name):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, target / name, follow_symlinks=False)
    run("git", "init", "-q", cwd=target)
    run("git", "add", "-A", cwd=target)
    author = ["-c", "user.name=oprack", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    run("git", *author, "commit", "-qm", "Snapshot", cwd=target)


@contextmanager
def installed(label: str, *requirements: str | Path) -> Iterator[Callable[..., str]]:
    """A new environment, as a function that runs its Python."""
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        venv.create(home, symlinks=True)
        site = next(home.glob("lib/python*/site-packages"))
        (site / "base.pth").write_text(sysconfig.get_path("purelib"))
        python = partial(run, home / "bin" / "python", cwd=home)
        python("-m", "pip", "install", *requirements)
        yield python
    print(f"ok  {label} ({time.monotonic() - start:.0f} s)", flush=True)


def check_no_shared_files(wheels: list[Path]) -> None:
    owners = Counter(name for wheel in wheels for name in zipfile.ZipFile(wheel).namelist())
    if shared := [name for name, count in owners.items() if count > 1]:
        sys.exit(f"FAILED: several wheels own {shared}")


def main(scratch: Path) -> None:
    checkout, dist = scratch / "checkout", scratch / "dist"
    snapshot(checkout)
    url = f"git+{checkout.as_uri()}"
    features = sorted(folder.parent.name for folder in checkout.glob("packages/*/csrc"))
    build_all(checkout, dist)
    check_no_shared_files(sorted(dist.rglob("*.whl")))

    def ways(name: str) -> dict[str, str | Path]:
        return {
            "folder": checkout / "packages" / name,
            "git URL": f"{url}#subdirectory=packages/{name}",
            "wheel": next(dist.rglob(f"oprack_{name}-*.whl")),
            "sdist": next(dist.rglob(f"oprack_{name}-*.tar.gz")),
        }

    for feature in sys.argv[1:] or features:
        for way, requirement in ways(feature).items():
            with installed(f"{feature} alone, from its {way}", requirement) as python:
                python("-c", RUN_FEATURES, feature)
    for way, requirement in ways("fbgemm_compat").items():
        one_wheel = ways("jagged_cumsum")["wheel"]
        with installed(f"fbgemm_compat, from its {way}", requirement, one_wheel) as python:
            output = python("-c", RUN_COMPAT)
            assert "tensor([0, 2])" in output and "oprack-moe-gather" in output, output
    together: dict[str, list[str | Path]] = {
        "the root folder": [checkout],
        "the root git URL": [url],
        "all wheels": [*dist.glob("*.whl")],
        "all sdists": [*dist.glob("*.tar.gz")],
    }
    for way, requirements in together.items():
        with installed(f"everything, from {way}", *requirements) as python:
            python("-c", RUN_FEATURES, *features)
            report = python(
                "-c", "import subprocess as s; s.check_call('bin/oprack doctor'.split())"
            )
            assert report.count("self-test: passed") == len(features), report
            assert "fbgemm_gpu  none\n" in report, report


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
