"""An op wheel's version: its `release`, plus what it is built for, as in 0.1.0+cu130.sm90a."""

import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

sys.path.insert(0, str(Path(__file__).parents[1]))  # hatch loads this file outside its package.

from oprack_build.links import include_link_targets
from oprack_build.toolchain import choose_target


class LocalVersionHook(MetadataHookInterface):
    """pip wants the final version before it builds, so a build hook would be too late.

    hatch skips this hook in an sdist, whose wheel must have the sdist's own version.
    """

    def update(self, metadata: dict[str, Any]) -> None:
        metadata["version"] = f"{self.config['release']}+{choose_target().local_version}"


class SdistHook(BuildHookInterface[Any]):
    """Sources suit every target, so an sdist carries the bare release."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        include_link_targets(Path(self.root), build_data)
        release = self.metadata.version.partition("+")[0]
        self.metadata._version = self.metadata._original_version = release  # No public setter.
