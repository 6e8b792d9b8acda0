"""The manual's headline: Atari-5 against parameters after 2M frames, beside published agents."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tools.lib import compare, figures, plots, scores, summary, trials

MARKERS = {"C51": "^", "C51, 14 atoms": "v", "NFDRL": "o", "Value Forcing": "D"}  # heads of one size overlap


def runs(rows: pd.DataFrame) -> pd.DataFrame:
    """Those of the small agents that have played all five games."""
    return summary.whole_agents(summary.sized(rows[rows["encoder"] != "nature"]))


def draw(table: pd.DataFrame) -> Figure:
    """A head's sizes are joined. Its compact agent has another recipe, so it stands apart, unfilled."""
    figure = Figure((figures.PAGE, 3.2), layout="constrained")
    ax = figure.add_subplot()
    colours = figures.colours(table["line"])
    for (line, encoder), own in table.groupby(["line", "encoder"]):
        points = pd.DataFrame([point(seeds) for _, seeds in compare.by_agent(own)])
        label, fill = (line, "full") if encoder == "pooled" else (f"{line}, {encoder}", "none")
        style: dict[str, Any] = {"marker": MARKERS[line], "markersize": 4.5, "fillstyle": fill}
        ax.plot(points["size"], points["score"], color=colours[line], linewidth=1.2, label=label, **style)
        ax.vlines(points["size"], points["low"], points["high"], color=colours[line], linewidth=1)
    add_published(ax)
    ax.set(xscale="log", xlabel="parameters on Phoenix", ylabel="Atari-5 at 2M frames, % of human")
    ax.margins(x=0.12)
    figures.count_ticks(ax.xaxis)
    return figure


def draw_curves(curves: pd.DataFrame) -> Figure:
    """How the agents with a budget of parameters learn. A head has the colour of its line in the headline."""
    small = summary.with_sizes(curves[curves["budget"].isin(trials.BUDGETS)])
    return plots.curves(small, "frames", figures.colours(MARKERS))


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
