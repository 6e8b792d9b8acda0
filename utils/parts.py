"""The parts that a script names for its checkpoints: how each kind is saved and put back."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import InputError
from .files import can_be_stored
from .replay import ReplayBuffer


def state_of(part: Any) -> Any:
    if isinstance(part, np.random.Generator):
        return part.bit_generator.state
    return part if isinstance(part, Tensor | np.ndarray) else part.state_dict()


def check(parts: dict[str, Any]) -> None:
    """Refuse now what would make a checkpoint that cannot be opened."""
    for name, part in parts.items():
        if not isinstance(part, ReplayBuffer | np.random.Generator | Tensor | np.ndarray) and not (
            hasattr(part, "state_dict") and can_be_stored(part.state_dict())
        ):
            raise InputError(f"{name!r} cannot be saved: it needs a state_dict of tensors, arrays and plain Python")


def save(parts: dict[str, Any], folder: Path) -> tuple[dict[str, Any], set[str]]:
    """Each part's state, and the files of screens in `folder` that those states need."""
    states, files = {}, set[str]()
    for name, part in parts.items():
        if isinstance(part, ReplayBuffer):
            states[name] = part.save(folder, name)
            files |= {file for _, _, file in part.chunks}
        else:
            states[name] = state_of(part)
    return states, files


def restore(parts: dict[str, Any], states: dict[str, Any], folder: Path) -> None:
    for name, part in parts.items():
        if name not in states:
            raise InputError(f"the checkpoint in {folder} is older than the script's {name!r}, which would start anew")
        try:
            restore_one(part, states[name], folder)
        except (RuntimeError, ValueError, KeyError) as error:
            raise InputError(f"the script's {name!r} does not fit the checkpoint in {folder}") from error


def restore_one(part: Any, state: Any, folder: Path) -> None:
    if isinstance(part, ReplayBuffer):
        part.load(folder, state)
    elif isinstance(part, np.random.Generator):
        part.bit_generator.state = state
    elif isinstance(part, Tensor | np.ndarray):
        if part.shape != state.shape:
            raise ValueError(state.shape)
        with torch.no_grad():
            part[...] = state
    elif isinstance(part, torch.optim.Optimizer):
        part.load_state_dict(part.state_dict() | state)  # format 1 stored none of its settings
    else:
        part.load_state_dict(state)
