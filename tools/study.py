"""Train the runs that the published tables lack, and add their rows. `build` rebuilds the manual from the tables."""

import argparse
from pathlib import Path

import pandas as pd

from tools.lib import cli, launch, manual, plan, runs, scripts, summary, tables, trials
from tools.lib.jobs import Job
from tools.lib.trials import Trial
from utils import atari, hardware, models
from utils.command import say
from utils.files import replace_file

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
    "hardware",
    "commit",
]


def job_for(trial: Trial, steps: int, output: Path, on_gpu: bool = False) -> Job:
    flags = [*trial.flags, f"--total-timesteps={steps}"]
    if not on_gpu:  # rounding depends on the threads, and a row must not depend on the free cores
        flags.append("--threads=1")
    (job,) = plan.plan([trials.AGENTS[trial.agent]], [trial.game], [trial.seed], output, flags)
    return job


def rows_in(table: Path) -> dict[Trial, list[dict]]:
    rows: dict[Trial, list[dict]] = {}
    for row in summary.read(table).to_dict("records") if table.exists() else []:
        trial = Trial._make(row[key] for key in Trial._fields)
        if trial.budget not in trials.BUDGETS:
            trial = trial._replace(budget=trials.OWN_SIZE)
        rows.setdefault(trial, []).append(row)
    return rows


def frames_in(table: Path) -> dict[Trial, int]:
    """How far each run's rows go."""
    return {trial: max(row["frames"] for row in rows) for trial, rows in rows_in(table).items()}


def size_on_phoenix(trial: Trial) -> int:
    name, own = scripts.split_flags(trials.AGENTS[trial.agent])
    script = scripts.load(name)
    args = scripts.parse_flags(script, [*own, *trial.flags])
    return models.sizes(script.make_agent(args, len(atari.action_names(atari.resolve("Phoenix")))))["total"]


def record(trial: Trial, folder: Path, table: Path) -> None:
    """Give the trial a row for each of this run's evaluations, unless the rows that it has go as far."""
    run = runs.read(folder, longest_span=80_000)
    reached = max((row["frames"] for row in run.rows), default=0)
    if reached <= frames_in(table).get(trial, 0):
        return
    key = trial._asdict() | {"budget": trial.budget or size_on_phoenix(trial)}
    news = {  # the curve goes in first, since the rows mark a run as done
        table.with_stem(f"{table.stem}-curves"): run.curve.query("frames <= @reached").round(1).to_dict("records"),
        table: [{column: row[column] for column in COLUMNS} for row in run.rows],
    }
    if trial in trials.SHIPPED and not run.unfinished:
        model = table.parent / "models" / f"{trial.agent}-{trial.game}.pt"
        model.parent.mkdir(exist_ok=True)
        replace_file(model, (folder / "model.pt").read_bytes())
    for path, new in news.items():
        rows = rows_in(path) | {trial: [key | each for each in new]}
        whole = pd.DataFrame([row for each in sorted(rows) for row in rows[each]])
        replace_file(path, tables.csv(whole).encode())
    say(f"recorded {folder.name} up to {reached:,} frames")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("part", choices=[*trials.PARTS, "all", "build"])
    add("--tables", type=cli.path, default=manual.RESULTS, help="for the CSV files (default: results)")
    add("--output", type=cli.path, default="runs/study", help="for run folders (default: runs/study)")
    add("--runs", type=cli.count, help="stop after this many")
    launch.add_arguments(parser)


def run(options: argparse.Namespace) -> None:
    if options.part == "build":
        manual.build()
        return
    launch.check(options)
    missing = []
    for part in trials.PARTS if options.part == "all" else [options.part]:
        table, planned = options.tables / f"{part}.csv", trials.PARTS[part]
        frames = frames_in(table)
        lacking = [trial for trial, steps in planned.items() if frames.get(trial, 0) < steps * atari.FRAME_SKIP]
        say(f"{part}: {len(planned) - len(lacking)} of {len(planned)} runs are whole in the table")
        missing += [(trial, planned[trial], table) for trial in lacking]

    jobs, places = [], {}
    on_gpu = bool(options.gpus if options.slurm else hardware.usable_gpus())
    for trial, steps, table in cli.progress(missing[: options.runs]):
        jobs.append(job := job_for(trial, steps, options.output, on_gpu))
        places[job.folder] = trial, job.folder, table
    plan.refuse_edits(jobs, "use a new --output")
    options.tables.mkdir(parents=True, exist_ok=True)

    def record_all() -> None:
        for job in jobs:
            if job.run.is_complete or job.run.has_checkpoint:
                record(*places[job.folder])

    record_all()
    try:
        for job in launch.train(jobs, options):
            record(*places[job.folder])
    finally:  # a run that was stopped may have evaluations too
        record_all()
