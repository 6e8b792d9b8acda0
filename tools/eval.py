"""Play whole games with a trained agent, under the protocol that it was trained with."""

import argparse
import json
import math
from typing import Any

import numpy as np
import torch

from tools import cli, runs, scores
from utils import atari

LEVELS = [0.1, 0.25, 0.5, 0.75, 0.9]
STATES_PER_GAME = 200  # for the calibration, evenly spaced


def play(agent: Any, args: Any, protocol: atari.Protocol, episodes: int) -> list[atari.Playthrough]:
    def policy(obs: np.ndarray) -> np.ndarray:
        return agent.q_values(torch.from_numpy(obs)).argmax(1).numpy()

    return atari.play(policy, protocol, episodes, args.seed, args.eval_epsilon)


def discounted_returns(rewards: list[float], terminals: list[bool], gamma: float) -> np.ndarray:
    """From each step of a game. NaN where the frame cap hides over 1% of the discounted future."""
    returns, total, hidden = np.empty(len(rewards)), 0.0, 1.0
    for t in reversed(range(len(rewards))):
        discount = 0.0 if terminals[t] else gamma
        total, hidden = rewards[t] + discount * total, discount * hidden
        returns[t] = total if hidden <= 0.01 else math.nan
    return returns


def under_quantiles(agent: Any, args: Any, protocol: atari.Protocol, game: atari.Playthrough) -> list[np.ndarray]:
    """For a game's states, whether the return as the agent learns it (clipped, discounted) fell under each quantile."""
    stride, seen, rewards, terminals = math.ceil(len(game.actions) / STATES_PER_GAME), {}, [], []
    for t, (obs, step) in enumerate(atari.retrace(protocol, game)):
        if t % stride == 0:
            seen[t] = torch.from_numpy(obs[None])
        rewards.append(step.rewards[0])
        terminals.append(step.terminated[0] or (step.life_lost[0] and args.terminal_on_life_loss))
    returns, rows = discounted_returns(rewards, terminals, args.gamma), []
    for t in (t for t in seen if not math.isnan(returns[t])):
        values, weights = (x[0, game.actions[t]].numpy() for x in agent.return_distribution(seen[t]))
        rows.append(returns[t] <= np.quantile(values, LEVELS, weights=weights, method="inverted_cdf") + 1e-6)
    return rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    runs.add_model_arguments(parser)
    parser.add_argument("--episodes", type=cli.count, default=10, help="games to play (default: 10)")
    parser.add_argument("--json", action="store_true", help="print only a JSON object")


def run(options: argparse.Namespace) -> None:
    agent, args, protocol = runs.load_agent(options)
    games = play(agent, args, protocol, options.episodes)
    returns, capped = [game.score for game in games], [game.truncated for game in games]
    if options.json:
        print(json.dumps({"game": protocol.game, "returns": returns, "capped": capped}))
        return
    mean, margin = float(np.mean(returns)), scores.mean_interval(returns)
    human = scores.normalise(protocol.game, mean)
    print(protocol)
    print(f"mean score        {mean:,.1f}" + ("" if math.isnan(margin) else f" ± {margin:,.1f} (95% interval)"))
    print(f"human-normalised  {'no baseline for this game' if math.isnan(human) else f'{human:.1%}'}")
    print(f"at the frame cap  {sum(capped)} of {len(games)} games")
    if rows := [row for game in games for row in under_quantiles(agent, args, protocol, game)]:
        print(f"\nCalibration over {len(rows):,} states: the two rows agree if the distributions are right.")
        print("predicted quantile     " + "".join(f"{level:6.0%}" for level in LEVELS))
        print("returns at or under it " + "".join(f"{share:6.0%}" for share in np.mean(rows, 0)))
    else:
        print("\nNo calibration: the frame cap came before any return was known.")
