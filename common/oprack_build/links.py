"""Make an sdist stand alone."""

from pathlib import Path
from typing import Any


def include_link_targets(root: Path, build_data: dict[str, Any]) -> None:
    """hatch follows links to folders, but would store a link to a file as a dangling link."""
    for link in [*root.glob("LICENSE*"), *root.glob("src/**/*.py"), *root.glob("csrc/*/*")]:
        if link.is_symlink():
            build_data["force_include"].pop(str(link), None)
            build_data["force_include"][str(link.resolve())] = str(link.relative_to(root))
