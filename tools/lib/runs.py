"""A run, boiled down to what a report needs: a row for each evaluation, and a curve."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tools.lib import scores
from utils import InputError, atari
from utils.run_folder import Record, RunFolder, late_games, protocol_of

CURVE_POINTS = 25


@dataclass
class Run:
    source: str  # its folder, or its place in a file
    name: str
    game: str
    seed: int
    budget: int  # the frames that it was asked to train for
    rules: str  # its protocol and its measure, in words
    traits: dict[str, Any]  # its flags, its script and a digest of its code
    curve: pd.DataFrame  # frames, seconds, score
    rows: list[Record] = field(default_factory=list)  # each has the `budget` at which it was taken
    unfinished: Record | None = None  # how far it has come


def read(path: Path, longest_span: float = math.inf) -> Run:
    folder = RunFolder(path)
    config = folder.config()
    args, protocol = config["implied"] | config["args"], protocol_of(config)
    machine = config.get("hardware") or {}
    if folder.is_complete:
        result = folder.result()
        frames, seconds = result["frames"], result["wall_seconds"]
        if result.get("updates") == 0:
            raise InputError(f"{path} ended before its first update")
    elif progress := folder.progress():
        frames, seconds = progress["step"] * atari.FRAME_SKIP, progress["seconds"]
    else:
        raise InputError(f"{path} is unfinished, and has no checkpoint yet")
    games = [game for game in folder.games() if game["frames"] <= frames]
    evaluations = [evaluation for evaluation in folder.evaluations() if evaluation["frames"] <= frames]

    def as_asked(frames: int) -> int:
        """Steps come --num-envs at a time, so a run may pass the frames that were asked for by a few."""
        asked = [args["total_timesteps"] * atari.FRAME_SKIP, *args["eval_frames"]]
        return next((each for each in asked if 0 <= frames - each < args["num_envs"] * atari.FRAME_SKIP), frames)

    def row(frames: int, seconds: float) -> Record:
        last_million = [game for game in games if frames - 10**6 < game["frames"] <= frames]  # Dopamine's measure
        return {
            "budget": as_asked(frames),
            "frames": frames,
            "parameters": config["parameters"]["total"],
            "head_parameters": config["parameters"]["head"],
            "train_return": mean([game["return"] for game in late_games(games, frames)]),
            "train_return_last_million": mean([game["return"] for game in last_million]),
            "wall_seconds": round(seconds),
            "hardware": machine.get("gpu") or machine.get("cpu"),
            "commit": config.get("commit"),
        }

    budget = as_asked(frames) if folder.is_complete else args["total_timesteps"] * atari.FRAME_SKIP
    evaluated = bool(evaluations or (args["eval_episodes"] and not folder.is_complete))
    run = Run(
        source=str(path),
        name=str(args.get("exp_name", config["script"])),
        game=protocol.game,
        seed=args["seed"],
        budget=budget,
        rules=rules(protocol, f"evaluation at epsilon {args['eval_epsilon']}" if evaluated else "training scores"),
        traits=args | {"script": config["script"], "code": "+".join(folder.code_versions(config["script"]))},
        curve=curve(games, budget, frames, max(CURVE_POINTS, math.ceil(budget / longest_span))),
    )
    for evaluation in evaluations:
        run.rows.append(
            row(evaluation["frames"], evaluation["seconds"]) | evaluation_columns(protocol.game, evaluation)
        )
    if not folder.is_complete:
        run.unfinished = row(frames, seconds)
    elif not evaluations:
        if not (late := late_games(games, frames)):
            raise InputError(f"{path} has no score: no evaluation, and no game in its last 10%")
        run.rows.append(row(frames, seconds) | training_columns(protocol.game, late))
    return run


def rules(protocol: atari.Protocol, measure: str) -> str:
    """Runs that differ in these are never averaged or compared."""
    actions = "all 18 actions, " if protocol.full_action_space else ""
    return (
        f"sticky actions {protocol.sticky_actions:g}, no-ops {protocol.noop_max}, {actions}"
        f"cap {protocol.max_frames:,}, {measure}"
    )


def mean(values: Any) -> float:
    return float(np.mean(values)) if len(values) else np.nan


def evaluation_columns(game: str, evaluation: Record) -> Record:
    returns, capped = evaluation["returns"], evaluation["capped"]
    fit = evaluation.get("calibration")
    return {
        "eval_return": mean(returns),
        "eval_return_capped_as_random": mean(np.where(capped, scores.random_score(game), returns)),
        "eval_episodes": len(returns),
        "eval_truncated": sum(capped),
        "eval_crps": fit["crps"] if fit else np.nan,
        "eval_calibration_gap": np.abs(np.subtract(fit["under"], fit["levels"])).max() if fit else np.nan,
    }


def training_columns(game: str, games: list[Record]) -> Record:
    """For a run without an evaluation."""
    stalled = [played["truncated"] and scores.stalling_pays(game) for played in games]
    return {
        "score": mean(np.where(stalled, scores.random_score(game), [played["return"] for played in games])),
        "episodes": len(games),
        "capped": sum(played["truncated"] for played in games),
    }


def curve(games: list[Record], budget: int, reached: int, spans: int = CURVE_POINTS) -> pd.DataFrame:
    """The mean training score in equal spans of the budget, at each span's end. A span not yet whole is left out."""
    table = pd.DataFrame({key: [game[key] for game in games] for key in ("frames", "seconds", "return")}, dtype=float)
    span = budget / spans
    ends = (np.ceil(table["frames"] / span).clip(upper=spans) * span).round().astype(int)
    points = table.groupby(ends).agg(seconds=("seconds", "max"), score=("return", "mean")).reset_index()
    return points[points["frames"] <= reached]
