"""Train the runs that a published table lacks, and add each as it ends. `build` rebuilds the manual from the tables."""

import argparse
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from tools.lib import cli, local, manual, plan, progress, runs, summary, tables
from tools.lib.games import GAME_SETS
from tools.lib.jobs import Job
from utils.command import say
from utils.files import replace_file

STEPS = 500_000
SHORTER = {"points": 240_000}  # the steps of these parts
AGENTS = {
    "nfdrl": "nfdrl_atari.py",
    "vf": "vf_atari.py",
    "c51": "c51_atari.py",
    "nfdrl-exact": "nfdrl_atari.py --loss exact",
    "nfdrl-as-written": "nfdrl_atari.py --loss kde --no-shift --mean-weight 0 --fence 0 --terminal-std 0.05 "
    "--no-precision-weights",
    "nfdrl-mean-only": "nfdrl_atari.py --flow-weight 0",
    "ivf": "vf_atari.py --variant ivf",
    "c51-14-atoms": "c51_atari.py --n-atoms 14",
    "nfdrl-points": "nfdrl_atari.py --no-clip-rewards",
    "vf-points": "vf_atari.py --no-clip-rewards",
    "c51-points": "c51_atari.py --no-clip-rewards",
    "c51-points-500": "c51_atari.py --no-clip-rewards --v-min 0 --v-max 500",
    "c51-points-1000": "c51_atari.py --no-clip-rewards --v-min 0 --v-max 1000",
}
MAIN = ["nfdrl", "vf", "c51"]
ABLATED = ["nfdrl-exact", "nfdrl-as-written", "nfdrl-mean-only", "ivf", "c51-14-atoms"]
COLUMNS = [  # those of a report's runs.csv that a table keeps
    "frames",
    "parameters",
    "train_return",
    "train_return_last_million",
    "eval_return",
    "eval_return_capped_as_random",
    "eval_episodes",
    "eval_truncated",
    "wall_seconds",
    "commit",
]


class Trial(NamedTuple):
    agent: str
    encoder: str
    game: str
    seed: int


def trials(agents: list[str], encoder: str, games: list[str], seeds: list[int]) -> list[Trial]:
    """In the order that makes an unfinished table most useful: whole seeds, and within them whole agents."""
    return [Trial(agent, encoder, game, seed) for seed, agent, game in product(seeds, agents, games)]


PARTS = {
    "atari5": [
        *trials(MAIN, "compact", GAME_SETS["atari5"], [1, 2, 3]),
        *trials(["nfdrl", "c51"], "nature", GAME_SETS["atari5"], [1]),
    ],
    "ablations": trials(ABLATED, "compact", ["Phoenix", "Qbert"], [1, 2]),
    "validation": trials(MAIN, "compact", GAME_SETS["atari5-val"], [1]),
    "points": [
        *trials([f"{agent}-points" for agent in MAIN], "compact", ["Phoenix", "Qbert"], [1, 2, 3]),
        *trials(["c51-points-500"], "compact", ["Phoenix"], [1, 2, 3]),
        *trials(["c51-points-1000"], "compact", ["Qbert"], [1, 2, 3]),
    ],
}


def job_for(trial: Trial, steps: int, output: Path) -> Job:
    flags = [f"--encoder={trial.encoder}", f"--total-timesteps={steps}", f"--exp-name={trial.agent}"]
    flags += ["--target-network-frequency=2000", "--gamma=0.98", "--patience=0"]  # the recipe of the published rows
    flags.append("--threads=1")  # rounding depends on the threads, and a row must not depend on the free cores
    (job,) = plan.plan([AGENTS[trial.agent]], [trial.game], [trial.seed], output, flags)
    return job


def rows_in(table: Path) -> dict[Trial, list[dict]]:
    rows: dict[Trial, list[dict]] = {}
    for row in summary.read(table).to_dict("records") if table.exists() else []:
        rows.setdefault(Trial._make(row[key] for key in Trial._fields), []).append(row)
    return rows


def record(trial: Trial, folder: Path, table: Path) -> None:
    """The curve goes in first, since the row marks a run as done."""
    run = runs.read(folder)
    row = {column: run.rows[-1][column] for column in COLUMNS}
    curves = table.with_stem(f"{table.stem}-curves")
    for path, new in (curves, run.curve.round(1).to_dict("records")), (table, [row]):
        rows = rows_in(path) | {trial: [trial._asdict() | each for each in new]}
        whole = pd.DataFrame([row for key in sorted(rows) for row in rows[key]])
        replace_file(path, tables.csv(whole).encode())
    say(f"recorded {' '.join(map(str, trial))}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("part", choices=[*PARTS, "build"])
    add("--tables", type=cli.path, default=manual.RESULTS, help="for the CSV files (default: results)")
    add("--output", type=cli.path, default="runs/study", help="for run folders (default: runs/study)")
    add("--jobs", type=cli.count, help="runs at once, at most (default: one a core)")
    add("--runs", type=cli.count, help="stop after this many")


def run(options: argparse.Namespace) -> None:
    if options.part == "build":
        manual.build()
        return
    table, planned = options.tables / f"{options.part}.csv", PARTS[options.part]
    done = rows_in(table)
    missing = [trial for trial in planned if trial not in done]
    say(f"{options.part}: {len(planned) - len(missing)} of {len(planned)} runs are in the table")
    steps = SHORTER.get(options.part, STEPS)
    jobs = {trial: job_for(trial, steps, options.output) for trial in missing[: options.runs]}
    plan.refuse_edits(list(jobs.values()), "use a new --output")
    options.tables.mkdir(parents=True, exist_ok=True)

    for trial in [trial for trial, job in jobs.items() if job.state == "complete"]:
        record(trial, jobs.pop(trial).folder, table)
    if todo := list(jobs.values()):
        trial_in = {job.folder: trial for trial, job in jobs.items()}
        for job in progress.completed(todo, local.run(todo, options.jobs)):
            record(trial_in[job.folder], job.folder, table)
