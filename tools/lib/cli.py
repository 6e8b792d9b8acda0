"""Argument types and a progress bar that the commands share."""

import argparse
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from tqdm import tqdm

from utils.flags import whole_number


def at_least(lowest: int, most: int = 2**63 - 1) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not lowest <= (value := whole_number(text)) <= most:
            limit = f"{lowest} or more" if value < lowest else f"{most:,} at most"
            raise argparse.ArgumentTypeError(f"must be {limit}, not {text}")
        return value

    return number


count, whole = at_least(1), at_least(0)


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


def progress[T](items: Iterable[T], total: int | None = None) -> Iterable[T]:
    return tqdm(items, total=total, disable=None, leave=False)
