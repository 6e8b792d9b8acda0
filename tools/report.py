"""Turn runs into Markdown, CSV, LaTeX and figures. It also takes a CSV of scores, and CleanRL's run folders."""

import argparse
from collections.abc import Callable
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from tools.lib import cli, compare, figures, grouping, latex, outside, plots, runs, scores, tables
from utils import InputError, atari

NOTES = (
    "Brackets hold 95% stratified bootstrap intervals, given where every game has two seeds or more. With few seeds "
    "they are too narrow. † marks a figure in which games that reached the frame cap count as random play, since "
    "stalling pays there. A run marked as outside has an unknown protocol."
)
PUBLISHED = "Scores in the NFDRL paper (arXiv 2505.04310), at other budgets and an unstated protocol"


def collect(paths: list[Path]) -> tuple[list[runs.Run], list[str]]:
    """The runs at or under these paths, and what is wrong with each that cannot be read."""
    ours: dict[Path, Path] = {}
    theirs: dict[Path, Path] = {}
    for folder in (path for path in paths if not path.is_file()):
        inside = {path.parent for name in ("config.json", "result.json") for path in folder.rglob(name)}
        logged = {path.parent for path in folder.rglob("events.out.tfevents.*")}
        logged = {place for place in logged if not inside & {place, *place.parents}}
        if not inside | logged:
            raise InputError(f"{folder} {'holds no run' if folder.exists() else 'does not exist'}")
        ours |= {place.resolve(): place for place in sorted(inside)}
        theirs |= {place.resolve(): place for place in sorted(logged)}

    found, faults = list[runs.Run](), []

    def add(read: Callable[[Path], runs.Run], places: dict[Path, Path]) -> None:
        for place in cli.progress(places.values()):
            try:
                found.append(read(place))
            except InputError as error:
                faults.append(str(error))

    add(runs.read, ours)
    budgets = {run.budget for run in found} | {row["budget"] for run in found for row in run.rows}
    add(lambda place: outside.read_cleanrl(place, budgets), theirs)
    for file in dict.fromkeys(path for path in paths if path.is_file()):
        found += outside.read_csv(file, budgets)
    return found, faults


def unfinished_table(unfinished: pd.DataFrame) -> pd.DataFrame:
    steps = unfinished[["frames", "budget"]] // atari.FRAME_SKIP
    return unfinished[["agent", "game", "seed"]].assign(
        **{
            "last checkpoint": [f"step {done:,} of {asked:,}" for done, asked in steps.to_numpy()],
            "training score": unfinished["train_return"].map(compare.number, na_action="ignore").fillna("-"),
        }
    )


def paper_table(games: set[str]) -> pd.DataFrame:
    paper = pd.read_csv(scores.DATA / "nfdrl_paper.csv")
    paper["Atari-5"] = paper.apply(scores.atari5_of, axis=1).round(1)
    paper = paper.drop(columns=[game for game in scores.ATARI5 if game not in games])
    return paper.map(lambda cell: cell if isinstance(cell, str) else f"{cell:,.1f}".removesuffix(".0"))


def pictures(own: pd.DataFrame, curves: pd.DataFrame, colours: dict[str, str]) -> list[tuple[str, str, Figure]]:
    """The name, the title and the figure of each that the runs give enough for."""
    found = []
    if not own.empty and own["parameters"].notna().any():
        if together := plots.aggregate(own, colours):
            found.append(("aggregate", "Score over all games against parameters", together))
        found.append(("parameters", "Score against parameters", plots.parameters(own, colours)))
    for x, title in ("frames", "Score against frames"), ("seconds", "Score against wall time"):
        if curves[x].notna().any():
            found.append((x, title, plots.curves(curves, x, colours)))
    return found


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", type=cli.path, metavar="PATH", help="a run, a folder of runs, or a CSV")
    parser.add_argument("--output", "--out", "-o", type=cli.path, default="report", help="a folder (default: report)")
    parser.add_argument("--baseline", help="the agent that the others are compared with (default: the first by name)")


def run(options: argparse.Namespace) -> None:
    found, faults = collect(options.paths)
    if not found:
        raise InputError(f"no run to report: {faults[0]}")
    table, curves, unfinished, repeats = grouping.tabulate(found)
    if options.baseline and not any(run.name.startswith(options.baseline.split()[0]) for run in found):
        raise InputError(f"no agent is named {options.baseline}: there are {', '.join({run.name for run in found})}")
    output = options.output
    if any(
        path.resolve() == (output / name).resolve() for path in options.paths for name in ("runs.csv", "curves.csv")
    ):
        raise InputError(f"the report would overwrite a CSV that it reads: use another --output than {output}")
    output.mkdir(parents=True, exist_ok=True)

    page, printed = list[str](), [r"% Needs \usepackage{booktabs}"]
    colours = figures.colours([*table["line"], *curves["line"]])
    settings = sorted({*table["setting"], *curves["setting"]}, key=lambda s: (int(s.split()[0].replace(",", "")), s))
    for number, setting in enumerate(settings, 1):
        own = table[table["setting"] == setting]
        page.append(f"## {tables.markdown_text(setting)}")
        if not own.empty:
            aggregates, pairs = compare.aggregate_table(own), compare.improvement_table(own, options.baseline)
            page += [tables.markdown(part) for part in (compare.game_table(own), aggregates, pairs) if not part.empty]
            printed.append(latex.section(setting, own, aggregates, pairs))
        for name, title, figure in pictures(own, curves[curves["setting"] == setting], colours):
            figures.save(figure, output / f"{name}-{number}.png", output / f"{name}-{number}.pdf")
            page.append(f"![{title}]({name}-{number}.png)")
    if not unfinished.empty:
        page += ["## Unfinished runs", tables.markdown(unfinished_table(unfinished))]
    if faults + repeats:
        page += ["## Runs left out", "\n".join(f"- {tables.markdown_text(fault)}" for fault in faults + repeats)]
    shown = [block for block in page if not block.startswith("![")]
    if games := {run.game for run in found} & scores.ATARI5.keys():
        page += [f"## {PUBLISHED}", tables.markdown(paper_table(games))]

    files = {
        "report.md": "\n\n".join(["# Results", NOTES, *page]) + "\n",
        "tables.tex": "\n\n".join(printed) + "\n",
        "runs.csv": tables.csv(table),
        "curves.csv": tables.csv(curves),
    }
    for name, text in files.items():
        (output / name).write_text(text, encoding="utf-8")
    print("\n\n".join([NOTES, *shown, f"written to {output}"]))
