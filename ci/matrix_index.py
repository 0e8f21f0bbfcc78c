"""The part of the matrix that installs by name, from the index that a release writes."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import manylinux
from distributions import chosen_by
from environments import Python, check_features, doctor, installed, run
from package_index import INDEX
from shared_environment import HOME

PREVIOUS_RELEASE = "87ef7ad"
FROM_INDEX = "--index-url", INDEX.as_uri()
NO_COMPILER = {"PATH": os.devnull, "CXX": os.devnull}
_WHEEL_TAG = (
    "import importlib.metadata as m, sys; print(m.distribution(sys.argv[1]).read_text('WHEEL'))"
)


def name_of(package: str) -> str:
    (distribution,) = chosen_by(package)
    if not (INDEX / distribution.name).exists():
        sys.exit(f"FAILED: {distribution.name} is not in the index; run `ci/nox -s release` first")
    return distribution.name


def uv_of(python: Python) -> Callable[..., str]:
    """`uv pip <command>` for that environment."""
    executable = python("-c", "import sys; print(sys.executable)").strip()
    return partial(run, HOME / "bin" / "uv", "pip", VIRTUAL_ENV=str(Path(executable).parents[1]))


def is_manylinux(python: Python, name: str) -> bool:
    return manylinux.PLATFORM in python("-c", _WHEEL_TAG, name)


def by_name(feature: str) -> None:
    name = name_of(feature)
    with installed(f"{feature} by name, with pip and no compiler") as python:
        python("-m", "pip", "install", *FROM_INDEX, name, **NO_COMPILER)
        assert is_manylinux(python, name)
        check_features(python, feature)
    with installed(f"{feature} by name, with uv and no compiler") as python:
        # uv does not see the torch that this environment shares.
        uv_of(python)("install", "--no-deps", "--index", INDEX.as_uri(), name, **NO_COMPILER)
        assert is_manylinux(python, name)
        check_features(python, feature)
    sdist = "--no-build-isolation", "--no-cache-dir", "--no-binary", name, name
    with installed(f"{feature} by name, from its sdist", *FROM_INDEX, *sdist) as python:
        assert not is_manylinux(python, name)
        check_features(python, feature)


def sdists_with_uv(features: list[str]) -> None:
    names = list(map(name_of, features))
    with installed("all sdists by name, with uv") as python:
        options = "--no-deps", "--no-cache", "--index", INDEX.as_uri()
        uv_of(python)("install", *options, *(f"--no-binary={name}" for name in names), *names)
        assert not any(is_manylinux(python, name) for name in names)
        check_features(python, *features)


def _previous_wheels(scratch: Path) -> list[Path]:
    archive, checkout, wheels = (scratch / f"previous{end}" for end in (".tar", "", "_wheels"))
    run("git", "archive", "-o", archive, PREVIOUS_RELEASE)
    checkout.mkdir()
    run("tar", "-xf", archive, "-C", checkout)
    build = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w"]
    run(*build, wheels, checkout / "common", *checkout.glob("packages/*/"))
    return sorted(wheels.glob("*.whl"))


def beside_previous_release(scratch: Path, features: list[str]) -> None:
    """Each wheel alone joins, or replaces its own among, all those of the previous release."""
    old = _previous_wheels(scratch)
    had = [name for name in features if any(f"oprack_{name}-" in wheel.name for wheel in old)]
    for package in [*features, "core", "fbgemm_compat"]:
        (new,) = chosen_by(package)
        present = [name for name in features if name in (*had, package)]
        with installed(f"{new.tag} beside the wheels of {PREVIOUS_RELEASE}", *old) as python:
            python("-m", "pip", "install", *FROM_INDEX, f"{name_of(package)}=={new.version}")
            check_features(python, *present)
            doctor(python, len(present))
            python("-c", "import fbgemm_gpu, torch; torch.ops.fbgemm.asynchronous_complete_cumsum")
            python("-m", "pip", "uninstall", "--yes", new.name)
            check_features(python, *(name for name in present if name != package))
