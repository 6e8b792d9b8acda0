"""Argument types and a progress bar that the commands share."""

import argparse
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def whole(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError(f"must be 0 or more, not {text}")
    return int(text)


def path(text: str) -> Path:
    return Path(text).expanduser()


def output(*suffixes: str) -> Callable[[str], Path]:
    """A file to write, checked before the work that fills it."""

    def file(text: str) -> Path:
        if path(text).suffix.lower() not in suffixes:
            raise argparse.ArgumentTypeError(f"{text} must end in {' or '.join(suffixes)}")
        if not os.access(path(text).parent, os.W_OK):
            raise argparse.ArgumentTypeError(f"{path(text).parent} is not a folder that can be written to")
        return path(text)

    return file


def cores() -> int:
    """Those that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def progress(items: Iterable[T], total: int | None = None) -> Iterable[T]:
    return tqdm(items, total=total, disable=None, leave=False)
