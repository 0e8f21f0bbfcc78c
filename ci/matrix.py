"""Install oprack in every documented way, each time into a new environment, and run it there.

It takes the wheels in dist/ and the index in dist/release/. By default one wheel stands for all in
the ways that compile, since they share their build. `--full` needs a release of everything. It
tries each wheel in each way, beside the wheels of the previous release, and with every supported
Python and torch, which downloads some gigabytes.
"""

import re
import shlex
import sys
import tempfile
import zipfile
from collections import Counter
from pathlib import Path

import matrix_index
import matrix_versions
from distributions import ROOT, pinned
from environments import check_features, doctor, installed, run, snapshot
from shared_environment import HOME

# Prints what `torch.ops.fbgemm` gives with jagged_cumsum and without moe_gather.
RUN_COMPAT = """
import fbgemm_gpu.sparse_ops, torch
print(torch.ops.fbgemm.asynchronous_complete_cumsum(torch.tensor([2])))
try:
    torch.ops.fbgemm.index_shuffling
except AttributeError as error:
    print(error)
"""


class Matrix:
    def __init__(self, scratch: Path, full: bool) -> None:
        self.full = full
        self.scratch, self.checkout, self.dist = scratch, scratch / "checkout", ROOT / "dist"
        snapshot(self.checkout)
        self.url = f"git+{self.checkout.as_uri()}"
        self.features = sorted(path.parent.name for path in self.checkout.glob("packages/*/csrc"))

    def built(self, name: str, suffix: str) -> Path:
        folder = self.dist / "compat" if name == "fbgemm_compat" else self.dist
        (file,) = folder.glob(f"oprack_{name}-*{suffix}")
        return file

    def wheel(self, name: str) -> Path:
        return self.built(name, ".whl")

    def ways(self, name: str) -> dict[str, str | Path]:
        return {
            "folder": self.checkout / "packages" / name,
            "git URL": f"{self.url}#subdirectory=packages/{name}",
            "wheel": self.wheel(name),
            "sdist": self.built(name, ".tar.gz"),
        }

    def no_shared_files(self) -> None:
        wheels = map(zipfile.ZipFile, [*self.dist.glob("*.whl"), self.wheel("fbgemm_compat")])
        owners = Counter(name for wheel in wheels for name in wheel.namelist())
        if shared := [name for name, count in owners.items() if count > 1]:
            sys.exit(f"FAILED: several wheels own {shared}")

    def alone(self, feature: str) -> None:
        for way, requirement in self.ways(feature).items():
            if not (self.full or way == "wheel" or feature == "jagged_cumsum"):
                continue
            with installed(f"{feature} alone, from its {way}", requirement) as python:
                check_features(python, feature)
                listing = python("-m", "pip", "list", "--format=freeze")
                (version,) = re.findall(r"^oprack.*==(.*)", listing, re.MULTILINE)
                assert bool(re.search(r"\+(cpu|cu\d)", version)) == (way != "sdist"), version

    def compat(self) -> None:
        for way, requirement in self.ways("fbgemm_compat").items():
            if not (self.full or way == "sdist"):  # Later steps take its wheel and its folder.
                continue
            label = f"fbgemm_compat, from its {way}"
            with installed(label, requirement, self.wheel("jagged_cumsum")) as python:
                output = python("-c", RUN_COMPAT)
                assert "tensor([0, 2])" in output and "oprack-moe-gather" in output, output

    def together(self) -> None:
        """The manual's commands install from the root folder."""
        ways: dict[str, list[str | Path]] = {"all wheels": [*self.dist.glob("*.whl")]}
        if self.full:
            ways |= {"the root git URL": [self.url], "all sdists": [*self.dist.glob("*.tar.gz")]}
        for way, requirements in ways.items():
            with installed(f"everything, from {way}", *requirements) as python:
                check_features(python, *self.features)
                assert "fbgemm_gpu  none\n" in doctor(python, len(self.features))

    def fewer_and_fewer(self) -> None:
        wheels = map(self.wheel, [*self.features, "core"])
        with installed("one wheel fewer at a time", *wheels) as python:
            for gone, feature in enumerate(self.features):
                check_features(python, *self.features[gone:])
                python("-m", "pip", "uninstall", "--yes", f"oprack-{feature}")
            check_features(python)

    def plugin(self) -> None:
        folder = self.checkout / "docs" / "examples" / "plugin"
        wheels = [self.wheel(name) for name in ("core", "fbgemm_compat", "jagged_cumsum")]
        with installed("a third party's plugin", folder, *wheels) as python:
            assert "scaled-rows 1.0" in doctor(python, 2)
            python("-c", "import fbgemm_gpu, torch; torch.ops.fbgemm.scale_rows")
            python(
                "-m", "pytest", "-p", "oprack.testing.plugin", folder / "tests", "-c", "/dev/null"
            )

    def manual(self) -> None:
        """Each block of pip commands in the manual, as it stands."""
        for page in [self.checkout / "README.md", *sorted(self.checkout.glob("docs/*.md"))]:
            for block in re.findall(r"```sh\n((?:pip .*\n)+)```", page.read_text(encoding="utf-8")):
                with installed(f"the commands of {page.name}") as python:
                    for line in block.splitlines():
                        python("-m", *shlex.split(line, comments=True), cwd=self.checkout)
                    python("-c", "import torchrec" if "torchrec" in block else "import oprack")
                    if "pip install . " in block:
                        check_features(python, *self.features)

    def new_wheel(self) -> None:
        """The commands of extending.md, in a checkout of their own that shares the environment."""
        snapshot(checkout := self.scratch / "extended")
        (checkout / ".nox").mkdir()
        (checkout / ".nox" / HOME.name).symlink_to(HOME)
        page = (checkout / "docs" / "extending.md").read_text(encoding="utf-8")
        (commands,) = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
        run("sh", "-ec", commands, cwd=checkout)
        print("ok  the commands of extending.md", flush=True)


def main(scratch: Path, arguments: list[str]) -> None:
    if arguments not in ([], ["--full"]):
        sys.exit(__doc__)
    matrix = Matrix(scratch, full=bool(arguments))
    matrix.no_shared_files()
    for feature in matrix.features:
        matrix.alone(feature)
    matrix.compat()
    matrix.together()
    matrix.plugin()
    matrix.manual()
    wheels = [matrix.wheel(name) for name in [*matrix.features, "core", "fbgemm_compat"]]
    matrix_versions.beside_fbgemm(wheels, matrix.features, HOME, pinned("fbgemm-gpu-cpu"))
    for feature in matrix.features if matrix.full else ["jagged_cumsum"]:
        matrix_index.by_name(feature)
    if matrix.full:
        matrix_index.sdists_with_uv(matrix.features)
        matrix_index.beside_previous_release(scratch, matrix.features)
        matrix.fewer_and_fewer()
        matrix.new_wheel()
        matrix_versions.print_table(matrix.checkout, matrix.features)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), sys.argv[1:])
