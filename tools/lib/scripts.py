"""Finding and importing a training script, a fork too."""

import importlib.util
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from utils import InputError, flags

ROOT = Path(__file__).resolve().parents[2]  # the clone, or the installed package


def shipped() -> list[str]:
    return sorted(path.name for path in ROOT.glob("*_atari.py"))


def find(name: str) -> Path:
    """A script by its path, or one beside the tools by its name: `c51_atari.py`, `c51_atari` or `c51-atari`."""
    for path in Path(name).expanduser(), ROOT / name, ROOT / f"{name.replace('-', '_')}.py":
        if path.is_file() and path.suffix == ".py":
            return path.resolve()
    raise InputError(f"there is no script {name}: give a path to a .py file, or one of {', '.join(shipped())}")


def load(name: str) -> ModuleType:
    path = find(name)
    sys.path.extend(folder for folder in (str(path.parent), str(ROOT)) if folder not in sys.path)
    spec = importlib.util.spec_from_file_location(f"script_{path.stem}", path)
    assert spec and spec.loader
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(script)
    except ImportError as error:
        if error.name not in ("utils.replay", "nfdrl.utils.replay"):
            raise
        raise InputError(
            f"{name} is from before version 0.2: paste its algorithm into a new copy of a script"
        ) from error
    if missing := [part for part in ("Args", "make_agent") if not hasattr(script, part)]:
        raise InputError(f"{name} is not a training script: it has no {missing[0]}")
    return script


def parse_flags(script: ModuleType, words: Sequence[str]) -> Any:
    """The script's own `Args`, as its command line would make them."""
    return flags.parse(script.Args, words, Path(str(script.__file__)).name)


def split_flags(entry: str) -> tuple[str, list[str]]:
    """A script and its own flags from one argument, such as "nfdrl_atari.py --loss exact"."""
    name, dashes, words = entry.partition(" --")
    try:
        return name.strip(), shlex.split(dashes + words)
    except ValueError as error:
        raise InputError(f"cannot read the flags in {entry!r}: {error}") from error
