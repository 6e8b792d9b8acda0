"""One run of a sweep, as a process."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

STOPPED = 130  # a script's exit status after it saved on Ctrl-C or SIGTERM


@dataclass
class Job:
    script: Path
    flags: list[str]
    folder: Path
    steps: int
    memory: int  # bytes, with a full replay

    @property
    def log(self) -> Path:
        return self.folder.parent / "logs" / f"{self.folder.name}.log"

    @property
    def state(self) -> str:
        if (self.folder / "result.json").exists():
            return "complete"
        return "unfinished" if (self.folder / "config.json").exists() else "new"

    def start(self, threads: int, env: dict[str, str], **options: Any) -> subprocess.Popen[bytes]:
        """Begin the run or carry it on. The sweep's own flags come last, so they may set --threads."""
        place = f"--run-dir={self.folder}" if self.state == "new" else f"--resume={self.folder}"
        command = [sys.executable, str(self.script), place, f"--threads={threads}", *self.flags]
        beside_tools = str(Path(__file__).resolve().parents[1])  # where a fork that lies elsewhere finds utils
        paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), beside_tools]))
        env = os.environ | {"PYTHONPATH": paths, "PYTHONUTF8": "1"} | env
        with self.log.open("ab") as log:
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env, **options)

    def last_words(self) -> str:
        lines = self.log.read_text("utf-8", "replace").strip().splitlines() if self.log.exists() else []
        return lines[-1] if lines else "it printed nothing"
