"""Record which wheel holds which op, for the wheels that do discovery."""

import json
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.core import load_toml

sys.path.insert(0, str(Path(__file__).parents[1]))  # hatch loads this file outside its package.

from oprack_build.links import include_link_targets
from oprack_build.manifest import public_ops


class CatalogHook(BuildHookInterface[Any]):
    """The option `catalog` is the file to write."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        if not (root / "PKG-INFO").exists():  # An sdist has no siblings, and brings its catalog.
            checkout = Path(__file__).resolve().parents[2]
            catalog = {
                load_toml(str(sources.with_name("pyproject.toml")))["project"]["name"]: {
                    "feature": sources.parent.name,
                    "ops": public_ops(sources.parent),
                }
                for sources in sorted(checkout.glob("packages/*/csrc"))
            }
            (root / self.config["catalog"]).write_text(json.dumps(catalog, indent=1))
        build_data["artifacts"].append(self.config["catalog"])
        if self.target_name == "sdist":
            include_link_targets(root, build_data)
