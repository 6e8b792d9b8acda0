"""Where runs train: on this machine or on Slurm."""

import argparse
from collections.abc import Iterator

from tools.lib import cli, local, progress
from tools.lib.jobs import Job
from utils import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--jobs", type=cli.count, help="runs at once, at most (default: one a core, or 256 on Slurm)")
    add("--slurm", action="store_true", help="submit the runs as job arrays, and watch them")
    add("--partition", help="Slurm: default, the cluster's")
    add("--time", type=cli.count, default=720, help="Slurm: minutes before a job saves and requeues (default: 720)")
    add("--memory", type=cli.count, help="Slurm: GB for each job (default: what its replay needs, and 3 more)")
    add("--cpus", type=cli.count, default=4, help="Slurm: for each job (default: 4)")
    add("--gpus", type=cli.whole, default=0, help="Slurm: for each job (default: 0)")


def check(options: argparse.Namespace) -> None:
    if not options.slurm and (options.partition or options.memory or options.gpus):
        raise InputError("--partition, --memory and --gpus go with --slurm")
    if options.time < 3:
        raise InputError("--time must be 3 minutes or more: a job starts to save 90 seconds before its limit")


def train(jobs: list[Job], options: argparse.Namespace) -> Iterator[Job]:
    """Those that are not complete yet, each as it completes."""
    if not (todo := [job for job in jobs if job.state != "complete"]):
        return iter([])
    if options.slurm:
        from tools.lib import slurm  # it needs submitit

        return progress.completed(jobs, slurm.run(todo, options))
    return progress.completed(jobs, local.run(todo, options.jobs))
