"""Human-normalised scores, Atari-5, and interval estimates over seeds."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import scipy  # it loads `stats` on first use: a sweep needs none, and starts sooner

DATA = Path(__file__).parents[1] / "data"
BASELINES = pd.read_csv(DATA / "human_random.csv", index_col="game")
# Aitchison, Sweetser and Hutter, arXiv 2210.02019: five games that estimate the median over all 57.
ATARI5 = {
    "BattleZone": 0.38197512,
    "DoubleDunk": 0.06790995,
    "NameThisGame": 0.31080415,
    "Phoenix": 0.12412619,
    "Qbert": 0.08048518,
}

Statistic = Callable[[Sequence[np.ndarray]], np.ndarray]  # of arrays with the seeds along the last axis


def random_score(game: str) -> float:
    return BASELINES["random"].get(game, math.nan)


def stalling_pays(game: str) -> bool:
    """Where random play loses points, running out the clock beats it. A capped game then counts as random play."""
    return random_score(game) < 0


@functools.cache
def dopamine() -> pd.DataFrame:
    """Its published curves, with a row for each `agent`, `encoder`, `game` and `frames`."""
    points = pd.read_csv(DATA / "dopamine.csv").melt(
        ["agent", "encoder", "game"], var_name="frames", value_name="score"
    )
    return points.assign(frames=points["frames"].str.removesuffix("M").astype(int) * 10**6).dropna()


def normalise(game: str, score: float) -> float:
    """0 is random play and 1 is a human's. NaN for a game outside the usual 57."""
    return (score - random_score(game)) / (BASELINES["human"].get(game, math.nan) - random_score(game))


def atari5(normalised: Sequence[np.ndarray]) -> np.ndarray:
    """In percent of human, from the seeds' normalised scores for each game of ATARI5, in that order."""
    logs = [np.log10(1 + np.maximum(0, 100 * seeds.mean(-1))) for seeds in normalised]
    return 10 ** np.tensordot(list(ATARI5.values()), logs, 1) - 1


def atari5_of(raw: Mapping[str, float]) -> float:
    return float(atari5([np.array([normalise(game, raw[game])]) for game in ATARI5]))


def iqm(games: Sequence[np.ndarray]) -> np.ndarray:
    """The mean of the middle half of all runs. Games weigh the same, however many seeds each has."""
    counts = [seeds.shape[-1] for seeds in games]
    evened = math.lcm(*counts) * len(games)  # the runs that there would be, with seeds repeated to equal counts
    cut = (evened // 4) / evened  # whole runs, as SciPy's trim_mean and rliable cut them
    pooled = np.concatenate(list(games), -1)
    order = pooled.argsort(-1)
    weights = np.repeat([1 / (count * len(games)) for count in counts], counts)[order]
    ends = weights.cumsum(-1)
    kept = ends.clip(cut, 1 - cut) - (ends - weights).clip(cut, 1 - cut)
    return (kept * np.take_along_axis(pooled, order, -1)).sum(-1) / kept.sum(-1)


def improvement(games: Sequence[np.ndarray]) -> np.ndarray:
    """The chance that a run of X beats a run of Y on a random game, from X's games followed by Y's. Ties count half."""
    pairs = zip(games[: len(games) // 2], games[len(games) // 2 :], strict=True)
    chances = []
    for x, y in pairs:
        gaps = x[..., :, None] - y[..., None, :]  # in one expression, NumPy's overloads take mypy most of a minute
        wins = np.heaviside(gaps, 0.5)
        chances.append(wins.mean((-1, -2)))
    return np.mean(chances, 0)


def estimate(statistic: Statistic, games: Sequence[np.ndarray]) -> tuple[float, float, float]:
    """A statistic and its 95% stratified bootstrap interval (Agarwal et al. 2021): seeds are redrawn within games.

    One seed says nothing about the spread, so the interval is NaN unless every game has two.
    """
    if min(map(len, games)) < 2:
        return float(statistic(games)), math.nan, math.nan
    result = scipy.stats.bootstrap(
        games, lambda *drawn, axis: statistic(drawn), n_resamples=10_000, batch=500, method="percentile", rng=0
    )
    return float(statistic(games)), float(result.confidence_interval.low), float(result.confidence_interval.high)


def mean_interval(scores: Sequence[float]) -> float:
    """Half the width of Student's 95% interval for the mean."""
    return float(scipy.stats.t.ppf(0.975, len(scores) - 1) * scipy.stats.sem(scores)) if len(scores) > 1 else math.nan
