"""Runs as tables: one row a run, grouped into agents by their real settings, then scores and aggregates."""

import json
import math
from collections import defaultdict
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tools import runs, scores
from tools.runs import Run

CURVE_POINTS = 25


def setting(run: Run) -> str:
    """The budget and the protocol. Runs that differ in these are never averaged or compared."""
    protocol, args = run.protocol, run.config["args"]
    measure = f"evaluation at epsilon {args.get('eval_epsilon')}" if run.result["eval_returns"] else "training scores"
    return (
        f"{run.result['frames']:,} frames, sticky actions {protocol.sticky_actions:g}, "
        f"no-ops {protocol.noop_max}, cap {protocol.max_frames:,}, {measure}"
    )


def agent_names(found: list[Run]) -> list[str]:
    """The experiment's name, followed by whatever differs between the runs that share that name and setting."""
    ignored = runs.OPERATIONAL | {"seed", "env_id", "eval_episodes"}
    traits = [
        {key: value for key, value in run.config["args"].items() if key not in ignored}
        | {"script": run.config["script"], "code": run.code}
        for run in found
    ]
    keys = [(str(own.get("exp_name", own["script"])), setting(run)) for own, run in zip(traits, found, strict=True)]
    peers = defaultdict(list)
    for key, own in zip(keys, traits, strict=True):
        peers[key].append(own)
    names = []
    for key, own in zip(keys, traits, strict=True):
        differing = [name for name, value in own.items() if any(peer.get(name) != value for peer in peers[key])]
        names.append(" ".join([key[0], *(f"{name}={own[name]}" for name in differing)]))
    return names


def row(run: Run) -> dict[str, Any]:
    result, game = run.result, run.protocol.game
    returns, capped = result["eval_returns"], result["eval_capped"]
    if not returns:
        late = [played for played in run.games if played["frames"] > 0.9 * result["frames"]]
        returns, capped = [played["return"] for played in late], [played["truncated"] for played in late]
    score, stalls_as_random = (pd.Series(x, dtype=float).mean() for x in (returns, as_random(game, returns, capped)))
    return {
        "game": game,
        "seed": result["seed"],
        "frames": result["frames"],
        "parameters": result["parameters"]["total"],
        "head_parameters": result["parameters"]["head"],
        "train_return": result["train_return"],
        "score": score,
        "episodes": len(returns),
        "capped": sum(capped),
        "normalised": scores.normalise(game, score),
        "normalised_capped_as_random": scores.normalise(game, stalls_as_random),
        "wall_seconds": round(result["wall_seconds"], 1),
        "commit": run.config.get("commit"),
    }


def as_random(game: str, returns: list[float], capped: list[bool]) -> np.ndarray:
    return np.where(capped, scores.random_score(game), returns)


def curve(run: Run) -> pd.DataFrame:
    """The mean training score in equal spans of frames, at each span's end."""
    games = pd.DataFrame(run.games, columns=["frames", "seconds", "return"], dtype=float)
    span = run.result["frames"] / CURVE_POINTS
    spans = games.groupby((np.ceil(games["frames"] / span) * span).round().astype(int))
    return spans.agg(seconds=("seconds", "max"), score=("return", "mean")).reset_index()


def tabulate_runs(found: list[Run]) -> tuple[pd.DataFrame, pd.DataFrame, dict[Path, str]]:
    """A row for each run, the runs' curves, and the runs left out, each with its reason."""
    rows, curves, left_out, seen = [], [], {}, dict[str, Path]()
    for run, agent in zip(found, agent_names(found), strict=True):
        key = {"agent": agent, "setting": setting(run), "game": run.protocol.game, "seed": run.result["seed"]}
        if (first := seen.setdefault(json.dumps(key), run.folder)) != run.folder:
            left_out[run.folder] = f"{run.folder} repeats the seed and settings of {first}"
        elif math.isnan((values := row(run))["score"]):
            left_out[run.folder] = f"{run.folder} has no score: no evaluation, and no game in its last 10%"
        else:
            rows.append(key | values)
            curves.append(curve(run).assign(**key)[[*key, "frames", "seconds", "score"]])
    return pd.DataFrame(rows), pd.concat(curves) if curves else pd.DataFrame(), left_out


def by_game(table: pd.DataFrame, column: str = "normalised") -> dict[str, np.ndarray]:
    """One agent's seeds for each game that has a human baseline."""
    return {game: seeds[column].to_numpy() for game, seeds in table.dropna(subset=column).groupby("game")}


def with_interval(estimate: tuple[float, float, float], scale: float = 1, digits: int = 1) -> str:
    point, low, high = (f"{scale * x:.{digits}f}" for x in estimate)
    return point if math.isnan(estimate[1]) else f"{point} ({low} to {high})"


def game_table(table: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for (game, agent), seeds in table.sort_values("seed").groupby(["game", "agent"]):
        capped, human = seeds["capped"].sum(), seeds["normalised"].mean()
        rows.append(
            {
                "game": game,
                "agent": agent,
                "parameters": f"{seeds['parameters'].iloc[0]:,}",
                "score": f"{seeds['score'].mean():,.1f}" + (" †" if capped else ""),
                "% of human": "-" if math.isnan(human) else f"{100 * human:.1f}",
                "each seed": "; ".join(f"{s}: {x:,.1f}" for s, x in zip(seeds["seed"], seeds["score"], strict=True)),
                "games at the cap": f"{capped} of {seeds['episodes'].sum()}",
            }
        )
    return pd.DataFrame(rows)


def aggregate_table(table: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for agent, own in table.groupby("agent"):
        if not (games := by_game(own)):
            continue
        mark = " †" if own["capped"].any() else ""
        iqm = with_interval(scores.estimate(scores.iqm, list(games.values())), 100) + mark
        entry = {"agent": agent, "games": len(games), "runs": len(own), "IQM, % of human": iqm}
        if missing := [game for game in scores.ATARI5 if game not in games]:
            entry["Atari-5"] = f"none: lacks {', '.join(missing)}"
        else:
            entry["Atari-5"] = atari5(own, "normalised") + mark
            entry["Atari-5, capped games as random play"] = atari5(own, "normalised_capped_as_random")
        rows.append(entry)
    return pd.DataFrame(rows).fillna("-")


def atari5_seeds(table: pd.DataFrame, column: str) -> list[np.ndarray]:
    """One agent's seeds, in the order of games that scores.atari5 takes."""
    games = by_game(table, column)
    return [games[game] for game in scores.ATARI5]


def atari5(table: pd.DataFrame, column: str) -> str:
    return with_interval(scores.estimate(scores.atari5, atari5_seeds(table, column)))


def improvement_table(table: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for (x, xs), (y, ys) in combinations([(name, by_game(own, "score")) for name, own in table.groupby("agent")], 2):
        if shared := [game for game in xs if game in ys]:
            chance = scores.estimate(scores.improvement, [seeds[game] for seeds in (xs, ys) for game in shared])
            rows.append({"X": x, "Y": y, "shared games": len(shared), "P(X beats Y)": with_interval(chance, digits=2)})
    return pd.DataFrame(rows)
