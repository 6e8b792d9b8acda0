"""The trials behind the defaults, as the manual's tables."""

import numpy as np
import pandas as pd
from scipy import stats

from tools.lib import summary
from tools.lib.compare import number

GAMES = "BattleZone", "NameThisGame", "Phoenix", "Qbert"
EVALUATIONS = ["eval_80k", "eval_160k", "eval_240k"]
SWITCHES = {
    "muon": "Muon for the encoder's matrices",
    "moving_target": "A moving target that also plays",
    "weight_decay": "Weight decay of 0.1",
    "large": "160,000 parameters, not 40,000",
    "annealed_horizon": "n from 10 to 4 and γ from 0.97 to 0.99",
    "dueling": "A dueling head",
    "priorities": "Prioritised replay",
    "high_rate": "2.5 times the learning rate",
    "large_batch": "Batches of 128, half as often",
    "fast_epsilon": "ε over 16,000 steps, and learning from 2,000",
    "no_shift": "No shifts",
    "small_kernel": "First filters of 6×6",
    "last_pool": "A third pooling, and more channels",
}


def regress(trials: pd.DataFrame, measure: pd.Series) -> pd.DataFrame:
    """Each switch's factor on a measure, and its 95% interval: least squares in logs, beside the games and heads."""
    terms = [trials[list(SWITCHES)], pd.get_dummies(trials["game"]), pd.get_dummies(trials["agent"], drop_first=True)]
    x, y = pd.concat(terms, axis=1).to_numpy(float), np.log(measure.to_numpy(float))
    inverse = np.linalg.inv(x.T @ x)
    slopes = inverse @ x.T @ y
    freedom = len(x) - x.shape[1]
    margins = stats.t.ppf(0.975, freedom) * np.sqrt(inverse.diagonal() * np.square(y - x @ slopes).sum() / freedom)
    factors = pd.DataFrame(np.exp([slopes, slopes - margins, slopes + margins]).T, columns=["factor", "low", "high"])
    return factors[: len(SWITCHES)].set_axis(list(SWITCHES))


def effects(trials: pd.DataFrame) -> pd.DataFrame:
    measures = {
        "evaluations": trials[EVALUATIONS].mean(axis=1),
        "late training score": trials["train_last"],
        "CPU time": trials["cpu_seconds"],
    }
    table = pd.DataFrame({"switch": list(SWITCHES.values())})
    for name, measure in measures.items():
        table[name] = [f"{x.factor:.2f} ({x.low:.2f} to {x.high:.2f})" for x in regress(trials, measure).itertuples()]
    return table


def checks(fresh: pd.DataFrame, study: pd.DataFrame, curves: pd.DataFrame) -> pd.DataFrame:
    """The defaults beside the study's compact agents: their last evaluation, and their training score at equal frames.

    The runs on fresh seeds are joined by the study's own of the default size.
    """
    default_size = summary.default_size(study).assign(size="default")
    runs = pd.concat([fresh, default_size[default_size["frames"].between(1e6, 2e6)]]).query("game in @GAMES")
    final = summary.final(study).query("encoder == 'compact'").groupby(["agent", "game"])["eval_return"].mean()
    curves = curves[curves["encoder"] == "compact"]
    rows = []
    by_size = runs.sort_values(["agent", "frames", "parameters", "seed"])
    for (agent, size, frames), own in by_size.groupby(["agent", "size", "frames"], sort=False):
        late = curves[(curves["agent"] == agent) & curves["frames"].between(0.95 * frames, 1.05 * frames)]
        by_game = own.groupby("game")[["eval_return", "train_return"]].mean()
        seeds = own.groupby("game")["eval_return"].agg(lambda scores: "; ".join(map(number, scores)))
        row = {"agent": summary.NAMES[agent], "parameters": size, "frames": f"{frames / 1e6:g}M"}
        row |= {game: seeds.get(game, "-") for game in GAMES}
        ratios = {
            "evaluation ratio": by_game["eval_return"] / final[agent],
            "training ratio": by_game["train_return"] / late.groupby("game")["score"].mean(),
        }
        rows.append(row | {name: f"{stats.gmean(each.dropna()):.2f}" for name, each in ratios.items()})
    return pd.DataFrame(rows)
