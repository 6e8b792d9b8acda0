"""The report's tables for print, in booktabs's style."""

import re
import string
from collections.abc import Iterable

import pandas as pd

from tools.lib import compare, figures, tables

ESCAPES = str.maketrans(
    {
        **{char: "\\" + char for char in "&%$#_{}"},
        "[": "{[}",
        "*": "{*}",
        "†": r"\dag{}",
        "±": r"$\pm$",
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)
NAME_COLUMNS = "agent", "X", "Y", "game"
LONGEST_NAME = 24
GAMES_ACROSS = 6  # more go down the page


def text(words: object) -> str:
    return tables.one_line(words).translate(ESCAPES)


def figure(cell: object) -> str:
    """A number. Its dagger takes no room, so the digits above and below stay in line."""
    signed = re.sub(r"-(?=\d)", "$-$", text(cell))
    return "--" if signed == "-" else signed.replace(r" \dag{}", r"\rlap{$^\dagger$}")


def tabular(table: pd.DataFrame) -> str:
    """Names flush left and numbers flush right. An interval gets a column of its own."""
    header, alignment, columns = [], "", []
    for name, cells in table.items():
        parts = cells.astype(str).str.extract(r"^(\S+) \((\S+) to (\S+)\)( †)?$")
        if name in NAME_COLUMNS:
            header.append(text(name))
            alignment += "l"
            columns.append(cells.map(text))
        elif parts[0].isna().all():
            header.append(text(name))
            alignment += "r"
            columns.append(cells.map(figure))
        else:
            header.append(rf"\multicolumn{{2}}{{c}}{{{text(name)}}}")
            alignment += r"r@{\;\;}l"
            columns.append((parts[0] + parts[3].fillna("")).fillna(cells).map(figure))
            ranges = parts[[1, 2]].map(figure, na_action="ignore").astype(object)
            columns.append((r"{\scriptsize(" + ranges[1] + ", " + ranges[2] + ")}").fillna(""))
    body = [" & ".join(row) + r" \\" for row in zip(*columns, strict=True)]
    top = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", " & ".join(header) + r" \\", r"\midrule"]
    return "\n".join([*top, *body, r"\bottomrule", r"\end{tabular}"])


def short_names(lines: Iterable[str]) -> dict[str, str]:
    """A long name keeps its first word and gains a letter."""
    names, letters = {}, iter(a + b for a in ("", *string.ascii_lowercase) for b in string.ascii_lowercase)
    for line in sorted(set(lines)):
        name = figures.title(line)
        names[line] = name if len(name) <= LONGEST_NAME else f"{figures.title(line.split()[0])[:18]} ({next(letters)})"
    return names


def section(setting: str, runs: pd.DataFrame, aggregates: pd.DataFrame, pairs: pd.DataFrame) -> str:
    """The tables of one setting, each in a paragraph of its own. Parameters tell an agent's sizes apart."""
    short = short_names(runs["line"])
    agents = dict(compare.by_agent(runs))
    name = {agent: short[own["line"].iloc[0]] for agent, own in agents.items()}
    size = {agent: compare.count(compare.size(own)) for agent, own in agents.items()}
    by_games = compare.score_table(runs)

    parts = []
    if not aggregates.empty:
        whole = aggregates.replace({"Atari-5": {"^none.*": "-"}}, regex=True)
        whole.insert(1, "parameters", whole["agent"].map(size))
        parts.append(whole.loc[:, (whole != "-").any()].assign(agent=whole["agent"].map(name)))
    if runs["game"].nunique() <= GAMES_ACROSS:
        parts.append(by_games.assign(agent=by_games["agent"].map(name)))
    else:
        several_sizes = len(agents) > len(short)
        heads = [f"{name[agent]}, {size[agent]}" if several_sizes else name[agent] for agent in by_games["agent"]]
        parts.append(by_games.iloc[:, 2:].set_axis(heads).T.rename_axis("game").reset_index())
    if not pairs.empty:
        like = pairs.assign(X=pairs["X"].map(name), Y=pairs["Y"].map(name))
        like.insert(2, "parameters of X", pairs["X"].map(size))
        parts.append(like)

    notes = [setting, *(f"{short[line]} is {line}" for line in short if short[line] != figures.title(line))]
    comments = "\n".join(f"% {tables.one_line(note)}" for note in notes)
    return comments + "\n" + "\n\n\\medskip\n".join(map(tabular, parts))
