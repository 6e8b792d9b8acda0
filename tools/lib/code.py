"""A script with the local modules that it imports, copied so that an edit cannot reach a sweep under way."""

import ast
import functools
import hashlib
import shutil
import tempfile
from pathlib import Path

from tools.lib.scripts import ROOT
from utils import provenance
from utils.run_folder import code_digest


class Code:
    def __init__(self, script: Path) -> None:
        self.script = script
        self.commit = provenance.commit(script.parent)
        files = local_files(script)
        self.sources = {name: path.read_bytes() for name, path in files.items()}
        self.digest = digest([(name, code_digest(path)) for name, path in files.items()])  # blind to comments

    def freeze(self, folder: Path) -> Path:
        """The script, in a copy of the whole under `folder`."""
        copy = folder / digest(list(self.sources.items()))
        if not copy.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as staging:
                for name, source in self.sources.items():
                    path = Path(staging, "code", name)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(source)
                if not copy.exists():  # another sweep may have been quicker
                    shutil.move(Path(staging, "code"), copy)
        return copy / self.script.name


def digest(files: list) -> str:
    return hashlib.sha256(repr(sorted(files)).encode()).hexdigest()[:12]


def local_files(script: Path) -> dict[str, Path]:
    """By their relative paths: the script, and the modules and packages beside it or the tools that it reaches."""
    files, unread = {script.name: script}, [script]
    while unread:
        for module in imported_by(unread.pop().read_bytes()):
            for name, path in module_files(module, [script.parent, ROOT]).items():
                if name not in files:
                    files[name] = path
                    unread.append(path)
    return files


@functools.cache
def imported_by(source: bytes) -> set[str]:
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return {name.split(".")[0] for name in names}


def module_files(module: str, homes: list[Path]) -> dict[str, Path]:
    for home in homes:
        if (home / module / "__init__.py").is_file():
            return {path.relative_to(home).as_posix(): path for path in (home / module).rglob("*.py")}
        if (home / f"{module}.py").is_file():
            return {f"{module}.py": home / f"{module}.py"}
    return {}
