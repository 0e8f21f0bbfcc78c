"""oprack's tasks. `ci/nox -s <session>` runs one without any set-up."""

import os
import subprocess
import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).with_name("ci")))

import shared_environment
from conda import conda_environment

nox.options.sessions = ["lint", "typecheck", "tests"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"
# Modules are compiled when first imported. Without the cache, each new process would take seconds.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

ROOT = Path(__file__).parent
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
PACKAGES = sorted(file.parent.name for file in ROOT.glob("packages/*/pyproject.toml"))
FEATURES = [name for name in PACKAGES if (ROOT / "packages" / name / "csrc").exists()]
# Groups that are installed without their own requirements.
WITHOUT_DEPENDENCIES = {"cutlass", "torchrec"}


def share_groups(session: nox.Session, *groups: str) -> None:
    """Give the session torch, the build's needs and these dependency groups."""
    wanted = dict.fromkeys(["torch", "build", "cutlass", *groups])
    alone = [group for group in wanted if group in WITHOUT_DEPENDENCIES]
    others = [group for group in wanted if group not in alone]
    session.log(f"installing into {shared_environment.HOME}: {', '.join(wanted)}")
    shared_environment.install(nox.project.dependency_groups(PROJECT, *others))
    shared_environment.install(nox.project.dependency_groups(PROJECT, *alone), "--no-deps")
    shared_environment.share_with(Path(session.bin).parent)
    folders = [session.bin, str(shared_environment.HOME / "bin"), os.environ["PATH"]]
    session.env["PATH"] = os.pathsep.join(folders)


def install_oprack(session: nox.Session, features: list[str], *groups: str) -> None:
    """Build in place, for the visible GPU if there is one. Unchanged files are not recompiled."""
    share_groups(session, *groups)
    folders = ["./common", *(f"./packages/{feature}" for feature in features)]
    with shared_environment.lock("build"):
        session.install("--force-reinstall", "--no-deps", "--no-build-isolation", *folders)


def pytest(session: nox.Session, *arguments: str, env: dict[str, str] | None = None) -> None:
    """In a worker for each core, unless the arguments have another `-n`."""
    session.env["OMP_WAIT_POLICY"] = "passive"  # Threads that spin would starve the other workers.
    workers = str(min(len(os.sched_getaffinity(0)), 8))
    session.run("python", "-m", "pytest", "-n", workers, "--dist=loadscope", *arguments, env=env)


def split_features(session: nox.Session) -> tuple[list[str], list[str]]:
    """Separate the arguments after `--` into package names and the rest."""
    named = [word for word in session.posargs if word in PACKAGES]
    return named, [word for word in session.posargs if word not in PACKAGES]


@nox.session
def demo(session: nox.Session) -> None:
    """Run all the wheels on generated data, checked against plain PyTorch."""
    install_oprack(session, FEATURES)
    session.run("python", "docs/examples/demo.py")


@nox.session
def tests(session: nox.Session) -> None:
    """Run all tests, or one package's: `-- moe_gather`. Other arguments go to pytest."""
    named, rest = split_features(session)
    everything = not named or not set(named) <= set(FEATURES)
    clients = ["clients", *["torchrec-needs", "torchrec"] * everything]
    install_oprack(session, PACKAGES if everything else named, "test", *clients)
    pytest(session, *(f"packages/{feature}/tests" for feature in named), *rest)


@nox.session
def oracle(session: nox.Session) -> None:
    """Compare ops, and TorchRec's checkpoints, with fbgemm-gpu-cpu. Arguments go to pytest."""
    compared = ["jagged_cumsum", "permute_embeddings", "rowwise_quantize", "tbe_inference"]
    install_oprack(
        session, [*compared, "tbe_training", "fbgemm_compat"], "test", "torchrec-needs", "torchrec"
    )
    session.install("--quiet", "--no-deps", *nox.project.dependency_groups(PROJECT, "oracle"))
    folders = [f"packages/{name}/tests" for name in compared]
    folders += ["ci/tests/test_torchrec.py", "ci/tests/test_serving.py"]
    pytest(session, *folders, "--fbgemm", "-m", "fbgemm and not gpu", *session.posargs)


@nox.session
def asan(session: nox.Session) -> None:
    """Feed generated bad input to CPU builds under AddressSanitizer. Arguments go to pytest."""
    flags = "-fsanitize=address"
    session.env.update(CXXFLAGS=f"{flags} -O1", LDFLAGS=flags, CUDA_VISIBLE_DEVICES="")
    session.env["TORCH_CUDA_ARCH_LIST"] = ""
    install_oprack(session, FEATURES, "test", "clients")
    # Python is not instrumented, so the runtime must come first; it needs libstdc++ beside it.
    compiler = os.environ.get("CXX", "c++")
    libraries = [
        subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    env = {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
    }
    folders = [f"packages/{feature}/tests" for feature in FEATURES]
    chosen = ["-k", "bad or damaged or matches_reference", "-m", "not gpu", "--capture=sys"]
    pytest(session, *folders, *chosen, *session.posargs, env=env)


@nox.session
def bench(session: nox.Session) -> None:
    """Race FBGEMM, if it is importable, and PyTorch. Arguments go to `python -m oprack.bench`."""
    install_oprack(session, split_features(session)[0] or FEATURES, "plot")
    session.run("python", "-m", "oprack.bench", *session.posargs)


@nox.session
def wheels(session: nox.Session) -> None:
    """Build, check and load a wheel and an sdist of everything, in dist/ and dist/compat/."""
    share_groups(session)
    for old in [*ROOT.glob("dist/oprack*"), *ROOT.glob("dist/compat/*")]:
        old.unlink()
    with shared_environment.lock("build"):
        session.run("python", "ci/build_dist.py", "dist")
    built = sorted(map(str, ROOT.glob("dist/oprack_*.whl")))
    session.run("python", "ci/release_checks.py", *built)
    session.install("--force-reinstall", "--no-deps", *built)
    session.run("oprack", "doctor")


@nox.session
def cuda(session: nox.Session) -> None:
    """`wheels` for sm_90a. It needs nvcc, but no GPU."""
    session.env["TORCH_CUDA_ARCH_LIST"] = "9.0a"
    wheels(session)


@nox.session(requires=["wheels"])
def matrix(session: nox.Session) -> None:
    """After `release`, install the wheels anew in each supported way. `-- --full` adds versions."""
    share_groups(session, "test", "release")
    session.run("python", "ci/matrix.py", *session.posargs)


@nox.session
def release(session: nox.Session) -> None:
    """Build manylinux wheels and an index in dist/release/. `-- <tag or package>` picks one."""
    share_groups(session, "release")
    session.run("python", "ci/release.py", *session.posargs)


@nox.session
def docs(session: nox.Session) -> None:
    """Rewrite the generated files: ci/api.json, the wheels' references and the results."""
    install_oprack(session, PACKAGES, "test", "clients")
    for script in ("api_snapshot", "reference", "results"):
        session.run("python", f"ci/{script}.py")


@nox.session
def lint(session: nox.Session) -> None:
    """Check Python with ruff, and C++ and CUDA with clang-format. `-- --fix` rewrites them."""
    session.install("--quiet", *nox.project.dependency_groups(PROJECT, "lint"))
    fix = "--fix" in session.posargs
    session.run("ruff", "check", *["--fix"] * fix)
    session.run("ruff", "format", *["--check"] * (not fix))
    tops = [
        "common/native",
        "common/sparse",
        "common/lookup",
        "common/pairs",
        "ci",
        "docs/examples",
    ]
    tops += [f"packages/{feature}/csrc" for feature in FEATURES]
    native = [
        os.path.join(folder, name)
        for top in tops
        for folder, _, names in os.walk(top)  # It does not follow the links into common/.
        for name in names
        if name.endswith((".h", ".cpp", ".cuh", ".cu"))
    ]
    session.run("clang-format", *(["-i"] if fix else ["--dry-run", "--Werror"]), *native, log=False)


@nox.session(python=False)
def workflows(session: nox.Session) -> None:
    """Check the GitHub workflows with actionlint."""
    actionlint = conda_environment("actionlint", "actionlint=1.7.12") / "bin" / "actionlint"
    session.run(str(actionlint), *map(str, ROOT.glob(".github/workflows/*.yml")))


@nox.session
def typecheck(session: nox.Session) -> None:
    """Run mypy on all source but the tests."""
    share_groups(session, "test", "clients", "typecheck")
    roots = ["common/src", *(f"packages/{name}/src" for name in PACKAGES)]
    folders = ["common", "ci", "docs/examples", *map(str, ROOT.glob("packages/[cf]*/benchmarks"))]
    env = {"MYPYPATH": os.pathsep.join([*roots, *folders])}
    scripts = [*ROOT.glob("ci/*.py"), *ROOT.glob("packages/*/benchmarks/*.py")]
    scripts += [*ROOT.glob("docs/examples/*.py"), *ROOT.glob("docs/examples/plugin/src/*/*.py")]
    sources = ["common/oprack_build", "noxfile.py", *map(str, scripts)]
    session.run("python", "-m", "mypy", *roots, *sources, env=env)
