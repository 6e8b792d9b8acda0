"""The run folder's format: each file's writer beside its reader, and the migrations. docs/runs.md describes it.

Every reader gives the current format, whichever one is on disk. Nothing here runs code from a folder.
"""

import ast
import functools
import hashlib
import json
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from . import InputError, atari
from .files import load_tensors, reading, replace_file, save_tensors

Record = dict[str, Any]

FORMAT = 2
# The values that a run had for the flags that it is older than.
FORMAT_2_FLAGS: Record = {
    "parameters": None,
    "muon": False,
    "weight_decay": 0.0,
    "anneal_to": 1.0,
    "anneal_steps": 500_000,
    "patience": 0,
}
FORMAT_1_FLAGS: Record = {
    **FORMAT_2_FLAGS,
    "init_from": None,
    "eval_frames": [],
    "exploration_steps": 50_000,  # unused, since those runs all have --exploration-fraction
    "clip_rewards": True,
    "full_action_space": False,
}

NUMBER = int, float
PROTOCOL = {"game": str, "sticky_actions": NUMBER, "noop_max": int, "max_frames": int, "full_action_space": bool}
ABOUT = {"format": int, "script": str, "args": dict, "protocol": dict, "num_actions": int, "parameters": dict}
ARGS = {
    "seed": int,
    "total_timesteps": int,
    "num_envs": int,
    "eval_episodes": int,
    "eval_epsilon": NUMBER,
    "eval_frames": list,
}
PARAMETERS = {"encoder": int, "head": int, "total": int}
GAME = {"step": int, "frames": int, "seconds": NUMBER, "return": NUMBER, "truncated": bool}
EVALUATION = {"frames": int, "seconds": NUMBER, "returns": list, "capped": list}
PROGRESS = {"step": int, "seconds": NUMBER}
RESULT = {
    "game": str,
    "seed": int,
    "steps": int,
    "frames": int,
    "wall_seconds": NUMBER,
    "parameters": dict,
    "train_return": (*NUMBER, type(None)),
    "eval_returns": list,
    "eval_capped": list,
}


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def is_run(self) -> bool:
        return (self.path / "config.json").exists()

    @property
    def is_complete(self) -> bool:
        return (self.path / "result.json").exists()

    @property
    def has_checkpoint(self) -> bool:
        return (self.checkpoint_folder / "state.pt").exists()

    @property
    def checkpoint_folder(self) -> Path:
        return self.path / "checkpoint"

    @contextmanager
    def lock(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            # Without flock, as on Lustre, the lock is the file itself, and it outlives a killed run.
            raise InputError(
                f"another process is training in {self.path}: if none is, delete {lock.lock_file}"
            ) from None
        try:
            yield
        finally:
            lock.release()

    # ---- config.json
    def write_config(self, config: Record) -> None:
        write_json(self.path / "config.json", config | {"format": FORMAT})

    def config(self) -> Record:
        if not self.is_run:
            fault = "holds no run: it has no config.json" if self.path.exists() else "does not exist"
            raise InputError(f"{self.path} {fault}")
        path = self.path / "config.json"
        return current_about(read_json(path, ABOUT | {"id": str}), path)

    # ---- Copies of the script
    def write_script(self, script: Path, source: bytes) -> None:
        """Keep the code that trains. If other code trained a part of the run, both versions stay."""
        if source not in [path.read_bytes() for path in self.script_copies(script.name)]:
            name = f"{script.stem}.{int(time.time())}.py" if self.has_checkpoint else script.name
            replace_file(self.path / name, source)

    def script_copies(self, script: str) -> list[Path]:
        """In the order in which they trained."""
        named = re.compile(rf"{re.escape(Path(script).stem)}(?:\.(\d+))?\.py")
        found = [(int(match[1] or 0), path) for path in self.path.glob("*.py") if (match := named.fullmatch(path.name))]
        return [path for _, path in sorted(found)]

    def code_versions(self, script: str) -> list[str]:
        """A digest of each version of the code that trained the run."""
        return list(dict.fromkeys(map(code_digest, self.script_copies(script))))

    # ---- metrics.jsonl: the training games
    def write_games(self, games: list[Record]) -> None:
        write_lines(self.path / "metrics.jsonl", games)

    def add_game(self, game: Record) -> None:
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(game) + "\n")

    def games(self) -> list[Record]:
        """Those of an unfinished run may reach beyond its checkpoint."""
        return read_lines(self.path / "metrics.jsonl", GAME, growing=not self.is_complete)

    def last_logged_step(self) -> int:
        """Cheap enough to poll."""
        if not (path := self.path / "metrics.jsonl").exists():
            return 0
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 400))
            return max(map(int, re.findall(rb'"step": (\d+),', file.read())), default=0)

    # ---- evaluations.jsonl
    def write_evaluations(self, evaluations: list[Record]) -> None:
        write_lines(self.path / "evaluations.jsonl", evaluations)

    def evaluations(self) -> list[Record]:
        """In order of frames. A complete run's last one is also in its result, and in format 1 only there."""
        path = self.path / "evaluations.jsonl"
        found = read_lines(path, EVALUATION) if path.exists() else []
        for evaluation in found:
            check_scores(evaluation["returns"], evaluation["capped"], path)
        if self.is_complete and (result := self.result())["eval_returns"]:
            final = {
                "frames": result["frames"],
                "seconds": result["wall_seconds"],
                "returns": result["eval_returns"],
                "capped": result["eval_capped"],
            }
            by_frames = {evaluation["frames"]: evaluation for evaluation in found}
            by_frames[final["frames"]] = by_frames.get(final["frames"], {}) | final
            found = list(by_frames.values())
        return found

    # ---- checkpoint/ and progress.json
    def write_checkpoint(self, checkpoint: Record, screen_files: set[str]) -> None:
        """Replacing `state.pt` is the one step that commits a save: until then the previous one is whole."""
        self.checkpoint_folder.mkdir(exist_ok=True)
        save_tensors(self.checkpoint_folder / "state.pt", checkpoint | {"format": FORMAT})
        write_json(self.path / "progress.json", {key: checkpoint[key] for key in PROGRESS})
        for path in [*self.checkpoint_folder.glob("frames-*"), *self.checkpoint_folder.glob(".*.partial")]:
            if path.name not in screen_files:
                path.unlink()

    def checkpoint(self) -> Record | None:
        """The last one, or None if the run has never saved."""
        path = self.checkpoint_folder / "state.pt"
        if not self.has_checkpoint:
            if self._has_saved():
                raise InputError(f"{path} is gone, so the run cannot go on: restore it, or start a new run")
            return None
        stored = checked(load_tensors(path), {}, path)
        with reading(path):
            checkpoint = stored if "format" in stored else checkpoint_of_format_1(stored)
            if checkpoint["model"]["id"] != self.config()["id"]:
                raise InputError(f"the checkpoint in {self.checkpoint_folder} belongs to another run")
        return checkpoint

    def _has_saved(self) -> bool:
        if any((self.path / name).exists() for name in ("progress.json", "model.pt", "result.json")):
            return True
        # Format 1 left no mark of its saves, so a logged game may be one that was saved.
        return self.config()["format"] == 1 and self.last_logged_step() > 0

    def progress(self) -> Record | None:
        """The `step` and `seconds` of the last checkpoint, or None before the first."""
        if (path := self.path / "progress.json").exists():
            return read_json(path, PROGRESS)
        checkpoint = self.checkpoint() if self.has_checkpoint else None
        return checkpoint and {key: checkpoint[key] for key in PROGRESS}

    def clear_if_unsaved(self) -> None:
        """Remove what a run wrote before its first checkpoint, so that a new one can have the folder."""
        with self.lock():
            if self.is_run and not self.has_checkpoint and not self._has_saved():
                shutil.rmtree(self.checkpoint_folder, ignore_errors=True)
                for pattern in "*.py", "*.jsonl", "events.out.*", "config.json":
                    for path in self.path.glob(pattern):
                        path.unlink()

    # ---- model.pt
    def write_model(self, model: Record) -> None:
        save_tensors(self.path / "model.pt", model | {"format": FORMAT})

    def model(self) -> Record:
        """The final model or, while there is none, the weights of the last checkpoint."""
        config, path = self.config(), self.path / "model.pt"
        if self.is_complete or (path.exists() and not self.has_checkpoint):
            return read_model(path)
        if not (checkpoint := self.checkpoint()):
            raise InputError(f"{self.path} is unfinished, and has no checkpoint yet")
        if path.exists() and checkpoint["step"] >= config["args"]["total_timesteps"]:  # only its evaluation is left
            model = read_model(path)
            if model.get("step", checkpoint["step"]) == checkpoint["step"]:
                return model
        return current_model(checkpoint["model"], self.checkpoint_folder / "state.pt")

    # ---- result.json
    def write_result(self, result: Record) -> None:
        write_json(self.path / "result.json", result)

    def result(self) -> Record:
        path = self.path / "result.json"
        result = read_json(path, RESULT)
        checked(result["parameters"], PARAMETERS, path)
        check_scores(result["eval_returns"], result["eval_capped"], path)
        return result

    def reopen(self) -> None:
        """Make a complete run unfinished, so that it can train further. Its evaluation stays."""
        self.write_evaluations(self.evaluations())
        (self.path / "result.json").unlink()


def open_model(path: Path) -> Record:
    """From a model file or a run folder."""
    return read_model(path) if path.is_file() else RunFolder(path).model()


def read_model(path: Path) -> Record:
    return current_model(load_tensors(path), path)


def protocol_of(about: Record) -> atari.Protocol:
    stored = {key: about["protocol"][key] for key in PROTOCOL}
    stored["game"] = atari.resolve(stored["game"]).game
    return atari.Protocol(**stored)


def late_games(games: list[Record], frames: int) -> list[Record]:
    """Those that ended in the last 10% of a run of so many frames."""
    return [game for game in games if 0.9 * frames < game["frames"] <= frames]


@functools.cache  # a sweep or a report meets the same source once for each run
def bare_code(source: bytes) -> str:
    return ast.unparse(ast.parse(source))


def code_digest(script: Path) -> str:
    """Blind to comments and layout, and to the wheel's spelling of our imports."""
    try:
        code = bare_code(script.read_bytes())
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{script} is damaged") from error
    return hashlib.sha256(re.sub(r"(?m)^( *from )nfdrl\.", r"\1", code).encode()).hexdigest()[:6]


# ---- Migrations


def current_about(about: Record, path: Path) -> Record:
    """The keys that a config and a model share. `implied` holds the flags that the run is older than."""
    if about["format"] == 1:
        about = about | {"implied": FORMAT_1_FLAGS, "protocol": about["protocol"] | {"full_action_space": False}}
    about = {"implied": FORMAT_2_FLAGS} | about
    checked(about["implied"] | about["args"], ARGS, path)
    checked(about["protocol"], PROTOCOL, path)
    checked(about["parameters"], PARAMETERS, path)
    return about


def current_model(model: Record, path: Path) -> Record:
    """Format 1 has no `outputs`, and no `step` in a final model."""
    return current_about(checked(model, ABOUT | {"weights": dict}, path), path)


def checkpoint_of_format_1(stored: Record) -> Record:
    """There the replay held the trainer's state, and the optimiser's settings were left out."""
    trainer = stored["trainer"]
    chunks = [(start, end, f"frames-{start:010d}-{end:010d}.npz") for start, end in stored["chunks"]]
    return {
        **{key: trainer[key] for key in ("step", "updates", "seconds", "games", "torch_rng", "cuda_rng")},
        "model": {key: trainer[key] for key in (*ABOUT, "id", "step")} | {"weights": trainer["agent"]},
        "parts": {
            **{key: trainer[key] for key in ("agent", "target", "average")},
            "optimizer": {"state": trainer["optimizer"]},
            "rng": trainer["numpy_rng"],
            "replay": {"count": stored["count"], "slots": stored["slots"], "chunks": chunks},
        },
    }


# ---- JSON, with its shape checked


def write_json(path: Path, content: Record) -> None:
    replace_file(path, json.dumps(content, indent=2).encode())


def read_json(path: Path, shape: Record) -> Record:
    with reading(path):
        return checked(json.loads(path.read_bytes()), shape, path)


def write_lines(path: Path, records: list[Record]) -> None:
    replace_file(path, "".join(json.dumps(record) + "\n" for record in records).encode())


def read_lines(path: Path, shape: Record, growing: bool = False) -> list[Record]:
    with reading(path):
        content = path.read_bytes()
        if growing:  # its last line may be half written
            content = content[: content.rfind(b"\n") + 1]
        lines = [line for line in content.decode("utf-8-sig").splitlines() if line.strip()]
        records = json.loads(f"[{','.join(lines)}]")
        if not all(isinstance(record, dict) for record in records):
            raise ValueError(path)
        for key, kind in shape.items():  # by columns, which is quick on thousands of games
            if not all(issubclass(found, kind) for found in {type(record[key]) for record in records}):
                raise ValueError(key)
        return records


def checked(content: Any, shape: Record, path: Path) -> Record:
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged")
    if isinstance(content.get("format"), int) and content["format"] > FORMAT:
        raise InputError(f"{path} has format {content['format']}, newer than this version's {FORMAT}")
    for key, kind in shape.items():
        if key not in content or not isinstance(content[key], kind):
            raise InputError(f"{path} is damaged: it has no valid {key!r}")
    return content


def check_scores(returns: list[Any], capped: list[Any], path: Path) -> None:
    if len(returns) != len(capped) or not all(isinstance(score, NUMBER) for score in returns):
        raise InputError(f"{path} is damaged: its evaluation has no valid scores")
