"""Commands that work on any training script and on the run folders that it writes, and `load` for use from Python."""

from os import PathLike
from pathlib import Path
from typing import Any


def load(path: str | PathLike[str], script: str | PathLike[str] | None = None, **changes: Any) -> Any:
    """The agent of a run folder or a model file, on the CPU and ready to call: docs/python.md shows how.

    `script` names a fork that lies elsewhere, and `changes` are fields of `Args`, such as `cvar_alpha`.
    """
    from tools.lib import agents  # here, so that a command imports only what it needs

    return agents.load(Path(path).expanduser(), str(script) if script else None, changes).agent
