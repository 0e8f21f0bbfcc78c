"""The metadata hook of the root package, which depends on oprack-core and every op wheel."""

import os
from pathlib import Path
from typing import Any

from hatchling.metadata.core import load_toml
from hatchling.metadata.plugin.interface import MetadataHookInterface


def _release(config: dict[str, Any]) -> str:
    static = config["project"].get("version")
    return static or config["tool"]["hatch"]["metadata"]["hooks"]["custom"]["release"]


class SiblingsHook(MetadataHookInterface):
    """Point at the checkout's folders; with OPRACK_PIN_SIBLINGS=1, pin their versions instead."""

    def update(self, metadata: dict[str, Any]) -> None:
        root = Path(self.root)
        if (root / "PKG-INFO").exists():  # An sdist: hatch takes the pins from there.
            return
        pin = os.environ.get("OPRACK_PIN_SIBLINGS") == "1"
        metadata["dependencies"] = []
        for file in [
            root / "common/pyproject.toml",
            *sorted(root.glob("packages/*/pyproject.toml")),
        ]:
            config = load_toml(str(file))
            project = config["project"]
            if file.parent.name == "common" or "oprack.ops" in project.get("entry-points", {}):
                source = f"=={_release(config)}" if pin else f" @ {file.parent.as_uri()}"
                metadata["dependencies"].append(project["name"] + source)
