"""How well an agent's predicted return distributions fit the returns that followed."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from . import atari

LEVELS = [0.1, 0.25, 0.5, 0.75, 0.9]
BLUR = 0.05  # of a typical reward: returns this close count as ties
Feedback = Callable[[atari.Step, Any], tuple[np.ndarray, np.ndarray]]  # a script's: its rewards and its terminals


def states_to_keep(episodes: int) -> int:
    """Of each game. Neighbouring states share most of their future, so more would add little."""
    return max(2, min(100, 4000 // max(1, episodes)))


def discounted_returns(rewards: np.ndarray, terminals: np.ndarray, gamma: float) -> np.ndarray:
    """From each step of a game. NaN where the frame cap hides over 1% of the discounted future."""
    returns, total, hidden = np.empty(len(rewards)), 0.0, 1.0
    for t in reversed(range(len(rewards))):
        discount = 0.0 if terminals[t] else gamma
        total = float(rewards[t]) + discount * total
        hidden *= discount
        returns[t] = total if hidden <= 0.01 else math.nan
    return returns


def under_quantiles(values: np.ndarray, weights: np.ndarray, outcome: float, blur: float) -> np.ndarray:
    """For each of LEVELS, the chance that the outcome lies under that quantile once both get the same Gaussian noise.

    Many returns are exactly 0. Counted as under or as over, such a tie would make a true distribution look wrong.
    With the noise there are no ties, and a true distribution stays true.
    """
    noise = torch.special.ndtri((torch.arange(100, dtype=torch.float64) + 0.5) / 100)
    ranks = torch.special.ndtr(noise[:, None] + torch.from_numpy((outcome - values) / blur)).numpy() @ weights
    return (ranks[:, None] < LEVELS).mean(0)


def crps(values: np.ndarray, weights: np.ndarray, outcome: float) -> float:
    """The continuous ranked probability score, E|X − y| − E|X − X′|/2. The true distribution has the lowest mean."""
    order = values.argsort()
    below = weights[order].cumsum()[:-1]
    return float(weights @ np.abs(values - outcome) - (below * (1 - below)) @ np.diff(values[order]))


def measure(agent: Any, games: list[atari.Playthrough], feedback: Feedback, args: Any) -> dict[str, Any] | None:
    """Over the states that the games kept, against the return as the agent learns it. None if no return is known."""
    if not games or not hasattr(agent, "return_distribution"):
        return None
    learned = [feedback(game.outcomes, args) for game in games]
    paid = np.concatenate([rewards[rewards != 0] for rewards, _ in learned])
    blur = BLUR * float(np.median(np.abs(paid))) if len(paid) else BLUR
    under, scores, means, spans = [], [], [], []
    for game, (rewards, terminals) in zip(games, learned, strict=True):
        returns = discounted_returns(rewards, terminals, args.gamma)
        for t, obs in game.seen.items():
            if not math.isnan(returns[t]):
                predicted = agent.return_distribution(torch.from_numpy(obs[None]))
                values, weights = (x[0, game.actions[t]].double().numpy() for x in predicted)
                under.append(under_quantiles(values, weights, returns[t], blur))
                scores.append(crps(values, weights, returns[t]))
                means.append([weights @ values, returns[t]])
                spans.append(len(returns) / len(game.seen))  # or short games, with their low returns, would count more
    if not scores:
        return None
    predicted_mean, realised_mean = np.average(means, 0, spans).tolist()
    return {
        "states": len(scores),
        "levels": LEVELS,
        "under": np.average(under, 0, spans).round(4).tolist(),
        "crps": float(np.average(scores, weights=spans)),
        "predicted_mean": predicted_mean,
        "realised_mean": realised_mean,
    }
