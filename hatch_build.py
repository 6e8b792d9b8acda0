"""Builds the wheel: the listed files go under one package, `nfdrl`, and import each other there."""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = b'''"""Single-file distributional agents for Atari."""

from nfdrl.tools import load

__all__ = ["load"]
'''


class UnderOnePackage(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.staging = tempfile.TemporaryDirectory()
        root, package = Path(self.root), Path(self.staging.name)
        (package / "__init__.py").write_bytes(PACKAGE)
        for name in self.config["files"]:
            copy = package / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(re.sub(rb"(?m)^( *)from (utils|tools)\b", rb"\1from nfdrl.\2", (root / name).read_bytes()))
        build_data["force_include"][str(package)] = "nfdrl"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.staging.cleanup()
