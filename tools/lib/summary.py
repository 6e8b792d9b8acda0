"""The study's rows as the manual's tables."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

from tools.lib import compare, grouping, scores
from tools.lib.compare import number

GAMES = list(scores.ATARI5)
NAMES = {
    "nfdrl": "NFDRL",
    "vf": "Value Forcing",
    "c51": "C51",
    "nfdrl-exact": "NFDRL, exact loss",
    "nfdrl-as-written": "NFDRL as written",
    "nfdrl-mean-only": "NFDRL, mean term alone",
    "ivf": "IVF",
    "c51-14": "C51, 14 atoms",
    "nfdrl-points": "NFDRL in points",
    "vf-points": "Value Forcing in points",
    "c51-points": "C51 in points",
    "c51-points-500": "C51 in points, atoms for the game",
    "c51-points-1000": "C51 in points, atoms for the game",
}


def read(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, dtype={"commit": str})


def named(path: Path) -> pd.DataFrame:
    """A table or its curves, with the agents' names as the manual prints them."""
    rows = read(path)
    line = rows["agent"].map(NAMES)
    return rows.assign(line=line, agent=line + np.where(rows["encoder"] == "nature", ", Nature", ""))


def scored(path: Path) -> pd.DataFrame:
    rows = grouping.scored(named(path))
    return rows.assign(normalised_training=list(map(scores.normalise, rows["game"], rows["train_return_last_million"])))


def fixed_size(rows: pd.DataFrame) -> pd.DataFrame:
    """Those of the compact and Nature encoders, whose recipe is not the pooled encoder's."""
    return rows[rows["encoder"] != "pooled"]


def final(rows: pd.DataFrame) -> pd.DataFrame:
    """The last evaluation of each fixed-size run."""
    return fixed_size(rows).loc[lambda own: own["frames"] == own["frames"].max()]


def by_frames(rows: pd.DataFrame) -> pd.DataFrame:
    """The pooled encoder's agents at each size and evaluation, and then the NFDRL paper's."""
    lines = []
    for (agent, budget, frames), own in rows[rows["encoder"] == "pooled"].groupby(["agent", "budget", "frames"]):
        line = {"agent": agent, "size": compare.count(budget), "frames": f"{frames / 1e6:g}M", "runs": str(len(own))}
        line |= {game: number(seeds["score"].mean()) + compare.stalled(seeds) for game, seeds in own.groupby("game")}
        if set(own["game"]) == set(GAMES):
            line["Atari-5"] = compare.atari5(own)
        lines.append(line)
    for paper in pd.read_csv(scores.DATA / "nfdrl_paper.csv").query("agent == 'NFDRL-S'").to_dict("records"):
        line = {"agent": f"the paper's {paper['agent']}", "frames": f"{paper['frames'] / 1e6:g}M"}
        lines.append(
            line | {game: number(paper[game]) for game in GAMES} | {"Atari-5": f"{scores.atari5_of(paper):.1f}"}
        )
    return pd.DataFrame(lines, columns=["agent", "size", "frames", "runs", *GAMES, "Atari-5"]).fillna("-")


def whole_agents(runs: pd.DataFrame) -> pd.DataFrame:
    return runs.groupby("agent").filter(lambda own: set(own["game"]) == set(GAMES))


def headline(runs: pd.DataFrame) -> pd.DataFrame:
    whole = whole_agents(runs)
    table = compare.score_table(whole).rename(columns={"parameters": "parameters on Phoenix"})
    table.insert(2, "runs", table["agent"].map(whole["agent"].value_counts()))
    return table.assign(**{"Atari-5": [compare.atari5(own) for _, own in compare.by_agent(whole)]})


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


def pairs(runs: pd.DataFrame, measure: str = "normalised") -> pd.DataFrame:
    """Each compact agent against each other."""
    agents, rows = whole_agents(runs[runs["encoder"] == "compact"]).groupby("agent"), []
    for (y, ys), (x, xs) in combinations(agents, 2):
        games = [seeds for own in (xs, ys) for seeds in compare.atari5_seeds(own, measure)]
        rows.append(
            {
                "X": x,
                "Y": y,
                "X's lead in Atari-5": compare.with_interval(scores.estimate(lead, games)),
                "p": f"{permutation_p(games):.2g}",
                "P(X beats Y)": compare.with_interval(scores.estimate(scores.improvement, games), digits=2),
            }
        )
    return pd.DataFrame(rows)


def gaps(runs: pd.DataFrame) -> pd.DataFrame:
    """Atari-5 plus 1 is a product over games. This is each flow's factor for a game, over C51's."""
    compact, rows = whole_agents(runs[runs["encoder"] == "compact"]), []
    if "C51" not in set(compact["agent"]):
        return pd.DataFrame()
    percent = 100 * compact.pivot_table("normalised", "agent", "game").clip(lower=0)
    factors = (1 + percent) ** pd.Series(scores.ATARI5)
    for agent, ratios in (factors.drop("C51") / factors.loc["C51"]).iterrows():
        cells = {**ratios, "product": ratios.prod()}
        rows.append({"agent": agent} | {key: f"{x:.2f}" for key, x in cells.items()})
    return pd.DataFrame(rows)


def beside_dopamine(runs: pd.DataFrame) -> pd.DataFrame:
    """Training scores over the last million frames, which is what Dopamine publishes."""
    curves = scores.dopamine().query("encoder == 'Nature'")
    theirs = curves[curves["frames"] == runs["frames"].max()].pivot(index="agent", columns="game", values="score")
    ours = whole_agents(runs).pivot_table("train_return_last_million", "agent", "game")
    both = pd.concat([ours, theirs.rename("Dopamine's {}".format)])[GAMES]
    return both.assign(**{"Atari-5": both.apply(scores.atari5_of, axis=1)}).map(number).reset_index()


def ablations(runs: pd.DataFrame, ablated: pd.DataFrame) -> pd.DataFrame:
    """Each ablation beside the compact agents, on the same games and seeds."""
    alike = runs[runs["encoder"] == "compact"].merge(ablated[["game", "seed"]].drop_duplicates())
    return compare.game_table(pd.concat([alike, ablated]))


def validation(runs: pd.DataFrame) -> pd.DataFrame:
    """Each game's scores on both of the study's measures, between those of random and human play."""
    rows = []
    for measure, column in ("evaluation", "score"), ("training", "train_return_last_million"):
        for game, own in runs.groupby("game"):
            random, human = (number(scores.BASELINES[player][game]) for player in ("random", "human"))
            cells = {
                agent: number(seeds[column].mean()) + compare.stalled(seeds) * (column == "score")
                for agent, seeds in own.groupby("agent")
            }
            rows.append({"measure": measure, "game": game, "random": random, **cells, "human": human})
    return pd.DataFrame(rows).fillna("-")


def points(clipped: pd.DataFrame, unclipped: pd.DataFrame) -> pd.DataFrame:
    """From the curves of both kinds of run: training scores over the last sixth of the shorter ones."""
    end, both = unclipped["frames"].max(), pd.concat([clipped[clipped["encoder"] == "compact"], unclipped])
    late = both[both["game"].isin(unclipped["game"]) & both["frames"].between(0.85 * end, end)]
    seeds = late.groupby(["agent", "game", "seed"])["score"].mean().groupby(["agent", "game"])
    cells = seeds.agg(lambda own: f"{number(own.mean())} ({'; '.join(map(number, own))})")
    return cells.unstack().reset_index()


def calibration(evaluations: list[dict]) -> pd.DataFrame:
    """From what `eval --json` printed for some of the study's agents."""
    rows = []
    for evaluation in evaluations:
        fit = evaluation["calibration"]
        row = {"game": evaluation["game"], "agent": NAMES[evaluation["agent"]]}
        row |= {f"under {level:.0%}": f"{share:.0%}" for level, share in zip(fit["levels"], fit["under"], strict=True)}
        row["predicted mean"] = f"{fit['predicted_mean']:.2f}"
        row["realised mean"] = f"{fit['realised_mean']:.2f}"
        row["CRPS"] = f"{fit['crps']:.2f}"
        rows.append(row)
    return pd.DataFrame(rows)
