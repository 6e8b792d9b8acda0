"""One run of a sweep, as a process."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tools.lib.code import Code
from tools.lib.scripts import ROOT
from utils import InputError
from utils.provenance import COMMIT_VARIABLE
from utils.run_folder import RunFolder

PROCESS_BYTES = 1_200_000_000  # a run's memory beside its replay
# On Windows `terminate` kills. Ctrl-Break can be handled, and reaches one process if that has a group of its own.
STOP_SIGNAL = getattr(signal, "CTRL_BREAK_EVENT", signal.SIGTERM)
OWN_GROUP = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)


@dataclass
class Job:
    code: Code
    flags: list[str]
    folder: Path
    steps: int
    replay_bytes: int  # when it is full
    cuda: bool

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.folder)

    @property
    def log(self) -> Path:
        return self.folder.parent / "logs" / f"{self.folder.name}.log"

    @property
    def state(self) -> str:
        return "complete" if self.run.is_complete else "unfinished" if self.run.is_run else "new"

    @property
    def steps_done(self) -> int:
        return self.steps if self.run.is_complete else self.run.last_logged_step()

    def code_versions(self) -> set[str]:
        """The digests of the code with which a sweep has trained it."""
        note = self.log.with_suffix(".code")
        return set(note.read_text().split()) if note.exists() else set()

    def start(self, flags: Sequence[str], env: dict[str, str], **options: Any) -> subprocess.Popen[bytes]:
        """Begin the run or carry it on. The user's flags come after these, so they may set --threads."""
        script = self.code.freeze(self.folder.parent / "code")
        if self.state == "unfinished":  # with nothing learned, it takes the mended script's defaults
            with suppress(InputError):  # its script will name the cause
                self.run.clear_if_unsaved()
        place = f"--run-dir={self.folder}" if self.state == "new" else f"--resume={self.folder}"
        paths = [str(self.code.script.parent), os.environ.get("PYTHONPATH"), str(ROOT)]  # for what was not copied
        own = {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONUTF8": "1",
            COMMIT_VARIABLE: self.code.commit or "",
        }
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.with_suffix(".code").open("a" if self.run.has_checkpoint else "w") as note:
            print(self.code.digest, file=note)
        with self.log.open("ab") as log:
            return subprocess.Popen(
                [sys.executable, str(script), place, *flags, *self.flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | own | env,
                creationflags=OWN_GROUP,
                **options,
            )

    def last_words(self) -> str:
        lines = self.log.read_text("utf-8", "replace").strip().splitlines() if self.log.exists() else []
        return lines[-1] if lines else "it printed nothing"
