"""A trained agent, rebuilt by its script. A run folder's own Python runs only if the user names it."""

import argparse
import shlex
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from tools.lib import cli, scripts
from utils import InputError, atari, flags, models, settings
from utils.run_folder import Record, RunFolder, open_model, protocol_of


class Trained(NamedTuple):
    agent: Any
    args: Any
    protocol: atari.Protocol
    script: ModuleType
    step: int  # at which the weights were saved

    @property
    def units(self) -> str:
        return "in clipped rewards" if self.args.clip_rewards else "in points"

    def describe(self) -> str:
        unfinished = f", of an unfinished {self.args.total_timesteps:,}" * (self.step < self.args.total_timesteps)
        return f"the weights of step {self.step:,}{unfinished}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=cli.path, metavar="RUN_OR_MODEL", help="a run folder, finished or not, or a model")
    parser.add_argument("--script", help="the fork that trained it, unless that lies beside the three scripts")
    parser.add_argument("--seed", type=cli.whole, help="of the games (default: those of the run's own evaluation)")
    parser.add_argument("--cvar-alpha", type=float, help="act on this lowest part of the returns (default: as trained)")


def from_options(options: argparse.Namespace) -> Trained:
    given = {name: value for name in ("seed", "cvar_alpha") if (value := getattr(options, name)) is not None}
    return load(options.run, options.script, given)


def load(path: Path, script_name: str | None, changes: dict[str, Any]) -> Trained:
    model = open_model(path)
    if not script_name:
        beside = scripts.ROOT / Path(model["script"]).name
        if not beside.is_file():
            raise InputError(f"{path} was trained by {beside.name}: if you trust that script, name it with --script")
        script_name = str(beside)
    script, name = scripts.load(script_name), Path(script_name).name
    args = settings.remembered(script.Args, model)
    changed = replace(args, **changes)
    flags.check_ranges(changed)

    def build(args: Any) -> Any:
        with models.repeatable(0):
            agent = script.make_agent(args, model["num_actions"])
        try:
            return models.as_loaded(agent, model["weights"])
        except RuntimeError as error:
            raise refusal(f"the weights in {path} do not fit the agent of {name}") from error

    def refusal(fault: str) -> InputError:
        if cause := settings.misfit(script.Args, model):
            fault += f", and the run {cause}"
        return InputError(f"{fault}: {way_back(path, model)}")

    agent = build(args)
    if "outputs" not in model and settings.misfit(script.Args, model):
        raise refusal(f"{path} has no stored outputs to check {name} against")
    if not models.computes_the_same(agent, model.get("outputs", {})):
        raise refusal(f"{name} does not compute what {path} did when it was trained")
    step = model.get("step", args.total_timesteps)
    return Trained(build(changed) if changes else agent, changed, protocol_of(model), script, step)


def way_back(path: Path, model: Record) -> str:
    """How to use the code that trained it."""
    copies = RunFolder(path.parent if path.is_file() else path).script_copies(model["script"])
    if model["format"] == 1:
        return "paste the algorithm that trained it into a new copy of a script, and name that with --script"
    if not copies:
        return f"name the {Path(model['script']).name} of its run folder with --script"
    return f"if you trust the code that trained it, add --script {shlex.quote(str(copies[-1]))}"
