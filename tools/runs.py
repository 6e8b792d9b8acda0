"""Reading run folders and models. Nothing here runs code from a run folder."""

import argparse
import ast
import hashlib
import json
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from tools import cli, scripts
from utils import InputError, atari
from utils.replay import load_tensors

FORMAT = 1
# Arguments that say where and how fast a run goes, not what it learns.
OPERATIONAL = {"run_dir", "resume", "checkpoint_seconds", "threads", "cuda", "cuda_graphs", "bf16", "track"}
OPERATIONAL |= {"wandb_project_name", "wandb_entity", "capture_video"}
NUMBER = int, float
CONFIG = {"format": int, "script": str, "args": dict, "protocol": dict}
RESULT = {"game": str, "seed": int, "frames": int, "wall_seconds": NUMBER, "parameters": dict}
RESULT |= {"train_return": (*NUMBER, type(None)), "eval_returns": list, "eval_capped": list}
GAME = {"frames": int, "seconds": NUMBER, "return": NUMBER, "truncated": bool}


def checked(content: Any, shape: dict[str, Any], path: Path) -> dict[str, Any]:
    if isinstance(content, dict) and isinstance(content.get("format"), int) and content["format"] > FORMAT:
        raise InputError(f"{path} has format {content['format']}, newer than this version's {FORMAT}")
    for key, kind in shape.items():
        if not isinstance(content, dict) or key not in content or not isinstance(content[key], kind):
            raise InputError(f"{path} is damaged: it has no valid {key!r}")
    return content


def read_json(path: Path, shape: dict[str, Any]) -> dict[str, Any]:
    try:
        return checked(json.loads(path.read_bytes()), shape, path)
    except (FileNotFoundError, ValueError) as error:
        raise InputError(f"{path} is missing or damaged") from error


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").exists():
        raise InputError(f"{folder} {'holds no run: it has no config.json' if folder.exists() else 'does not exist'}")
    return read_json(folder / "config.json", CONFIG)


def is_complete(folder: Path) -> bool:
    return (folder / "result.json").exists()


def protocol_of(about: dict[str, Any], path: Path) -> atari.Protocol:
    shape = {"game": str, "sticky_actions": NUMBER, "noop_max": int, "max_frames": int}
    stored = checked(about["protocol"], shape, path)
    return atari.Protocol(atari.resolve(stored["game"]).game, *(stored[key] for key in list(shape)[1:]))


@dataclass
class Run:
    folder: Path
    config: dict[str, Any]
    protocol: atari.Protocol
    result: dict[str, Any]
    games: list[dict[str, Any]]
    code: str  # a digest of each version of the script that trained it


def code_digest(script: Path) -> str:
    """Blind to comments and layout."""
    try:
        code = ast.unparse(ast.parse(script.read_bytes()))
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{script} is damaged") from error
    return hashlib.sha256(code.encode()).hexdigest()[:6]


def code_versions(folder: Path, script: str) -> list[str]:
    """The digests of the code that trained a run, in order. An edit before a resume adds one."""
    named = re.compile(rf"{re.escape(Path(script).stem)}(?:\.(\d+))?\.py")
    copies = sorted((int(found[1] or 0), path) for path in folder.glob("*.py") if (found := named.fullmatch(path.name)))
    return list(dict.fromkeys(code_digest(path) for _, path in copies))


def read_run(folder: Path) -> Run:
    config = read_config(folder)
    if not is_complete(folder):
        raise InputError(f"{folder} is unfinished: carry on with {config['script']} --resume")
    result, metrics = read_json(folder / "result.json", RESULT), folder / "metrics.jsonl"
    checked(result["parameters"], {"encoder": int, "head": int, "total": int}, folder / "result.json")
    returns = result["eval_returns"]
    if len(returns) != len(result["eval_capped"]) or not all(isinstance(score, NUMBER) for score in returns):
        raise InputError(f"{folder / 'result.json'} is damaged: it has no valid 'eval_returns'")
    try:
        lines = [line for line in metrics.read_bytes().splitlines() if line.strip()]
        games = [checked(json.loads(line), GAME, metrics) for line in lines]
    except (FileNotFoundError, ValueError) as error:
        raise InputError(f"{metrics} is missing or damaged") from error
    code = "+".join(code_versions(folder, config["script"]))
    return Run(folder, config, protocol_of(config, folder / "config.json"), result, games, code)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=cli.path, metavar="RUN_OR_MODEL", help="a run folder, or a model.pt")
    parser.add_argument("--script", help="the fork that trained it, unless that lies beside the three scripts")
    parser.add_argument("--seed", type=cli.whole, help="of the games (default: those of the run's own evaluation)")
    parser.add_argument("--cvar-alpha", type=float, help="act on this lowest part of the returns (default: as trained)")


def load_agent(options: argparse.Namespace) -> tuple[Any, Any, atari.Protocol]:
    """The trained agent, its `Args` and its protocol."""
    path = options.run
    if not path.is_file():
        config = read_config(path)
        if not is_complete(path) and not (path / "model.pt").exists():
            raise InputError(f"{path} is unfinished: carry on with {config['script']} --resume")
        path /= "model.pt"
    model = checked(load_tensors(path), CONFIG | {"num_actions": int, "weights": dict}, path)
    beside = scripts.ROOT / Path(model["script"]).name
    if not options.script and not beside.is_file():
        raise InputError(f"{path} was trained by {beside.name}: if you trust that script, name it with --script")
    script = scripts.load(options.script or str(beside))
    given = {name: value for name in ("seed", "cvar_alpha") if (value := getattr(options, name)) is not None}
    known = {field.name for field in fields(script.Args)}
    args = script.Args(**{name: value for name, value in model["args"].items() if name in known} | given)
    script.check_ranges(args)
    agent = scripts.build_agent(script, args, model["num_actions"])
    try:
        agent.load_state_dict(model["weights"])
    except RuntimeError as error:
        raise InputError(f"the weights in {path} do not fit the agent of {options.script or beside.name}") from error
    return agent.eval().requires_grad_(False), args, protocol_of(model, path)
