"""The look that all figures share. They are drawn at the size at which they are printed."""

import colorsys
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

COLUMN, PAGE = 3.4, 7.0  # inches
# The project's own agents. Their colours, and the next few, are Okabe and Ito's, which colour-blind readers can tell.
TITLES = {"c51_atari": "C51", "nfdrl_atari": "NFDRL", "vf_atari": "Value Forcing"}
COLOURS = {"C51": "#0072b2", "NFDRL": "#d55e00", "Value Forcing": "#009e73"}
OTHER_COLOURS = "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#7b3294", "#8c510a"

matplotlib.rcParams["axes.spines.top"] = matplotlib.rcParams["axes.spines.right"] = False
matplotlib.rcParams["font.size"] = 8
matplotlib.rcParams["axes.titlesize"] = 9
matplotlib.rcParams["pdf.fonttype"] = 42  # publishers refuse Type 3
matplotlib.rcParams["text.parse_math"] = False  # a dollar in a name is a dollar


def title(agent: str) -> str:
    """An agent's name for print: `c51_atari n_step=3` is `C51 n_step=3`."""
    return re.sub(r"^(\w+)(\.py)?(?= |$)", lambda word: TITLES.get(word[1], word[0]), agent)


def colours(agents: Iterable[str]) -> dict[str, str]:
    """No two alike. The project's own agents have the same in every picture."""
    spare, found = spare_colours(), dict[str, str]()
    for agent in sorted(set(agents)):
        own = COLOURS.get(title(agent))
        found[agent] = own if own and own not in found.values() else next(spare)
    return found


def spare_colours() -> Iterator[str]:
    yield from OTHER_COLOURS
    for k in itertools.count():  # hues at golden-ratio steps stay apart
        yield to_hex(colorsys.hsv_to_rgb(0.618034 * k % 1, 0.75, 0.55 + 0.15 * (k % 3)))


def grid(panels: int, columns: int = 3) -> tuple[Figure, list[Axes]]:
    """One panel is a column wide, and more are a page wide."""
    columns = min(columns, panels)
    rows = math.ceil(panels / columns)
    width = COLUMN if columns == 1 else PAGE
    figure = Figure((width, rows * min(2.4, 0.85 * width / columns + 0.1)), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(panels)]


def count_ticks(axis: Axis) -> None:
    """Label a logarithmic axis 10k, 30k, 100k, with as many labels as fit."""
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1,) if high > 300 * low else (1, 3) if high > 20 * low else (1, 2, 5)))
    axis.set_major_formatter(EngFormatter(sep=""))
    axis.set_minor_formatter(NullFormatter())


def save(figure: Figure, *paths: Path) -> None:
    """Write the figure with one legend under all its panels, for which it grows."""
    entries = {label: line for ax in figure.axes for line, label in zip(*ax.get_legend_handles_labels(), strict=True)}
    if entries:
        columns = max(1, min(len(entries), int(figure.get_figwidth() * 15 / (7 + max(map(len, entries))))))
        figure.set_figheight(figure.get_figheight() + 0.1 + 0.17 * math.ceil(len(entries) / columns))
        figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False)
    for path in paths:
        figure.savefig(path, dpi=160, bbox_inches="tight")
