"""Builds the wheel: the scripts, `utils` and `tools` go under one package, `nfdrl`, and import each other there."""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class UnderOnePackage(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.staging = tempfile.TemporaryDirectory()
        root, package = Path(self.root), Path(self.staging.name)
        (package / "__init__.py").write_bytes(b'"""Single-file distributional agents for Atari."""\n')
        for pattern in "*_atari.py", "utils/*.py", "tools/*.py", "tools/data/*":
            for source in root.glob(pattern):
                copy = package / source.relative_to(root)
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(re.sub(rb"(?m)^( *)from (utils|tools)\b", rb"\1from nfdrl.\2", source.read_bytes()))
        build_data["force_include"][str(package)] = "nfdrl"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.staging.cleanup()
