"""Tables that compare agents, from one with a row for each run."""

import math

import numpy as np
import pandas as pd

from tools.lib import scores

LIKE_SIZES = 2  # agents are compared if their parameters differ by this factor at most


def by_game(table: pd.DataFrame, column: str = "normalised") -> dict[str, np.ndarray]:
    """One agent's seeds for each game that has a human baseline."""
    return {game: seeds[column].to_numpy() for game, seeds in table.dropna(subset=column).groupby("game")}


def by_agent(table: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """Each agent's runs, with its sizes together and in order."""
    return sorted(table.groupby("agent"), key=lambda pair: (pair[1]["line"].iloc[0], size(pair[1]), pair[0]))


def size(table: pd.DataFrame) -> float:
    """One agent's parameters: on Phoenix if it played that, or else the median over its games. NaN if unknown."""
    sizes = table.dropna(subset="parameters").groupby("game")["parameters"].first()
    return sizes.get("Phoenix", sizes.median() if len(sizes) else math.nan)


def count(number: float) -> str:
    return "-" if math.isnan(number) else f"{number:,.0f}"


def number(score: float) -> str:
    return f"{score:,.0f}" if abs(score) >= 100 else f"{score:.1f}"


def stalled(table: pd.DataFrame) -> str:
    """The mark of a figure in which capped games count as random play."""
    return " †" if (table["capped"].gt(0) & table["game"].map(scores.stalling_pays)).any() else ""


def mean_score(seeds: pd.DataFrame) -> str:
    return number(seeds["score"].mean()) + stalled(seeds)


def with_interval(estimate: tuple[float, float, float], scale: float = 1, digits: int = 1) -> str:
    point, low, high = (f"{scale * x:.{digits}f}" for x in estimate)
    return point if math.isnan(estimate[1]) else f"{point} ({low} to {high})"


def game_table(table: pd.DataFrame) -> pd.DataFrame:
    """Every seed."""
    rows = []
    for game, played in table.sort_values("seed").groupby("game"):
        for agent, seeds in by_agent(played):
            human = seeds["normalised"].mean()
            each = (f"{seed}: {score:,.1f}" for seed, score in zip(seeds["seed"], seeds["score"], strict=True))
            row = {
                "game": game,
                "agent": agent,
                "parameters": count(size(seeds)),
                "score": f"{seeds['score'].mean():,.1f}{stalled(seeds)}",
                "% of human": "-" if math.isnan(human) else f"{100 * human:.1f}",
                "each seed": "; ".join(each),
            }
            if seeds["capped"].notna().all():
                row["games at the cap"] = f"{seeds['capped'].sum():.0f} of {seeds['episodes'].sum():.0f}"
            if "eval_crps" in seeds and seeds["eval_crps"].notna().any():
                row["CRPS"] = f"{seeds['eval_crps'].mean():#.3g}".rstrip(".")
                row["calibration gap"] = f"{seeds['eval_calibration_gap'].mean():.0%}"
            rows.append(row)
    return pd.DataFrame(rows).fillna("-")


def score_table(table: pd.DataFrame) -> pd.DataFrame:
    """Agents by games: the mean over seeds."""
    rows = []
    for agent, own in by_agent(table):
        means = {game: mean_score(seeds) for game, seeds in own.groupby("game")}
        rows.append({"agent": agent, "parameters": count(size(own))} | means)
    return pd.DataFrame(rows, columns=["agent", "parameters", *sorted(set(table["game"]))]).fillna("-")


def aggregate_table(table: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for agent, own in by_agent(table):
        if not (games := by_game(own)):
            continue
        iqm = with_interval(scores.estimate(scores.iqm, list(games.values())), 100) + stalled(own)
        row = {"agent": agent, "games": len(games), "runs": len(own), "IQM, % of human": iqm}
        if missing := [game for game in scores.ATARI5 if game not in games]:
            row["Atari-5"] = f"none: lacks {', '.join(missing)}"
        else:
            row["Atari-5"] = atari5(own) + stalled(own[own["game"].isin(scores.ATARI5)])
        rows.append(row)
    return pd.DataFrame(rows)


def atari5_seeds(table: pd.DataFrame, column: str = "normalised") -> list[np.ndarray]:
    """One agent's seeds, in the order of games that scores.atari5 takes."""
    games = by_game(table, column)
    return [games[game] for game in scores.ATARI5]


def atari5(table: pd.DataFrame) -> str:
    return with_interval(scores.estimate(scores.atari5, atari5_seeds(table)))


def improvement_table(table: pd.DataFrame, baseline: str | None = None) -> pd.DataFrame:
    """Each agent against the baseline of its size: the first agent whose name starts with `baseline`, or the first."""
    agents = sorted(by_agent(table), key=lambda pair: not pair[0].startswith(baseline or ""))
    rows, baselines = [], list[tuple[str, pd.DataFrame]]()
    for x, own in agents:
        rivals = [(y, other) for y, other in baselines if other["line"].iloc[0] != own["line"].iloc[0]]
        y, other = min(rivals, key=lambda pair: size_ratio(own, pair[1]), default=("", own))
        if not y or size_ratio(own, other) > LIKE_SIZES:
            baselines.append((x, own))
            continue
        xs, ys = by_game(own, "score"), by_game(other, "score")
        if shared := [game for game in xs if game in ys]:
            chance = scores.estimate(scores.improvement, [seeds[game] for seeds in (xs, ys) for game in shared])
            rows.append({"X": x, "Y": y, "shared games": len(shared), "P(X beats Y)": with_interval(chance, digits=2)})
    return pd.DataFrame(rows)


def size_ratio(x: pd.DataFrame, y: pd.DataFrame) -> float:
    """The larger over the smaller. An unknown size is like any."""
    ratio = size(x) / size(y)
    return 1 if math.isnan(ratio) else max(ratio, 1 / ratio)
