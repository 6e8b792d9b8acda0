"""The toy problems' results as a table and a figure."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tools.lib import figures

LEVELS = np.arange(1, 100) / 100  # of a result's quantiles


def table(rows: list[dict[str, Any]], column: str = "w1") -> pd.DataFrame:
    """Scripts by problems: the mean over seeds of a figure's absolute value."""
    frame = pd.DataFrame(rows).assign(value=lambda frame: frame[column].abs())
    return frame.pivot_table("value", "script", "problem", sort=False)


def outside_atoms(rows: list[dict[str, Any]]) -> dict[tuple[str, str], float]:
    """By script and problem, the share of the true returns that fixed atoms cannot reach, where it is 1% or more."""
    shares = pd.DataFrame(rows).groupby(["script", "problem"], sort=False)["outside_atoms"].mean()
    return shares[shares >= 0.01].to_dict()


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    """Each script's learned distribution function over the true one, for the first seed."""
    first = pd.DataFrame(rows).drop_duplicates(["script", "problem"])
    figure, axes = figures.grid(first["problem"].nunique(), columns=4)
    colours = figures.colours(first["script"])
    for ax, (problem, group) in zip(axes, first.groupby("problem", sort=False), strict=True):
        truth = group["true_quantiles"][group["regret"].idxmin()]  # it follows the agent's first action
        ax.plot(truth, LEVELS, color="0.8", linewidth=6, label="truth")
        for script, quantiles in zip(group["script"], group["quantiles"], strict=True):
            ax.plot(quantiles, LEVELS, linewidth=1, color=colours[script], label=figures.title(script))
        ax.set(title=problem, xlabel="return")
    figure.supylabel("cumulative probability")
    figures.save(figure, path)
