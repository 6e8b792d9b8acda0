"""Train scripts x games x seeds x flag values, on this machine or on Slurm.

Run it again to skip complete runs, resume cut ones and retry failed ones. Flags that this command does not know
go to every script. Quote a script with its flags to give it alone some: "nfdrl_atari.py --loss exact".
"""

import argparse
import shlex

from tools.lib import cli, local, plan, progress
from tools.lib.games import GAME_SETS
from utils import InputError
from utils.command import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("scripts", nargs="+", metavar="SCRIPT", help="a training script, or a fork of one")
    add("--games", "--env-id", nargs="+", required=True, help=f"games, or {', '.join(GAME_SETS)}")
    add("--seeds", "--seed", nargs="+", type=cli.whole, default=[1, 2, 3], help="default: 1 2 3")
    add("--vary", nargs="+", action="append", default=[], metavar=("FLAG", "VALUE"), help="such as: n-step 1 3 5")
    add("--output", "--out", "-o", type=cli.path, default="runs/sweep", help="a folder (default: runs/sweep)")
    add("--jobs", type=cli.count, help="runs at once, at most (default: one a core, or 256 on Slurm)")
    add("--allow-edits", action="store_true", help="keep the runs that were trained before the code was edited")
    add("--dry-run", action="store_true", help="only list the runs")
    add("--slurm", action="store_true", help="submit the runs as job arrays, and watch them")
    add("--partition", help="Slurm: default, the cluster's")
    add("--time", type=cli.count, default=720, help="Slurm: minutes before a job saves and requeues (default: 720)")
    add("--memory", type=cli.count, help="Slurm: GB for each job (default: what its replay needs, and 3 more)")
    add("--cpus", type=cli.count, default=4, help="Slurm: for each job (default: 4)")
    add("--gpus", type=cli.whole, default=0, help="Slurm: for each job (default: 0)")
    parser.set_defaults(flags=[])


def run(options: argparse.Namespace) -> None:
    if not options.slurm and (options.partition or options.memory or options.gpus):
        raise InputError("--partition, --memory and --gpus go with --slurm")
    if options.time < 3:
        raise InputError("--time must be 3 minutes or more: a job starts to save 90 seconds before its limit")
    jobs = plan.plan(options.scripts, options.games, options.seeds, options.output, options.flags, options.vary)
    if not options.allow_edits:
        plan.refuse_edits(jobs, "use a new --output, or --allow-edits")
    todo = [job for job in jobs if job.state != "complete"]
    for job in jobs if options.dry_run else []:
        say(f"{job.state:10}  {job.folder.name}  {shlex.join([job.code.script.name, *job.flags])}")
    say(f"{len(jobs)} runs: {len(jobs) - len(todo)} complete, {len(todo)} to do")
    if options.dry_run or not todo:
        return

    if options.slurm:
        from tools.lib import slurm  # it needs submitit

        news = slurm.run(todo, options)
    else:
        news = local.run(todo, options.jobs)
    for _ in progress.completed(jobs, news):
        pass
    say(f"all {len(jobs)} runs are complete in {options.output}")
