"""Tables as Markdown and CSV, in which a name stays text whatever it holds."""

import re

import pandas as pd
from tabulate import tabulate


def one_line(text: object) -> str:
    return " ".join(str(text).split())


def markdown_text(text: object) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))


def markdown(table: pd.DataFrame) -> str:
    cells = table.map(markdown_text).to_numpy().tolist()
    return tabulate(cells, list(map(markdown_text, table.columns)), "pipe", disable_numparse=True)


def csv(table: pd.DataFrame) -> str:
    """A leading apostrophe keeps a spreadsheet from reading a name as a formula."""
    safe = table.map(lambda cell: f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) else cell)
    return safe.to_csv(index=False, lineterminator="\n", float_format="%.8g")
