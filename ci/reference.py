"""Write the reference at the end of each wheel's page, docs/<feature>.md, from its docstrings."""

import ast
import dataclasses
import enum
import inspect
import re
import textwrap
from pathlib import Path
from types import ModuleType
from typing import Any

from api_snapshot import members

from oprack import core

DOCS = Path(__file__).parents[1] / "docs"
MARK = "## Reference\n\n<!-- Written by `python ci/reference.py`, from the docstrings. -->\n"


def _signature(name: str, function: Any) -> str:
    """From the source, since `inspect` spells annotations differently in each Python."""
    node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    assert isinstance(node, ast.FunctionDef)
    parameters = ast.unparse(node.args)
    if "." in function.__qualname__:
        parameters = re.sub(r"^(self|cls)(: [^,]+)?(, )?", "", parameters)
    returns = ast.unparse(node.returns) if node.returns and node.name != "__init__" else ""
    ending = f" -> {returns}" if returns else ""
    text = f"{name}({parameters}){ending}"
    if len(text) > 96:
        lines = re.split(r", (?=\*|\w+: )", parameters)
        text = "\n".join([f"{name}(", *(f"    {line}," for line in lines), f"){ending}"])
    return f"```text\n{text}\n```"


def _prose(thing: Any) -> str:
    """The docstring, with its `Args:` as a list."""
    text = inspect.cleandoc(thing.__doc__ or "")
    text = re.sub(r"^(Args|Attributes|Returns):\n", "", text, flags=re.MULTILINE)
    text = re.sub(r"^ {4}(\w+(?:, \w+)*): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^ {4,8}(?=\S)", "  ", text, flags=re.MULTILINE)


def _entry(name: str, thing: Any) -> list[str]:
    if not isinstance(thing, type):
        return [_signature(name, thing), _prose(thing)]
    if issubclass(thing, enum.Enum):
        return [textwrap.fill(", ".join(f"`{each.name}`" for each in thing), 100)]
    constructor = inspect.getattr_static(thing, "__init__")
    ours = getattr(constructor, "__module__", "").startswith("oprack.")
    parts = [_signature(name, constructor)] if ours and not dataclasses.is_dataclass(thing) else []
    parts.append(_prose(thing))
    for key, member in members(thing):
        if inspect.isroutine(member) and member.__doc__:
            parts += [_signature(f"{name}.{key}", member), _prose(member)]
    return parts


def page(feature: str, module: ModuleType) -> str:
    written = (DOCS / f"{feature}.md").read_text(encoding="utf-8").partition(MARK)[0]
    parts = [written.rstrip(), MARK.rstrip()]
    for name in sorted(module.__all__, key=str.lower):
        parts += [f"### `{name}`", *_entry(name, getattr(module, name))]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    for feature, module in core.load_all().items():
        (DOCS / f"{feature}.md").write_text(page(feature, module), encoding="utf-8")
