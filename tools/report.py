"""Turn runs into Markdown, CSV, LaTeX and figures."""

import argparse
from pathlib import Path

import pandas as pd

from tools import cli, compare, figures, runs, scores, tables
from utils import InputError

NOTES = (
    "Brackets hold 95% stratified bootstrap intervals, given where every game has two seeds or more. With few seeds "
    "they are too narrow. † marks a figure that includes games stopped by the frame cap, where stalling can pay."
)
PUBLISHED = "Scores in the NFDRL paper (arXiv 2505.04310), at other budgets and an unstated protocol"


def collect(folders: list[Path]) -> tuple[list[runs.Run], dict[Path, str]]:
    """The complete runs at or under these folders, and what is wrong with each of the others."""
    places: dict[Path, Path] = {}
    for folder in folders:
        inside = {path.parent for name in ("config.json", "result.json") for path in folder.rglob(name)}
        if not inside:
            raise InputError(f"{folder} {'holds no run' if folder.exists() else 'does not exist'}")
        places |= {place.resolve(): place for place in sorted(inside)}
    found, faults = [], {}
    for place in places.values():
        try:
            found.append(runs.read_run(place))
        except InputError as error:
            faults[place] = str(error)
    return found, faults


def colours(table: pd.DataFrame) -> dict[str, str]:
    return {agent: f"C{i}" for i, agent in enumerate(sorted(set(table["agent"])))}


def draw_curves(curves: pd.DataFrame, x: str, path: Path) -> None:
    """The mean over seeds, inside the band from the worst seed to the best."""
    dopamine, paper = (pd.read_csv(scores.DATA / name) for name in ("dopamine_curves.csv", "nfdrl_paper.csv"))
    figure, axes = figures.grid(curves["game"].nunique(), columns=3, width=3.8)
    for ax, (game, own) in zip(axes, curves.groupby("game"), strict=True):
        for agent, points in own.groupby("agent"):
            spans, colour = points.groupby("frames"), colours(curves)[agent]
            at = spans["seconds"].mean() / 60 if x == "seconds" else spans["frames"].mean() / 1e6
            ax.plot(at, spans["score"].mean(), color=colour, marker=".", label=f" {agent}")
            ax.fill_between(at, spans["score"].min(), spans["score"].max(), color=colour, alpha=0.15, linewidth=0)
        if x == "frames":
            budget = own["frames"].max()
            published = dopamine[(dopamine["game"] == game) & (dopamine["frames"] <= budget)]
            for (agent, points), marker in zip(published.groupby("agent"), "s^Dvop", strict=False):
                at, label = points["frames"] / 1e6, f"Dopamine's {agent}"
                ax.plot(at, points["mean_score"], f"--{marker}", color="0.5", linewidth=0.8, markersize=4, label=label)
            if game in paper:  # far beyond most budgets, so in words: as points they would flatten the curves
                quoted = [f"{row['agent']} {row[game]:,g} at {row['frames'] / 1e6:g}M" for _, row in paper.iterrows()]
                ax.text(0.02, 0.98, "\n".join(["NFDRL paper:", *quoted]), transform=ax.transAxes, va="top", size=6.5)
                low, high = ax.get_ylim()
                ax.set_ylim(top=high + 0.25 * (high - low))  # room for those words above the curves
        ax.set(title=game, xlabel="minutes" if x == "seconds" else "million frames", ylabel="training score")
    figures.save(figure, path)


def draw_parameters(table: pd.DataFrame, path: Path) -> None:
    """Each seed's score for each game, and Atari-5 with its interval for the agents that have it.

    Every axis takes in random play, so that a small gap looks small.
    """
    full = {agent: own for agent, own in table.groupby("agent") if set(scores.ATARI5) <= set(own["game"])}
    figure, axes = figures.grid(table["game"].nunique() + bool(full), columns=3, width=3.8)
    for ax, (game, own) in zip(axes, table.groupby("game"), strict=False):
        for agent, seeds in own.groupby("agent"):
            ax.semilogx(seeds["parameters"], seeds["score"], "o", color=colours(table)[agent], label=f" {agent}")
        for player, style in ("random", ":"), ("human", "--"):
            if game in scores.BASELINES.index:
                ax.axhline(scores.BASELINES[player][game], color="grey", linestyle=style, linewidth=1, label=player)
        ax.set(title=game, xlabel="parameters", ylabel="score")
    for agent, own in full.items():
        size = own.loc[own["game"] == "Phoenix", "parameters"].iloc[0]
        score, low, high = scores.estimate(scores.atari5, compare.atari5_seeds(own, "normalised"))
        axes[-1].semilogx(size, score, "o", [size, size], [low, high], "-", color=colours(table)[agent])
        axes[-1].axhline(0, color="grey", linestyle=":", linewidth=1)
        axes[-1].set(title="Atari-5", xlabel="parameters on Phoenix", ylabel="% of human")
    for ax in axes:
        ax.set_xlim(table["parameters"].min() / 2, table["parameters"].max() * 2)
        figures.count_ticks(ax.xaxis)
    figures.save(figure, path)


def paper_table() -> pd.DataFrame:
    paper = pd.read_csv(scores.DATA / "nfdrl_paper.csv")
    paper["Atari-5"] = paper.apply(scores.atari5_of, axis=1).round(1)
    return paper.map(lambda cell: cell if isinstance(cell, str) else f"{cell:,.1f}".removesuffix(".0"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=cli.path, metavar="FOLDER", help="a run, or a folder of runs")
    parser.add_argument("--output", "--out", "-o", type=cli.path, default="report", help="a folder (default: report)")


def run(options: argparse.Namespace) -> None:
    found, faults = collect(options.folders)
    table, curves, left_out = compare.tabulate_runs(found)
    faults |= left_out
    if table.empty:
        raise InputError(f"no run to report: {next(iter(faults.values()))}")
    output = options.output
    output.mkdir(parents=True, exist_ok=True)

    page, latex = ["# Results", NOTES], []
    for number, (setting, own) in enumerate(table.groupby("setting"), 1):
        page.append(f"## {tables.markdown_text(setting)}")
        for part in compare.game_table(own), compare.aggregate_table(own), compare.improvement_table(own):
            if not part.empty:
                page.append(tables.markdown(part))
                latex.append(f"% {tables.one_line(setting)}\n{tables.latex(part)}")
        pictures = {"parameters": "Score against parameters"}
        draw_parameters(own, output / f"parameters-{number}.png")
        if not (own_curves := curves[curves["setting"] == setting]).empty:
            pictures |= {"frames": "Score against frames", "seconds": "Score against wall time"}
            for x in "frames", "seconds":
                draw_curves(own_curves, x, output / f"{x}-{number}.png")
        page += [f"![{title}]({name}-{number}.png)" for name, title in pictures.items()]
    if faults:
        page += ["## Runs left out", "\n".join(f"- {tables.markdown_text(fault)}" for fault in faults.values())]
    page += [f"## {PUBLISHED}", tables.markdown(paper_table())]

    files = {"report.md": "\n\n".join(page) + "\n", "tables.tex": "\n\n".join(latex) + "\n"}
    for name, text in (files | {"runs.csv": tables.csv(table), "curves.csv": tables.csv(curves)}).items():
        (output / name).write_text(text, encoding="utf-8")
    print("\n\n".join(block for block in page[1:-2] if not block.startswith("![")))
    print(f"\nwritten to {output}")
