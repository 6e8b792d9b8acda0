"""The study's rows as the manual's tables."""

from pathlib import Path

import numpy as np
import pandas as pd

from tools.lib import compare, grouping, scores, trials
from tools.lib.compare import number
from utils import atari

GAMES = list(scores.ATARI5)
FRAMES = trials.STEPS * atari.FRAME_SKIP  # at which agents are compared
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


def default_size(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[(rows["encoder"] == "pooled") & ~rows["budget"].isin(trials.BUDGETS)]


def final(rows: pd.DataFrame) -> pd.DataFrame:
    """The last evaluation of each fixed-size run."""
    return fixed_size(rows).loc[lambda own: own["frames"] == own["frames"].max()]


def sized(rows: pd.DataFrame) -> pd.DataFrame:
    """The evaluations at 2M frames."""
    return with_sizes(rows[rows["frames"] == FRAMES])


def with_sizes(rows: pd.DataFrame) -> pd.DataFrame:
    """Each `size` of a head is an agent of its own: "NFDRL, 40k"."""
    budgets = rows["budget"].map({budget: f"{budget // 1000}k" for budget in trials.BUDGETS}).fillna("default")
    size = rows["encoder"].map({"compact": "compact", "nature": "Nature"}).fillna(budgets)
    return rows.assign(size=size, agent=rows["line"].where(size == "default", rows["line"] + ", " + size))


def by_frames(rows: pd.DataFrame) -> pd.DataFrame:
    """The agents of the default size at each evaluation, and then the NFDRL paper's."""
    lines = []
    for (agent, budget, frames), own in default_size(rows).groupby(["agent", "budget", "frames"]):
        line = {"agent": agent, "size": compare.count(budget), "frames": f"{frames / 1e6:g}M", "runs": str(len(own))}
        line |= {game: compare.mean_score(seeds) for game, seeds in own.groupby("game")}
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


def beside_dopamine(runs: pd.DataFrame) -> pd.DataFrame:
    """Training scores over the last million frames, which is what Dopamine publishes."""
    curves = scores.dopamine().query("encoder == 'Nature'")
    theirs = curves[curves["frames"] == runs["frames"].max()].pivot(index="agent", columns="game", values="score")
    ours = whole_agents(runs).pivot_table("train_return_last_million", "agent", "game")
    both = pd.concat([ours, theirs.rename("Dopamine's {}".format)])[GAMES]
    return both.assign(**{"Atari-5": both.apply(scores.atari5_of, axis=1)}).map(number).reset_index()


def ablations(runs: pd.DataFrame, ablated: pd.DataFrame) -> pd.DataFrame:
    """Each ablation beside the unchanged agents of the same size, games and seeds."""
    alike = runs.merge(ablated[["size", "game", "seed"]].drop_duplicates())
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


def breadth(runs: pd.DataFrame) -> pd.DataFrame:
    """NFDRL's scores on each game, with its training score beside IQN's at the same frames."""
    iqn = scores.dopamine().query("agent == 'IQN' and encoder == 'Nature' and frames == @FRAMES").set_index("game")
    rows = []
    for game, seeds in runs.groupby("game"):
        row = {"game": game, "random": number(scores.random_score(game))}
        row["NFDRL, evaluation"] = compare.mean_score(seeds)
        row["NFDRL, training"] = number(seeds["train_return_last_million"].mean())
        row["Dopamine's IQN, training"] = number(iqn["score"][game])
        row["human"] = number(scores.BASELINES["human"][game])
        rows.append(row)
    return pd.DataFrame(rows)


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
