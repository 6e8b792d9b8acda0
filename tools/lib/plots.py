"""The report's figures: scores against frames, time and parameters."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from tools.lib import compare, figures, scores

DASHES = "-", "--", ":", "-."  # an agent's sizes share its colour
PUBLISHED = {"C51": "s", "DQN": "^", "IQN": "D", "QR-DQN": "v", "Rainbow": "o"}  # Dopamine's agents, by their markers


def label(agent: str) -> str:
    return " " * agent.startswith("_") + figures.title(agent)  # matplotlib hides a label that starts with _


def curves(table: pd.DataFrame, x: str, colours: dict[str, str]) -> Figure:
    """Training scores by `frames` or `seconds`: the mean over seeds, in a band from the worst seed to the best."""
    table = table.dropna(subset=x)
    sizes = table.groupby("line")["agent"].unique()
    figure, axes = figures.grid(table["game"].nunique())
    for ax, (game, own) in zip(axes, table.groupby("game"), strict=True):
        for (line, agent), points in own.groupby(["line", "agent"]):
            spans = points.groupby("frames")
            at = spans["seconds"].mean() / 60 if x == "seconds" else spans["frames"].mean() / 1e6
            dashes = DASHES[sorted(sizes[line]).index(agent) % len(DASHES)]
            style: dict[str, Any] = {"color": colours[line], "linestyle": dashes, "marker": "." if len(at) < 5 else ""}
            ax.plot(at, spans["score"].mean(), linewidth=1.2, label=label(agent), **style)
            ax.fill_between(at, spans["score"].min(), spans["score"].max(), color=colours[line], alpha=0.15, lw=0)
        if x == "frames":
            add_published(ax, game, own["frames"].max())
        ax.set(title=game, xlabel="minutes" if x == "seconds" else "million frames")
        ax.yaxis.set_major_formatter(EngFormatter(sep=""))
    figure.supylabel("training score", size="medium")
    return figure


def add_published(ax: Axes, game: str, frames: int) -> None:
    published = scores.dopamine().query("game == @game and frames <= @frames and encoder == 'Nature'")
    for agent, points in published.groupby("agent"):
        at, style = points["frames"] / 1e6, f"-{PUBLISHED[agent]}"
        ax.plot(at, points["score"], style, color="0.55", lw=0.6, markersize=2.5, zorder=1, label=f"Dopamine's {agent}")


def parameters(table: pd.DataFrame, colours: dict[str, str]) -> Figure:
    """A panel for each game, with a band from the worst seed to the best, and one for all games together.

    Every axis takes in random play, so that a small gap looks small.
    """
    table = table.dropna(subset="parameters")
    together = table["game"].nunique() > 1 and bool(common_games(table))
    figure, axes = figures.grid(table["game"].nunique() + together)
    for ax, (game, own) in zip(axes, table.groupby("game"), strict=False):
        for line, runs in own.groupby("line"):
            sizes = runs.groupby(["parameters", "agent"])["score"].agg(["mean", "min", "max"]).droplevel("agent")
            draw_line(ax, sizes, line, colours[line])
        for player, dashes in ("random", ":"), ("human", "--"):
            if game in scores.BASELINES.index:
                ax.axhline(scores.BASELINES[player][game], color="0.55", linestyle=dashes, linewidth=0.8, label=player)
        ax.set(title=game, ylabel="score")
        ax.yaxis.set_major_formatter(EngFormatter(sep=""))
        fit_parameters(ax, table)
    if together:
        draw_aggregate(axes[-1], table, colours)
    return figure


def aggregate(table: pd.DataFrame, colours: dict[str, str]) -> Figure | None:
    """That last panel alone, a column wide."""
    table = table.dropna(subset="parameters")
    if not common_games(table):
        return None
    figure, (ax,) = figures.grid(1)
    draw_aggregate(ax, table, colours)
    return figure


def common_games(table: pd.DataFrame) -> list[str]:
    """Those of the agent that played the most. An aggregate over fewer would not compare with it."""
    return max((list(compare.by_game(own)) for _, own in table.groupby("agent")), key=len, default=[])


def draw_aggregate(ax: Axes, table: pd.DataFrame, colours: dict[str, str]) -> None:
    """Atari-5 on its five games and the interquartile mean on any others, with 95% intervals."""
    games = common_games(table)
    is_atari5 = set(games) == set(scores.ATARI5)
    for line, runs in table.groupby("line"):
        points = {}
        for _, own in runs.groupby("agent"):
            seeds = compare.by_game(own)
            if is_atari5 and seeds.keys() >= set(games):
                points[compare.size(own)] = scores.estimate(scores.atari5, compare.atari5_seeds(own))
            elif seeds.keys() >= set(games):
                points[compare.size(own)] = scores.estimate(scores.iqm, [100 * seeds[game] for game in games])
        if points:
            draw_line(ax, pd.DataFrame(points, ["mean", "min", "max"]).T.sort_index(), line, colours[line])
    ax.axhline(0, color="0.55", linestyle=":", linewidth=0.8, label="random")
    over = games[0] if len(games) == 1 else f"{len(games)} games"
    ax.set(title="Atari-5" if is_atari5 else f"IQM over {over}", ylabel="% of human")
    fit_parameters(ax, table)


def draw_line(ax: Axes, sizes: pd.DataFrame, line: str, colour: str) -> None:
    ax.plot(sizes.index, sizes["mean"], "o-", color=colour, linewidth=1.2, markersize=3.5, label=label(line))
    ax.fill_between(sizes.index, sizes["min"], sizes["max"], color=colour, alpha=0.15, linewidth=0)
    if sizes["min"].count() == 1:  # a band needs two sizes
        ax.vlines(sizes.index, sizes["min"], sizes["max"], color=colour, linewidth=1)


def fit_parameters(ax: Axes, table: pd.DataFrame) -> None:
    ax.set(xscale="log", xlabel="parameters", xlim=(table["parameters"].min() / 1.6, table["parameters"].max() * 1.6))
    figures.count_ticks(ax.xaxis)
