"""Check built wheels before they are handed out: `python ci/release_checks.py <wheel> ...`."""

import configparser
import email
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from distributions import ROOT

MOST_BYTES = 40_000_000  # For the wheels of one command together.

_EXPORTED = re.compile(r"oprack_\w+|PyInit__native")
# The C shims are the stable ABI. The rest is the C and C++ runtime, whose symbols have versions.
_FROM_ANYWHERE = r"\S+@(GLIBC|GLIBCXX|CXXABI|GCC)_[\d.]+|_ITM_\w+|__gmon_start__|__cxa_finalize"
_IMPORTED = {
    "libkernels": re.compile(rf"(aoti_)?torch_\w+|{_FROM_ANYWHERE}"),
    "_native": re.compile(rf"_?Py\w+|{_FROM_ANYWHERE}"),
}
_NEEDED = re.compile(r"(lib(torch_cpu|stdc\+\+|m|gcc_s|c|dl|rt|pthread)|ld-linux-[\w-]+)\.so[.\d]*")


def _symbols(library: Path, which: str) -> list[str]:
    command = ["nm", "-Dj", "--extern-only", which, str(library)]
    return subprocess.check_output(command, text=True).split()


def library_problems(library: Path) -> Iterator[str]:
    for symbol in _symbols(library, "--defined-only"):
        if not _EXPORTED.fullmatch(symbol):
            yield f"{library.name} exports {symbol}"
    for symbol in _symbols(library, "--undefined-only"):
        if not _IMPORTED[library.name.partition(".")[0]].fullmatch(symbol):
            yield f"{library.name} imports {symbol}, which is not of the stable ABI"
    dynamic = subprocess.check_output(["readelf", "-d", library], text=True)
    for tag, value in re.findall(r"\((NEEDED|RPATH|RUNPATH)\).*\[(.*)\]", dynamic):
        if not _NEEDED.fullmatch(value):
            yield f"{library.name} has {tag} {value}"


def metadata_problems(info: Path, source: Path) -> Iterator[str]:
    fields = email.message_from_string((info / "METADATA").read_text(encoding="utf-8"))
    for name in ("Summary", "Requires-Python", "License-Expression"):
        if not fields[name]:
            yield f"the metadata has no {name}"
    if fields.get_payload() != (source / "README.md").read_text(encoding="utf-8"):
        yield "the description is not the README"
    changelog = (source / "CHANGELOG.md").read_text(encoding="utf-8")
    if re.findall(r"^## (\S+)", changelog, re.MULTILINE)[:1] != fields["Version"].split("+")[:1]:
        yield f"the changelog does not start with {fields['Version']}"
    for requirement in fields.get_all("Requires-Dist", []):
        if "extra ==" not in requirement and requirement != "torch>=2.11":
            yield f"it requires {requirement}"
    for licence in source.glob("LICENSE*"):
        shipped = info / "licenses" / licence.name
        if not shipped.exists() or shipped.read_bytes() != licence.read_bytes():
            yield f"{licence.name} is missing, or differs from the checkout's"


def op_wheel_problems(info: Path, feature: str) -> Iterator[str]:
    entries = configparser.ConfigParser()
    entries.read(info / "entry_points.txt")
    if entries.get("oprack.ops", feature, fallback=None) != f"oprack.{feature}":
        yield f"there is no entry point {feature}"
    package = info.parent / "oprack" / feature
    for pattern in ("libkernels.so", "_native.*.so", "ops.json", "py.typed"):
        if not any(package.glob(pattern)):
            yield f"{pattern} is missing"
    for file in info.parent.rglob("*"):
        if file.is_file() and not {package, info} & set(file.parents):
            yield f"{file.relative_to(info.parent)} lies outside the wheel's own folder"
    for library in package.glob("*.so"):
        yield from library_problems(library)


def problems_of(wheel: Path) -> list[str]:
    name = wheel.name.partition("-")[0].removeprefix("oprack_")
    source = ROOT / "common" if name == "core" else ROOT / "packages" / name
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
        (info,) = Path(folder).glob("*.dist-info")
        problems = list(metadata_problems(info, source))
        if (source / "csrc").exists():
            problems += op_wheel_problems(info, name)
    return problems


def main(wheels: list[Path]) -> None:
    problems = [f"{wheel.name}: {problem}" for wheel in wheels for problem in problems_of(wheel)]
    total = sum(wheel.stat().st_size for wheel in wheels)
    if total >= MOST_BYTES:
        problems.append(f"the wheels take {total} bytes")
    if problems or not wheels:
        sys.exit("\n".join(problems) or __doc__)
    print(f"ok  {len(wheels)} checked, {total / 1e6:.1f} MB")


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
