"""The manual's headline: Atari-5 against parameters after 2M frames, beside published agents."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tools.lib import compare, figures, scores, summary


def runs(rows: pd.DataFrame) -> pd.DataFrame:
    """Those of the small agents that have played all five games."""
    return summary.whole_agents(summary.sized(rows[rows["encoder"] != "nature"]))


def draw(table: pd.DataFrame) -> Figure:
    """A head's sizes are joined. Its compact agent has another recipe, so it stands apart, as a ring."""
    figure = Figure((figures.PAGE, 2.8), layout="constrained")
    ax = figure.add_subplot()
    colours = figures.colours(table["line"])
    for (line, encoder), own in table.groupby(["line", "encoder"]):
        points = pd.DataFrame([point(seeds) for _, seeds in compare.by_agent(own)])
        label, fill = (line, "full") if encoder == "pooled" else (f"{line}, {encoder}", "none")
        ax.plot(points["size"], points["score"], "o-", color=colours[line], fillstyle=fill, lw=1.2, label=label)
        ax.vlines(points["size"], points["low"], points["high"], color=colours[line], linewidth=1)
    add_published(ax)
    ax.set(xscale="log", xlabel="parameters on Phoenix", ylabel="Atari-5 at 2M frames, % of human")
    ax.margins(x=0.12)
    figures.count_ticks(ax.xaxis)
    return figure


def point(seeds: pd.DataFrame) -> dict[str, float]:
    score, low, high = scores.estimate(scores.atari5, compare.atari5_seeds(seeds))
    return {"size": compare.size(seeds), "score": score, "low": low, "high": high}


def add_published(ax: Axes) -> None:
    published = pd.read_csv(scores.DATA / "published.csv").query("frames == @summary.FRAMES")
    for measure, marker in ("evaluation", "s"), ("training", "x"):
        own = published[published["measure"] == measure]
        ax.plot(own["parameters"], own["atari5"], marker, color="0.45", markersize=4, label=f"published, {measure}")
    for agent in published.itertuples():
        ax.annotate(agent.agent, (agent.parameters, agent.atari5), (6, 0), textcoords="offset points", va="center")
