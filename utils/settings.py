"""The settings that a run trains with: checked before it starts, and remembered when it goes on."""

from collections.abc import Collection
from dataclasses import fields
from importlib import util
from pathlib import Path
from typing import Any

from . import InputError, atari, flags, video
from .flags import spelled
from .run_folder import Record, RunFolder

# Flags that say where and how fast a run goes, not what it learns. Only these may differ when it is resumed.
OPERATIONAL = {
    "run_dir",
    "resume",
    "checkpoint_seconds",
    "keep_replay",
    "threads",
    "cuda",
    "cuda_graphs",
    "gpu_replay",
    "compile",
    "bf16",
    "track",
    "wandb_project_name",
    "wandb_entity",
    "capture_video",
}


def settle[T](args: T, script: str) -> T:
    """The `Args` to train with. With `resume`, a field that is left at its default takes the run's own value."""
    given: Any = args
    if given.resume:
        defaults = vars(type(args)())
        whole = given.run_dir  # they are a run's own `Args`, so a default among them is meant too
        named = [name for name, value in defaults.items() if whole or getattr(args, name) != value]
        args = resumed(args, named, Path(script).name)
    check(args)
    return args


def resumed[T](args: T, given: Collection[str], script: str) -> T:
    """The `Args` of the run that `args.resume` names, with the `given` fields taken from `args`."""
    new: Any = args
    if new.run_dir and Path(new.run_dir) != Path(new.resume):
        raise InputError("--resume names the run folder: leave out --run-dir")
    config = RunFolder(Path(new.resume).expanduser()).config()
    if config["script"] != script:
        raise InputError(f"{new.resume} is a run of {config['script']}, not of {script}")
    if fault := misfit(type(args), config, given):
        raise InputError(f"{new.resume} {fault}: give a new flag the value that it had, or put an old one back")

    stored, wanted = config["implied"] | config["args"], flags.as_stored(args)
    for name in [name for name in stored if name in given and name in wanted and name not in OPERATIONAL]:
        if name == "env_id":
            allowed = atari.resolve(wanted[name]) == atari.resolve(stored[name])
        elif name == "total_timesteps":
            allowed = wanted[name] >= stored[name]
        else:
            allowed = wanted[name] == stored[name]
        if not allowed:
            raise InputError(f"{spelled(name)} would change the experiment: this run has {stored[name]}")
    changes = {name: value for name, value in vars(args).items() if name in given and name != "env_id"}
    return remembered(type(args), config, **changes | {"run_dir": new.resume})


def remembered[T](kind: type[T], about: Record, **changes: Any) -> T:
    """The `Args` that a run or a model was trained with."""
    stored, defaults = about["implied"] | about["args"], kind()
    values = {}
    for name in (entry.name for entry in fields(kind) if entry.init and entry.name in stored):  # type: ignore[arg-type]
        default = getattr(defaults, name)  # JSON has neither tuples nor paths
        values[name] = type(default)(stored[name]) if isinstance(default, tuple | Path) else stored[name]
    return kind(**values | changes)


def misfit(kind: Any, about: Record, given: Collection[str] = ()) -> str | None:
    """Why a script's `Args` cannot say how a run was trained, if so. A default is no evidence of that."""
    names = [entry.name for entry in fields(kind)]
    for name in names:
        if name not in {*about["args"], *about["implied"], *given, *OPERATIONAL}:
            return f"is older than {spelled(name)}"
    for name, value in about["args"].items():
        if name not in {*names, *OPERATIONAL}:
            return f"was trained with {spelled(name)} {value}, which this script does not have"
    return None


def check(args: Any) -> None:
    """Refuse what cannot work, before anything is written."""
    flags.check_ranges(args)
    flags.as_stored(args)
    atari.protocol_for(args)
    check_size(args)
    if args.learning_starts < args.num_envs:
        raise InputError("--learning-starts must be at least --num-envs")
    if not args.resume and args.total_timesteps < (first_update := args.learning_starts + args.train_frequency):
        raise InputError(
            f"the run would end before its first update, at step {first_update:,}: "
            "raise --total-timesteps or lower --learning-starts"
        )
    if set(args.exp_name) & set("/\\"):
        raise InputError("--exp-name cannot hold a slash: choose the folder with --run-dir")
    if args.track and not util.find_spec("wandb"):
        raise InputError("--track needs Weights & Biases: pip install wandb")
    if args.capture_video and not args.eval_episodes:
        raise InputError("--capture-video needs --eval-episodes 1 or more")
    if args.capture_video:
        video.ffmpeg()


def check_size(args: Any) -> None:
    if args.parameters and args.encoder in ("compact", "nature"):
        raise InputError(f"--encoder {args.encoder} has a fixed size: leave out that flag or --parameters")
