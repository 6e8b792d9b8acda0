"""From a grid of scripts, games, seeds and flag values to the runs of a sweep, each checked and given a folder."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tools.lib import scripts
from tools.lib.code import Code
from tools.lib.games import expand
from tools.lib.jobs import Job
from utils import InputError, atari, flags, replay, settings
from utils.run_folder import code_digest

MAX_RUNS = 10_000
SET_BY_THE_SWEEP = {"run_dir": "--output", "resume": "--output", "seed": "--seeds", "env_id": "--games"}


@dataclass
class Variant:
    """A script with all its flags, before it has a game and a seed."""

    code: Code
    words: list[str]
    args: dict[str, Any]
    defaults: dict[str, Any]


def plan(
    entries: Sequence[str],
    games: Sequence[str],
    seeds: Sequence[int],
    output: Path,
    common: Sequence[str] = (),
    vary: Sequence[Sequence[str]] = (),
) -> list[Job]:
    """Every run. A folder's name ends in a digest of its flags, so other settings get other folders."""
    protocols = {game: atari.resolve(game) for game in expand(games)}
    if len(entries) * len(protocols) * len(seeds) * math.prod(len(axis) - 1 for axis in vary) > MAX_RUNS:
        raise InputError(f"a sweep may have {MAX_RUNS:,} runs at most")
    if max(seeds) >= 2**63:
        raise InputError(f"--seeds must be under 2**63, not {max(seeds)}")
    variants = [variant for entry in entries for variant in variants_of(entry, list(common), vary, protocols)]
    # A flag such as --bf16 names no other experiment, unless it is what this sweep compares.
    ignored = {name for name in settings.OPERATIONAL if len({str(each.args.get(name)) for each in variants}) == 1}

    jobs: dict[Path, Job] = {}
    for seed, game, variant in itertools.product(seeds, protocols, variants):
        args, script = variant.args, variant.code.script
        changed = {name: value for name, value in args.items() if value != variant.defaults[name]}
        changed = {name: changed[name] for name in changed.keys() - ignored}
        identity = [script.name, changed | {"env_id": str(protocols[game]), "seed": seed}]
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]
        label = re.sub(r"[^\w.-]", "_", args["exp_name"])[:60]
        folder = output.absolute() / f"{protocols[game].game}__{label}__{seed}__{digest}"
        screens = min(args["buffer_size"], replay.most_screens(args["total_timesteps"], args["num_envs"]))
        words = [f"--env-id={game}", f"--seed={seed}", *variant.words]
        job = Job(variant.code, words, folder, args["total_timesteps"], replay.SLOT_BYTES * screens, args["cuda"])
        if jobs.setdefault(folder, job).code.script != script:
            raise InputError(f"two scripts are named {script.name}: give each its own --exp-name")
    return list(jobs.values())


def variants_of(entry: str, common: list[str], vary: Sequence[Sequence[str]], games: Collection[str]) -> list[Variant]:
    name, own = scripts.split_flags(entry)
    script, code = scripts.load(name), Code(scripts.find(name))
    defaults = flags.as_stored(script.Args())
    axes = [flags_for(axis, defaults) for axis in vary]
    variants = []
    for varied in itertools.product(*axes):
        words = [*own, *common, *varied]
        for taken in flags.named_in(words) & SET_BY_THE_SWEEP.keys():
            raise InputError(f"the sweep sets {flags.spelled(taken)}: use {SET_BY_THE_SWEEP[taken]}")
        args = scripts.parse_flags(script, words)
        values = flags.as_stored(args)
        for other, value in flags.as_stored(scripts.parse_flags(script, [*varied[::-1], *common, *own])).items():
            if value != values[other]:  # the order of the flags would decide
                raise InputError(f"{flags.spelled(other)} is given as both {value} and {values[other]} for {name}")
        settings.check(replace(args, track=False, capture_video=False))  # those need what only the nodes may have
        if args.parameters:  # the game with the most actions leaves the least for the encoder
            protocols = (atari.protocol_for(replace(args, env_id=game)) for game in games)
            script.make_agent(args, max(len(atari.action_names(protocol)) for protocol in protocols))
        variants.append(Variant(code, words, values, defaults))
    return variants


def flags_for(axis: Sequence[str], defaults: dict[str, Any]) -> list[str]:
    """A flag for each value of one --vary."""
    name, *values = axis
    if not values:
        raise InputError(f"--vary {name} needs the values to try")
    if not isinstance(defaults.get(name.replace("-", "_")), bool):
        return [f"{flags.spelled(name)}={value}" for value in values]
    return flags.with_plain_switches([f"--{name}={value}" for value in values], {name.replace("-", "_")})


def refuse_edits(jobs: list[Job], advice: str) -> None:
    """Old results must not pass for new ones. A run that never saved has learned nothing, so any code may retry it."""
    for job in jobs:
        if job.run.is_complete or job.run.has_checkpoint:
            script = job.code.script
            if job.run.code_versions(script.name) != [code_digest(script)]:
                raise InputError(f"{job.folder} was trained by another {script.name}: {advice}")
            if job.code_versions() - {job.code.digest}:
                raise InputError(f"{job.folder} was trained before an edit of what {script.name} imports: {advice}")
