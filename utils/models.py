"""An agent as a saved model: its size, its games, and the outputs by which its code is recognised."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import InputError, atari, calibration
from .replay import channels_last
from .run_folder import Record, RunFolder, open_model

# Of each output's largest value. A distribution may be drawn with more points or fewer, and still be the same.
TOLERANCE = {"q_values": 1e-3, "mean": 0.02, "spread": 0.02}


def sizes(agent: Any) -> dict[str, int]:
    encoder = sum(p.numel() for p in agent.encoder.parameters())
    total = sum(p.numel() for p in agent.parameters())
    return {"encoder": encoder, "head": total - encoder, "total": total}


def as_loaded(network: nn.Module, weights: dict[str, Tensor]) -> Any:
    """A copy with these weights, as a tool would load it: on the CPU, in float32 and in evaluation mode."""
    agent: Any = copy.deepcopy(network).cpu().eval().requires_grad_(False)
    agent.load_state_dict(weights)
    agent.encoder.bf16 = False
    return agent


@contextmanager
def repeatable(seed: int) -> Iterator[None]:
    """An agent that samples as it acts does so alike each time, and takes nothing from training's random numbers."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(seed))
        yield


def play(
    agent: Any, protocol: atari.Protocol, episodes: int, args: Any, keep: int, stop: Callable[[], bool] = lambda: False
) -> list[atari.Playthrough]:
    def policy(obs: np.ndarray) -> np.ndarray:
        if stop():
            raise KeyboardInterrupt
        return agent.q_values(channels_last(torch.from_numpy(obs))).argmax(1).numpy()

    with repeatable(args.seed):
        return atari.play(policy, protocol, episodes, args.seed, args.eval_epsilon, keep)


def evaluate(
    agent: Any,
    protocol: atari.Protocol,
    episodes: int,
    args: Any,
    feedback: calibration.Feedback,
    stop: Callable[[], bool] = lambda: False,
) -> tuple[list[atari.Playthrough], Record]:
    """The games, and their record. A run and the `eval` command both call this, so they agree."""
    games = play(agent, protocol, episodes, args, calibration.states_to_keep(episodes), stop)
    with repeatable(args.seed):
        fit = calibration.measure(agent, games, feedback, args)
    return games, {
        "returns": [game.score for game in games],
        "capped": [game.truncated for game in games],
        "calibration": fit,
    }


def fixed_screens() -> Tensor:
    """Blocks of four sizes, on black. Stored models rely on these very bytes, and RandomState's never change."""
    rng, stacks = np.random.RandomState(0), []
    for side in 2, 4, 7, 12:
        shape = 4, 84 // side, 84 // side
        blocks = rng.random_sample(shape) * 256 * (rng.random_sample(shape) < 0.2)
        stacks.append(blocks.repeat(side, 1).repeat(side, 2).astype(np.uint8))
    return torch.from_numpy(np.stack(stacks))


def outputs(agent: Any) -> dict[str, Tensor]:
    """What the agent computes on the fixed screens, for each action."""
    with repeatable(0):
        found = {"q_values": agent.q_values(fixed_screens())}
        if hasattr(agent, "return_distribution"):
            values, weights = agent.return_distribution(fixed_screens())
            found["mean"] = (weights * values).sum(-1)
            found["spread"] = (weights * (values - found["mean"][..., None]).abs()).sum(-1)
    return {name: output.clone() for name, output in found.items()}


def computes_the_same(agent: Any, stored: dict[str, Tensor]) -> bool:
    now = outputs(agent)
    for name in stored.keys() & now.keys():
        scale = stored[name].abs().max() + (stored["spread"].max() if name == "mean" else 0)
        if now[name].shape != stored[name].shape:
            return False
        if not torch.allclose(now[name], stored[name], rtol=0, atol=float(TOLERANCE[name] * scale + 1e-5)):
            return False
    return True


def record(agent: Any, about: Record, step: int) -> Record:
    """The content of a model file, for an agent from `as_loaded`."""
    return about | {"step": step, "weights": dict(agent.state_dict()), "outputs": outputs(agent)}


def start_from(agent: nn.Module, args: Any) -> None:
    """Give a new run's agent the weights of `--init-from`. A run that has saved has its own."""
    if args.resume and RunFolder(Path(args.resume).expanduser()).has_checkpoint:
        return
    model = open_model(Path(args.init_from).expanduser())
    try:
        agent.load_state_dict(model["weights"])
    except RuntimeError as error:
        raise InputError(
            f"the weights in {args.init_from} do not fit this agent: they are of {model['script']}, "
            f"with {model['num_actions']} actions and {model['parameters']['total']:,} parameters"
        ) from error
