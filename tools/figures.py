"""The look that all figures share."""

import math
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

matplotlib.rcParams["axes.spines.top"] = matplotlib.rcParams["axes.spines.right"] = False
matplotlib.rcParams["font.size"] = 9


def grid(panels: int, columns: int = 5, width: float = 2.8) -> tuple[Figure, list[Axes]]:
    columns = min(columns, panels)
    rows = math.ceil(panels / columns)
    figure = Figure((max(6.5, width * columns), 0.85 * width * rows + 1), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(panels)]


def count_ticks(axis: Axis) -> None:
    """Label a logarithmic axis 100k, 200k, 500k, 1M."""
    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(EngFormatter(sep=""))
    axis.set_minor_formatter(NullFormatter())


def save(figure: Figure, path: Path) -> None:
    """Write the figure with one legend under all its panels."""
    entries = {label: line for ax in figure.axes for line, label in zip(*ax.get_legend_handles_labels(), strict=True)}
    if entries:
        columns = max(1, int(figure.get_figwidth() * 13 / (8 + max(map(len, entries)))))
        legend = figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False)
        for text in *legend.get_texts(), *(ax.title for ax in figure.axes):
            text.set_parse_math(False)  # a dollar in a name is a dollar
    figure.savefig(path, dpi=110)
