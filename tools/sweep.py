"""Train scripts x games x seeds x flag values, on this machine or on Slurm.

Run it again to skip complete runs, resume cut ones and retry failed ones. Flags that this command does not know
go to every script. Quote a script with its flags to give it alone some: "nfdrl_atari.py --loss exact".
"""

import argparse
import shlex

from tools.lib import cli, launch, plan
from tools.lib.games import GAME_SETS
from utils.command import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("scripts", nargs="+", metavar="SCRIPT", help="a training script, or a fork of one")
    add("--games", "--env-id", nargs="+", required=True, help=f"games, or {', '.join(GAME_SETS)}")
    add("--seeds", "--seed", nargs="+", type=cli.whole, default=[1, 2, 3], help="default: 1 2 3")
    add("--vary", nargs="+", action="append", default=[], metavar=("FLAG", "VALUE"), help="such as: n-step 1 3 5")
    add("--output", "--out", "-o", type=cli.path, default="runs/sweep", help="a folder (default: runs/sweep)")
    add("--allow-edits", action="store_true", help="keep the runs that were trained before the code was edited")
    add("--dry-run", action="store_true", help="only list the runs")
    launch.add_arguments(parser)
    parser.set_defaults(flags=[])


def run(options: argparse.Namespace) -> None:
    launch.check(options)
    jobs = plan.plan(options.scripts, options.games, options.seeds, options.output, options.flags, options.vary)
    if not options.allow_edits:
        plan.refuse_edits(jobs, "use a new --output, or --allow-edits")
    todo = [job for job in jobs if job.state != "complete"]
    for job in jobs if options.dry_run else []:
        say(f"{job.state:10}  {job.folder.name}  {shlex.join([job.code.script.name, *job.flags])}")
    say(f"{len(jobs)} runs: {len(jobs) - len(todo)} complete, {len(todo)} to do")
    if options.dry_run or not todo:
        return
    for _ in launch.train(jobs, options):
        pass
    say(f"all {len(jobs)} runs are complete in {options.output}")
