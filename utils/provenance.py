"""Which code a run had, and on what."""

import os
import platform
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

COMMIT_VARIABLE = "NFDRL_COMMIT"  # a sweep trains a copy of the code, and says here where that came from


def commit(folder: Path) -> str | None:
    if COMMIT_VARIABLE in os.environ:
        return os.environ[COMMIT_VARIABLE] or None
    if not shutil.which("git"):
        return None
    describe = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    return subprocess.run(describe, cwd=folder, capture_output=True, text=True).stdout.strip() or None


def versions() -> dict[str, str]:
    packages = {package: metadata.version(package) for package in ("torch", "numpy", "ale-py", "gymnasium")}
    return {"python": platform.python_version()} | packages
