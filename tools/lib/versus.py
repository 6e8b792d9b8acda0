"""Does a flow beat the best C51 of its size? The manual's tests of that, and the games that make each gap."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from tools.lib import compare, scores, summary

BASELINES = summary.NAMES["c51"], summary.NAMES["c51-14"]

Seeds = list[np.ndarray]  # the normalised scores of each game of Atari-5, in order


def matches(runs: pd.DataFrame, measure: str) -> Iterator[tuple[dict[str, str], Seeds, Seeds]]:
    """Each flow and the best C51 of its size: their names, and then the seeds of each."""
    for size, alike in runs.sort_values(["budget", "seed"]).groupby("size", sort=False):
        heads = {str(line): compare.atari5_seeds(own, measure) for line, own in alike.groupby("line")}
        baselines = {line: float(scores.atari5(seeds)) for line, seeds in heads.items() if line in BASELINES}
        if not baselines:
            continue
        best = max(baselines, key=baselines.__getitem__)
        for flow in sorted(heads.keys() - baselines):
            yield {"size": str(size), "flow": flow, "best C51": best}, heads[flow], heads[best]


def lead(games: Sequence[np.ndarray]) -> np.ndarray:
    """X's Atari-5 score less Y's, from X's five games followed by Y's."""
    return scores.atari5(games[:5]) - scores.atari5(games[5:])


def permutation_p(games: Sequence[np.ndarray], deals: int = 100_000) -> float:
    """How often a gap this wide, either way, comes of dealing each game's runs to X and Y at random.

    Unlike the bootstrap, this does not grow overconfident with few seeds.
    """
    rng, pairs = np.random.default_rng(0), zip(games[:5], games[5:], strict=True)
    hands = [np.hsplit(rng.permuted(np.tile([*x, *y], (deals, 1)), axis=1), [len(x)]) for x, y in pairs]
    gaps = lead([hand[side] for side in (0, 1) for hand in hands])
    return float((1 + (abs(gaps) >= abs(lead(games)) - 1e-9).sum()) / (1 + deals))


def leads(runs: pd.DataFrame, measure: str = "normalised") -> pd.DataFrame:
    rows = []
    for row, flow, baseline in matches(runs, measure):
        games = flow + baseline
        row["lead in Atari-5"] = compare.with_interval(scores.estimate(lead, games))
        row["p"] = f"{permutation_p(games):.2g}"
        row["P(flow wins)"] = compare.with_interval(scores.estimate(scores.improvement, games), digits=2)
        rows.append(row)
    return pd.DataFrame(rows)


def factors(games: Seeds) -> pd.Series:
    """Atari-5 plus 1 is the product of these."""
    weights = pd.Series(scores.ATARI5)
    percent = pd.Series([100 * seeds.mean() for seeds in games], weights.index)
    return (1 + percent.clip(lower=0)) ** weights


def gaps(runs: pd.DataFrame) -> pd.DataFrame:
    """Each flow's factor for a game, over the best C51's."""
    rows = []
    for names, flow, baseline in matches(runs, "normalised"):
        ratios = factors(flow) / factors(baseline)
        ratios["product"] = ratios.prod()
        rows.append(names | ratios.map("{:.2f}".format).to_dict())
    return pd.DataFrame(rows)
