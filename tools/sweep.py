"""Train scripts x games x seeds x flag values, on this machine or on Slurm.

Run it again to skip complete runs, resume cut ones and retry failed ones. Flags that this command does not know
go to every script. Quote a script with its flags to give it alone some: "nfdrl_atari.py --loss exact".
"""

import argparse
import hashlib
import itertools
import json
import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from tools import cli, runs, scores, scripts
from tools.jobs import Job
from utils import InputError, atari, replay

GAME_SETS = {
    "atari5": list(scores.ATARI5),
    "atari5-val": ["BankHeist", "VideoPinball", "Assault", "MsPacman", "YarsRevenge"],
}
PROCESS_BYTES = 1_200_000_000  # a run's memory beside its replay
MAX_RUNS = 10_000


def variants(vary: list[list[str]], defaults: Any) -> list[list[str]]:
    """Each combination of the values of --vary, as flags."""
    axes = []
    for name, *values in vary:
        name = name.replace("_", "-")
        if not values:
            raise InputError(f"--vary {name} needs the values to try")
        if isinstance(getattr(defaults, name.replace("-", "_"), None), bool):
            switches = {"true": f"--{name}", "false": f"--no-{name}"}
            if not all(value.lower() in switches for value in values):
                raise InputError(f"--vary {name} takes true and false")
            axes.append([switches[value.lower()] for value in values])
        else:
            axes.append([f"--{name}={value}" for value in values])
    return [list(flags) for flags in itertools.product(*axes)]


def experiment(args: dict[str, Any]) -> dict[str, Any]:
    """The arguments that decide what a run learns, with the game as a protocol so that its spelling does not count."""
    own = {name: value for name, value in args.items() if name not in runs.OPERATIONAL}
    return own | {"env_id": str(atari.resolve(args["env_id"]))}


def plan(options: argparse.Namespace) -> list[Job]:
    """Every run, checked. A folder's name ends in a digest of its flags, so other settings get other folders."""
    games = [game for name in options.games for game in GAME_SETS.get(name.lower().replace("_", "-"), [name])]
    protocols, kinds, jobs = {game: atari.resolve(game) for game in games}, [], dict[Path, Job]()
    for entry in options.scripts:
        name, own_flags = scripts.split_flags(entry)
        script = scripts.load(name)
        kinds += [(name, script, own_flags + options.flags + flags) for flags in variants(options.vary, script.Args())]
    if len(kinds) * len(games) * len(options.seeds) > MAX_RUNS:
        raise InputError(f"a sweep may have {MAX_RUNS:,} runs at most")
    parsed = [asdict(scripts.parse_flags(script, flags)) for _, script, flags in kinds]
    for seed, game, ((name, script, flags), args) in itertools.product(
        options.seeds, games, zip(kinds, parsed, strict=True)
    ):
        defaults, path = asdict(script.Args()), scripts.find(name)
        if taken := [key for key in ("run_dir", "resume", "seed", "env_id") if args[key] != defaults[key]]:
            raise InputError(f"the sweep sets --{taken[0].replace('_', '-')}: use --output, --seeds and --games")
        wanted = experiment(args | {"env_id": game, "seed": seed})
        changed = {key: value for key, value in wanted.items() if value != defaults[key] or key in ("env_id", "seed")}
        digest = hashlib.sha256(json.dumps([path.name, changed], sort_keys=True).encode()).hexdigest()[:8]
        label = re.sub(r"[^\w.-]", "_", args["exp_name"])[:60]
        folder = options.output.absolute() / f"{protocols[game].game}__{label}__{seed}__{digest}"
        screens = min(args["buffer_size"], replay.most_screens(args["total_timesteps"], args["num_envs"]))
        memory = PROCESS_BYTES + replay.SLOT_BYTES * screens
        job = Job(path, [f"--env-id={game}", f"--seed={seed}", *flags], folder, args["total_timesteps"], memory)
        if jobs.setdefault(folder, job).script != path:
            raise InputError(f"two scripts are named {path.name}: give each its own --exp-name")
        if job.state == "complete":  # an unfinished run is checked by its script
            saved = experiment(runs.read_config(folder)["args"])
            if other := [key for key in saved if saved[key] != wanted.get(key, saved[key])]:
                raise InputError(f"{folder} was run with another default for {other[0]}: use a new --output")
    return list(jobs.values())


def trained_by_other_code(job: Job) -> bool:
    """A run that failed before its first checkpoint has learned nothing, so a mended script may retry it."""
    if job.state != "complete" and not (job.folder / "checkpoint" / "state.pt").exists():
        return False
    return runs.code_versions(job.folder, job.script.name) != [runs.code_digest(job.script)]


def run_here(jobs: list[Job], options: argparse.Namespace) -> Generator[list[Job], None, None]:
    """Run as many at once as the cores and the memory allow, and keep yielding those that have ended."""
    largest, count = max(job.memory for job in jobs), torch.cuda.device_count()
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]
    limits = [options.jobs or cli.cores(), len(jobs), replay.free_memory() // largest]
    if gpus:
        limits.append(count * max(1, torch.cuda.get_device_properties(0).total_memory // largest))
    width = max(1, min(limits))
    waiting, slots = list(jobs), dict[int, tuple[Job, subprocess.Popen[bytes]]]()
    try:
        while waiting or slots:
            for slot in [slot for slot in range(width) if slot not in slots][: len(waiting)]:
                job, env = waiting.pop(0), {"CUDA_VISIBLE_DEVICES": gpus[slot % count]} if gpus else {}
                slots[slot] = job, job.start(min(8, max(1, cli.cores() // width)), env)
            time.sleep(0.5)
            yield [slots.pop(slot)[0] for slot, (_, process) in list(slots.items()) if process.poll() is not None]
    finally:
        for _, process in slots.values():
            process.terminate()  # each saves a checkpoint first
        for _, process in slots.values():
            process.wait()


def steps_done(job: Job) -> int:
    if job.state != "unfinished" or not (metrics := job.folder / "metrics.jsonl").exists():
        return job.steps * (job.state == "complete")
    with metrics.open("rb") as file:
        file.seek(max(0, metrics.stat().st_size - 400))
        return max(map(int, re.findall(rb'"step": (\d+),', file.read())), default=0)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("scripts", nargs="+", metavar="SCRIPT", help="a training script, or a fork of one")
    add("--games", "--env-id", nargs="+", required=True, help=f"games, or the sets {' and '.join(GAME_SETS)}")
    add("--seeds", "--seed", nargs="+", type=cli.whole, default=[1, 2, 3], help="default: 1 2 3")
    add("--vary", nargs="+", action="append", default=[], metavar=("FLAG", "VALUE"), help="such as: n-step 1 3 5")
    add("--output", "--out", "-o", type=cli.path, default="runs/sweep", help="a folder (default: runs/sweep)")
    add("--jobs", type=cli.count, help="runs at once, at most (default: one a core, or 256 on Slurm)")
    add("--allow-edits", action="store_true", help="keep the runs that a script trained before it was edited")
    add("--dry-run", action="store_true", help="only list the runs")
    add = parser.add_argument_group("Slurm").add_argument
    add("--slurm", action="store_true", help="submit the runs as a job array, and watch it")
    add("--partition", help="default: the cluster's")
    add("--time", type=cli.count, default=720, help="minutes before a job saves and requeues (default: 720)")
    add("--memory", type=cli.count, help="GB for each job (default: what its replay needs, and 3 more)")
    add("--cpus", type=cli.count, default=4, help="for each job (default: 4)")
    add("--gpus", type=cli.whole, default=0, help="for each job (default: 0)")
    parser.set_defaults(flags=[])


def run(options: argparse.Namespace) -> None:
    if not options.slurm and (options.partition or options.memory or options.gpus):
        raise InputError("--partition, --memory and --gpus go with --slurm")
    if options.time < 3:
        raise InputError("--time must be 3 minutes or more: a job starts to save 90 seconds before its limit")
    jobs = plan(options)
    if not options.allow_edits and (old := next(filter(trained_by_other_code, jobs), None)):
        raise InputError(f"{old.folder} was trained by another {old.script.name}: use a new --output, or --allow-edits")
    todo = [job for job in jobs if job.state != "complete"]
    for job in jobs if options.dry_run else []:
        print(f"{job.state:10}  {job.folder.name}  {shlex.join([job.script.name, *job.flags])}")
    print(f"{len(jobs)} runs: {len(jobs) - len(todo)} complete, {len(todo)} to do", flush=True)
    if options.dry_run or not todo:
        return

    todo[0].log.parent.mkdir(parents=True, exist_ok=True)
    if options.slurm:
        from tools import slurm
    runner, ended = slurm.run if options.slurm else run_here, len(jobs) - len(todo)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    total, initial = sum(job.steps for job in jobs), sum(map(steps_done, jobs))
    try:
        with closing(runner(todo, options)) as news, tqdm(None, None, total, initial=initial, disable=None) as bar:
            for just_ended in news:
                bar.update(sum(map(steps_done, jobs)) - bar.n)
                for job in just_ended:
                    ended += 1
                    outcome = "complete" if job.state == "complete" else f"failed: {job.last_words()}"
                    bar.write(f"[{ended}/{len(jobs)}] {job.folder.name} {outcome}")
    finally:
        signal.signal(signal.SIGTERM, previous)
    if failed := [job for job in jobs if job.state != "complete"]:
        raise InputError(f"{len(failed)} of {len(jobs)} runs failed: their logs are in {failed[0].log.parent}")
    print(f"all {len(jobs)} runs are complete in {options.output}")
