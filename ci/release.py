"""Build sdists and manylinux wheels into dist/release/, which is a package index."""

import argparse
import importlib.util
import os
import shutil
import subprocess
import tempfile
from collections import defaultdict
from importlib import metadata
from pathlib import Path

import manylinux
import release_checks
from build_dist import build
from distributions import Distribution, chosen_by, distributions
from package_index import INDEX, write_index

ARCHS = "8.0;8.9;9.0a;10.0;12.0"


def compiled_wheels(sdist: Path, output: Path, archs: str) -> None:
    """The Pythons build in one folder, so each after the first compiles only its module.

    The build finds torch, pybind11 and CUTLASS in this environment, so they need only hatchling.
    """
    torch = importlib.util.find_spec("torch")
    assert torch and torch.origin
    settings = manylinux.compiler_settings() | {
        "TORCH_CUDA_ARCH_LIST": archs,
        "OPRACK_TORCH_DIR": str(Path(torch.origin).parent),
    }
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["tar", "-xf", sdist, "-C", scratch], check=True)
        (sources,) = Path(scratch).iterdir()
        for version in manylinux.PYTHONS:
            python = manylinux.python(version, f"hatchling=={metadata.version('hatchling')}")
            command = [str(python), "-m", "hatchling", "build", "--target", "wheel"]
            subprocess.run(command, cwd=sources, env=os.environ | settings, check=True)
        for wheel in sources.glob("dist/*.whl"):
            manylinux.certify(wheel, output)


def release(distribution: Distribution, output: Path, archs: str) -> None:
    """Wheels are built from the sdist, which shows that the sdist is whole."""
    if distribution.is_compiled:
        build(distribution.folder, output, "--sdist")
        compiled_wheels(next(output.glob("*.tar.gz")), output, archs)
    else:
        build(distribution.folder, output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="tag or package", help="default: everything")
    parser.add_argument("--archs", default=ARCHS, help="GPU architectures (default %(default)s)")
    options = parser.parse_args()
    try:
        chosen = [each for word in options.words for each in chosen_by(word)] or distributions()
    except ValueError as error:
        parser.error(str(error))
    with tempfile.TemporaryDirectory() as staging:
        for distribution in dict.fromkeys(chosen):
            release(distribution, Path(staging, distribution.name), options.archs)
        by_python = defaultdict(list)
        for wheel in sorted(Path(staging).glob("oprack-*/*.whl")):
            by_python[wheel.name.split("-")[2]].append(wheel)
        for wheels in by_python.values():
            release_checks.main(wheels)
        for folder in Path(staging).iterdir():
            shutil.copytree(folder, INDEX / folder.name, dirs_exist_ok=True)
    write_index(INDEX)
    print(f"ok  the index is {INDEX.as_uri()}")


if __name__ == "__main__":
    main()
