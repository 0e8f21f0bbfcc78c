"""The build hook of the op wheels. Each package links this folder beside its pyproject.toml."""

import json
import shutil
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

sys.path.insert(0, str(Path(__file__).parents[1]))  # hatch loads this file outside its package.

from oprack_build import toolchain
from oprack_build.compiler import compile_package
from oprack_build.manifest import public_ops


class WheelHook(BuildHookInterface[Any]):
    """Compile `csrc/`. The option `cutlass = true` adds CUTLASS to CUDA builds.

    The option `parts` names sources that are compiled in several parts, with the number of each.
    """

    @cached_property
    def target(self) -> toolchain.Target:
        return toolchain.choose_target()

    @property
    def needs_cutlass(self) -> bool:
        return bool(self.config.get("cutlass") and self.target.archs)

    def dependencies(self) -> list[str]:
        # Asking for torch unconditionally would download gigabytes for every isolated build.
        torch = [] if toolchain.find_torch() else ["torch>=2.11"]
        return torch + ["nvidia-cutlass==4.2.0.0"] * self.needs_cutlass

    def _folders(self) -> dict[str, Path]:
        wanted = {"torch": toolchain.find_torch(), "pybind11": toolchain.find_package("pybind11")}
        if self.needs_cutlass:
            library = toolchain.find_package("cutlass_library")
            wanted["cutlass"] = library and library / "source"
        if missing := [name for name, folder in wanted.items() if folder is None]:
            names = " ".join(missing).replace("cutlass", "nvidia-cutlass==4.2.0.0")
            raise toolchain.BuildError(f"the build needs: pip install {names}")
        return {name: folder for name, folder in wanted.items() if folder}

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root, target = Path(self.root), self.target
        kind = f"CUDA ({target.local_version})" if target.archs else "CPU-only"
        self.app.display_warning(f"{self.metadata.name}: {kind} build: {target.reason}")

        files = compile_package(root, target, self._folders(), self.config.get("parts", {}))
        manifest = files[0].with_name("ops.json")
        manifest.write_text(json.dumps(public_ops(root)))
        package = next((root / "src" / "oprack").glob("*/__init__.py")).parent
        for file in [*files, manifest]:
            if version == "editable":
                (package / file.name).unlink(missing_ok=True)  # A process may have it mapped.
                shutil.copy(file, package)
            else:
                build_data["force_include"][str(file)] = f"oprack/{package.name}/{file.name}"

        build_data.update(pure_python=False, infer_tag=True)
