"""The checkout's distributions, with their names, versions and tags."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]


class Distribution(NamedTuple):
    folder: Path
    name: str
    version: str

    @property
    def tag(self) -> str:
        return f"{self.name}-v{self.version}"

    @property
    def is_compiled(self) -> bool:
        return (self.folder / "csrc").exists()


def _read(folder: Path) -> Distribution:
    text = (folder / "pyproject.toml").read_text(encoding="utf-8")
    (name,) = re.findall(r'^name = "(.*)"', text, re.MULTILINE)
    (version,) = re.findall(r'^(?:version|release) = "(.*)"', text, re.MULTILINE)
    return Distribution(folder, name, version)


def distributions() -> list[Distribution]:
    """The root's comes first."""
    packages = [file.parent for file in sorted(ROOT.glob("packages/*/pyproject.toml"))]
    return [_read(folder) for folder in [ROOT, ROOT / "common", *packages]]


def chosen_by(word: str) -> list[Distribution]:
    """What a tag or a package's short name releases. The root's tag stands for everything."""
    root, *others = everything = distributions()
    if word == root.tag:
        return everything
    for each in others:
        if word in (each.tag, each.name.removeprefix("oprack-").replace("-", "_")):
            return [each]
    tags = ", ".join(each.tag for each in everything)
    raise ValueError(f"{word} is no package, and no tag of this checkout's versions: {tags}")


def pinned(name: str) -> str:
    """The requirement for `name` in the root's dependency groups."""
    (requirement,) = re.findall(rf'"({name}==[^"]+)"', (ROOT / "pyproject.toml").read_text())
    return requirement
