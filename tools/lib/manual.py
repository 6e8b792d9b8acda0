"""The manual's tables and figures, made from the files in results/."""

import json
import re
from pathlib import Path

import pandas as pd

from tools.lib import bench_tables, compare, figures, frontier, plots, summary, tables, toy_tables, tuning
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


def final_runs(part: str) -> pd.DataFrame:
    return summary.final(summary.scored(RESULTS / f"{part}.csv"))


def curves_of(part: str) -> pd.DataFrame:
    return summary.fixed_size(summary.named(RESULTS / f"{part}-curves.csv"))


def study_tables() -> dict[str, pd.DataFrame]:
    rows = summary.scored(RESULTS / "atari5.csv")
    runs = summary.final(rows)
    return {
        "atari5": summary.headline(frontier.runs(rows)),
        "by-frames": summary.by_frames(rows),
        "nature": summary.headline(runs[runs["encoder"] == "nature"]),
        "seeds": compare.game_table(runs),
        "pairs": summary.pairs(runs),
        "training-pairs": summary.pairs(runs, "normalised_training"),
        "gaps": summary.gaps(runs),
        "dopamine": summary.beside_dopamine(runs),
        "ablations": summary.ablations(runs, final_runs("ablations")),
        "validation": summary.validation(final_runs("validation")),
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
    runs, curves = frontier.runs(summary.scored(RESULTS / "atari5.csv")), curves_of("atari5")
    figures.save(frontier.draw(runs), IMAGES / "atari5-parameters.png")
    figures.save(plots.curves(curves, "frames", figures.colours(curves["line"])), IMAGES / "atari5-curves.png")
