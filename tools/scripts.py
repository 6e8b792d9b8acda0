"""Finding and importing a training script, a fork too."""

import importlib.util
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import tyro

from utils import InputError

ROOT = Path(__file__).resolve().parents[1]  # the clone, or the installed package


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
    spec.loader.exec_module(script)
    if missing := [part for part in ("Args", "Agent", "Encoder", "check_ranges") if not hasattr(script, part)]:
        raise InputError(f"{name} is not a training script: it has no {missing[0]}")
    return script


def parse_flags(script: ModuleType, flags: Sequence[str]) -> Any:
    """The script's own `Args`, as its command line would make them."""
    args = tyro.cli(script.Args, args=flags, prog=Path(str(script.__file__)).name)
    script.check_ranges(args)
    return args


def split_flags(entry: str) -> tuple[str, list[str]]:
    """A script and its own flags from one argument, such as "nfdrl_atari.py --loss exact"."""
    name, dashes, flags = entry.partition(" --")
    try:
        return name.strip(), shlex.split(dashes + flags)
    except ValueError as error:
        raise InputError(f"cannot read the flags in {entry!r}: {error}") from error


def build_agent(script: ModuleType, args: Any, num_actions: int) -> Any:
    encoder = script.Encoder(args.encoder)
    return script.Agent(encoder, encoder.num_features, num_actions, args)
