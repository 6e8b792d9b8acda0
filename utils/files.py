"""Files that a crash cannot leave half written, and whose damage is noticed."""

import io
import os
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import zstandard

from . import InputError

DAMAGE = (
    FileNotFoundError,
    EOFError,
    KeyError,
    ValueError,
    RuntimeError,
    zipfile.BadZipFile,
    pickle.PickleError,
    zstandard.ZstdError,
)
# What a state may hold beside tensors and plain Python. A schedule written with np.cos leaves NumPy numbers in it.
NUMPY_DATA: list[Any] = [
    np.ndarray,
    np.dtype,
    np.float64(0).__reduce__()[0],
    np.zeros(0).__reduce__()[0],
    *{type(np.dtype(code)) for code in "?bhilqBHILQefd"},
]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file, whichever way it fails to parse."""
    try:
        yield
    except DAMAGE as error:
        raise InputError(f"{path} is missing or damaged") from error


def replace_file(path: Path, content: bytes) -> None:
    """Write a file so that a crash or a full disk leaves either the old content or the new."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def save_screens(path: Path, screens: np.ndarray) -> None:
    replace_file(path, zstandard.ZstdCompressor(level=1, write_checksum=True).compress(screens.data))


def load_screens(path: Path) -> np.ndarray:
    """(N, 84, 84) uint8"""
    with reading(path), path.open("rb") as file:
        if path.suffix == ".npz":  # format 1
            return np.load(file)["frames"]
        return np.frombuffer(bytearray(zstandard.decompress(file.read())), np.uint8).reshape(-1, 84, 84)


def save_tensors(path: Path, state: dict[str, Any]) -> None:
    import torch  # here, so that commands which read only JSON start sooner

    torch.save(state, buffer := io.BytesIO())
    replace_file(path, buffer.getvalue())


def load_tensors(path: Path) -> dict[str, Any]:
    """Data only: the file cannot make this run code."""
    with reading(path):
        with zipfile.ZipFile(path) as archive:
            if member := archive.testzip():  # torch.load does not check the CRCs
                raise zipfile.BadZipFile(member)
        return _load(path)


def can_be_stored(state: Any) -> bool:
    """Whether `load_tensors` would give it back."""
    import torch

    try:
        torch.save(state, buffer := io.BytesIO())
        _load(io.BytesIO(buffer.getvalue()))
    except (pickle.PickleError, AttributeError, TypeError):
        return False
    return True


def _load(source: Path | io.BytesIO) -> Any:
    import torch

    with torch.serialization.safe_globals(NUMPY_DATA):
        return torch.load(source, map_location="cpu", weights_only=True)
