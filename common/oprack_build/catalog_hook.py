"""The build hook of oprack-core: record which wheel holds which op."""

import json
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.core import load_toml

sys.path.insert(0, str(Path(__file__).parents[1]))  # hatch loads this file outside its package.

from oprack_build.links import include_link_targets
from oprack_build.manifest import public_ops

CATALOG = "src/oprack/core/catalog.json"


class CatalogHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        if not (root / "PKG-INFO").exists():  # An sdist has no siblings, and brings its catalog.
            catalog = {
                load_toml(str(project))["project"]["name"]: {
                    "feature": project.parent.name,
                    "ops": public_ops(project.parent),
                }
                for project in sorted(root.parent.glob("packages/*/pyproject.toml"))
            }
            (root / CATALOG).write_text(json.dumps(catalog, indent=1))
        build_data["artifacts"].append(CATALOG)
        if self.target_name == "sdist":
            include_link_targets(root, build_data)
