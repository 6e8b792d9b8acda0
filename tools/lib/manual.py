"""The manual's tables and figures, made from the files in results/."""

import json
import re
from pathlib import Path

import pandas as pd

from tools.lib import bench_tables, compare, figures, frontier, plots, summary, tables, toy_tables, tuning, versus
from tools.lib.scripts import ROOT
from utils import InputError

RESULTS, IMAGES = ROOT / "results", ROOT / "docs" / "images"
PAGES = ROOT / "README.md", RESULTS / "README.md", *sorted(ROOT.glob("docs/*.md"))
TOY_NAMES = {  # by how a row's command starts; the first match counts
    "c51_atari.py": "C51",
    "nfdrl_atari.py --clip-rewards --loss kde": "NFDRL-S as written",
    "nfdrl_atari.py --clip-rewards --loss exact": "NFDRL-E as written",
    "nfdrl_atari.py --clip-rewards": "NFDRL, unit of 1",
    "nfdrl_atari.py": "NFDRL",
    "vf_atari.py --clip-rewards --no-split": "Value Forcing as written",
    "vf_atari.py --clip-rewards": "Value Forcing, unit of 1",
    "vf_atari.py": "Value Forcing",
}


def toy_rows() -> list[dict]:
    rows = json.loads((RESULTS / "toy.json").read_bytes())
    names = [next(name for start, name in TOY_NAMES.items() if row["script"].startswith(start)) for row in rows]
    return [row | {"script": name} for row, name in zip(rows, names, strict=True)]


def toy_table(column: str, rows: list[dict]) -> pd.DataFrame:
    cells = toy_tables.table(rows, column).map("{:.3f}".format)
    for agent, problem in toy_tables.outside_atoms(rows):
        cells.loc[agent, problem] += " ‡"
    return cells.rename_axis("agent").reset_index()


def rows_of(part: str) -> pd.DataFrame:
    return summary.scored(RESULTS / f"{part}.csv")


def curves_of(part: str) -> pd.DataFrame:
    return summary.named(RESULTS / f"{part}-curves.csv")


def study_tables() -> dict[str, pd.DataFrame]:
    rows = rows_of("atari5")
    runs, small = summary.sized(rows), frontier.runs(rows)
    return {
        "atari5": summary.headline(small),
        "by-frames": summary.by_frames(rows),
        "nature": summary.headline(runs[runs["encoder"] == "nature"]),
        "seeds": compare.game_table(runs),
        "leads": versus.leads(small),
        "training-leads": versus.leads(small, "normalised_training"),
        "gaps": versus.gaps(small),
        "dopamine": summary.beside_dopamine(runs),
        "ablations": summary.ablations(runs, summary.sized(rows_of("ablations"))),
        "validation": summary.validation(summary.final(rows_of("validation"))),
        "breadth": summary.breadth(summary.sized(rows_of("breadth"))),
        "points": summary.points(curves_of("atari5"), curves_of("points")),
        "effects": tuning.effects(pd.read_csv(RESULTS / "factorial.csv")),
        "defaults": tuning.checks(
            *(summary.read(RESULTS / f"{name}.csv") for name in ("defaults", "atari5", "atari5-curves"))
        ),
        "calibration": summary.calibration(json.loads((RESULTS / "calibration.json").read_bytes())),
    }


def all_tables() -> dict[str, pd.DataFrame]:
    rows, speed = toy_rows(), json.loads((RESULTS / "bench.json").read_bytes())
    defaults = [row for row in rows if row["script"] in figures.TITLES.values()]
    headline = [
        row for row in defaults if row["problem"] in ("bimodal", "trimodal", "lottery", "far", "arcade", "cliff")
    ]
    return {
        "toy-headline": toy_table("w1", headline),
        "toy-w1": toy_table("w1", rows),
        "toy-mean": toy_table("mean_error", rows),
        "toy-regret": toy_table("regret", [row for row in rows if row["problem"] in ("frozenlake", "cliff")]),
        **study_tables(),
        "saves": bench_tables.save_table(speed["saves"]),
    } | {section: bench_tables.summary(speed[section]) for section in bench_tables.SECTIONS}


def rebuilt(page: Path, built: dict[str, pd.DataFrame]) -> str:
    """The page, with each table between its two comments made anew."""

    def fill(marked: re.Match[str]) -> str:
        return f"<!-- table: {marked[1]} -->\n{tables.markdown(built[marked[1]])}\n<!-- end -->"

    return re.sub(r"(?s)<!-- table: (\S+) -->.*?<!-- end -->", fill, page.read_text("utf-8"))


def build() -> None:
    if not IMAGES.exists():
        raise InputError("the manual is not installed: rebuild it in a clone")
    built = all_tables()
    for page in PAGES:
        page.write_text(rebuilt(page, built), "utf-8")
    toy_tables.draw([row for row in toy_rows() if row["script"] in figures.TITLES.values()], IMAGES / "toy.png")
    runs, curves = frontier.runs(rows_of("atari5")), curves_of("atari5")
    figures.save(frontier.draw(runs), IMAGES / "atari5-parameters.png")
    figures.save(frontier.draw_curves(curves), IMAGES / "atari5-small-curves.png")
    fixed = summary.fixed_size(curves)
    figures.save(plots.curves(fixed, "frames", figures.colours(fixed["line"])), IMAGES / "atari5-curves.png")
