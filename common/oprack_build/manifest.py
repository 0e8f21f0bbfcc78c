"""Read a package's op names from its sources, so that no list of them is kept by hand."""

import os
import re
from pathlib import Path

_SCHEMA = re.compile(r'\b(?:m\.def|define_op)\(\s*"(\w+)\(')
_MODULE = re.compile(
    r"^class (\w+)\b(?:(?!^class ).)*?def forward\(\s*self", re.MULTILINE | re.DOTALL
)


def source_files(folder: Path, *suffixes: str) -> list[Path]:
    """All files with one of `suffixes` below `folder`, through symbolic links."""
    walk = os.walk(folder, followlinks=True)
    return sorted(
        Path(at, name) for at, _, names in walk for name in names if name.endswith(suffixes)
    )


def public_ops(package: Path) -> list[str]:
    """The op schemas and `nn.Module` classes that `package` defines, except those named `_...`."""
    files = source_files(package / "csrc", ".cpp") + source_files(package / "src", ".py")
    texts = (file.read_text(encoding="utf-8") for file in files)
    names = {name for text in texts for name in _SCHEMA.findall(text) + _MODULE.findall(text)}
    return sorted(name for name in names if not name.startswith("_"))
