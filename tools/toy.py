"""Train a script's own head and loss on small problems whose return distribution is known.

Flags that this command does not know go to every script. Quote a script with its flags to give it alone some:
"nfdrl_atari.py --loss exact".
"""

import argparse
import copy
import json
import shlex
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import wasserstein_distance
from torch import nn

from tools.lib import cli, problems, scripts
from tools.lib.problems import Problem
from tools.lib.toy_tables import LEVELS, draw, outside_atoms, table
from utils import InputError, hardware
from utils.replay import Batch

FEATURES, BATCH_SIZE, LEARNING_RATE, TARGET_PERIOD = 64, 64, 2e-3, 4
EPISODES = 400_000  # simulated for the true distribution


class Table(nn.Sequential):
    """Features for each state, in place of an encoder."""

    num_features = FEATURES

    def __init__(self, num_states: int) -> None:
        super().__init__(nn.Embedding(num_states, FEATURES), nn.ReLU())


def batches(problem: Problem, rng: np.random.Generator) -> Iterator[Batch]:
    """Transitions from all reachable states and actions alike.

    Outcomes are drawn at golden-ratio steps, which keeps their frequencies close to the true ones. What error
    remains is then the method's own, not the luck of the draw.
    """
    odds = np.zeros_like(problem.probabilities)
    odds[problem.reachable()] = problem.probabilities[problem.reachable()]
    cumulative, offset = odds.cumsum() / odds.sum(), rng.random()
    while True:
        offset = (offset + (5**0.5 - 1) / 2) % 1
        draws = (np.arange(BATCH_SIZE) + offset) / BATCH_SIZE
        cell = np.unravel_index(np.searchsorted(cumulative, draws * cumulative[-1], side="right"), odds.shape)
        rewards = problem.rewards[cell] + problem.reward_stds[cell] * rng.standard_normal(BATCH_SIZE)
        yield Batch(
            obs=torch.tensor(cell[0]),
            actions=torch.tensor(cell[1]),
            rewards=torch.tensor(rewards, dtype=torch.float32),
            discounts=torch.tensor(problem.discounts[cell], dtype=torch.float32),
            next_obs=torch.tensor(problem.next_states[cell]),
            ids=torch.tensor(np.ravel_multi_index(cell, odds.shape)),
        )


def fit(script: str, flags: list[str], problem: Problem, seed: int, updates: int) -> Any:
    """The script's agent, with a table of features in place of its encoder, trained on the problem."""
    module = scripts.load(script)
    torch.manual_seed(seed)
    num_states, num_actions, _ = problem.rewards.shape
    args = scripts.parse_flags(module, ["--no-clip-rewards", *flags])  # a problem's rewards are not clipped
    agent = module.make_agent(args, num_actions, Table(num_states))
    target = copy.deepcopy(agent).requires_grad_(False).eval()
    pairs = list(zip(target.state_dict().values(), agent.state_dict().values(), strict=True))
    optimizer = torch.optim.Adam(agent.parameters(), fused=True)
    for update, batch in zip(range(updates), batches(problem, np.random.default_rng(seed)), strict=False):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 + np.cos(np.pi * update / updates)) / 2
        optimizer.zero_grad()
        agent.loss(batch, target).mean().backward()
        optimizer.step()
        if (update + 1) % TARGET_PERIOD == 0:
            for old, new in pairs:
                old.copy_(new)
    return agent.eval()


@torch.no_grad()
def score(agent: Any, problem: Problem) -> dict[str, Any]:
    """The greedy action's distribution at the start, against the returns of that action and then the best policy.

    With several start states each error is a mean over them, and the quantiles are those of their mixture.
    """
    best_q = problem.q_values()
    q = agent.q_values(torch.arange(len(best_q))).numpy()
    policy = q.argmax(1)
    starts = np.flatnonzero(problem.starts)
    odds, first = problem.starts[starts], policy[starts]
    predicted = agent.return_distribution(torch.from_numpy(starts))
    values, weights = (x[np.arange(len(starts)), first].double().numpy() for x in predicted)  # (starts, n)
    if not (np.isfinite(values).all() and np.isfinite(weights).all()):
        raise InputError("training diverged: the learned distribution is not finite")

    # Actions can tie in value and differ in distribution. Where the agent's choice is among the best, follow it.
    optimal = np.isclose(best_q[np.arange(len(q)), policy], best_q.max(1), atol=1e-7 * np.abs(best_q).max())
    each = max(1, EPISODES // len(starts))
    truth = problem.simulate(np.where(optimal, policy, best_q.argmax(1)), starts.repeat(each), first.repeat(each))
    truth = truth.reshape(len(starts), each)
    beyond = (truth < values.min()) | (truth > values.max())
    return {
        "w1": odds @ list(map(wasserstein_distance, values, truth, weights)),
        "mean_error": odds @ (np.average(values, 1, weights) - best_q[starts, first]),
        "q_error": odds @ (q - best_q)[starts, first],
        "regret": max(0.0, odds @ (best_q.max(1)[starts] - problem.q_values(policy)[starts, first])),
        "outside_atoms": odds @ beyond.mean(1) if hasattr(agent, "atoms") else 0.0,
        "quantiles": quantiles(values, odds[:, None] * weights),
        "true_quantiles": quantiles(truth, odds.repeat(each)),
    }


def quantiles(values: np.ndarray, weights: np.ndarray) -> list[float]:
    return np.quantile(values.ravel(), LEVELS, weights=weights.ravel(), method="inverted_cdf").tolist()


def trial(script: str, flags: list[str], problem: Problem, seed: int, updates: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    return score(fit(script, flags, problem, seed, updates), problem)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scripts", nargs="+", metavar="SCRIPT", help="a training script, or a fork of one")
    parser.add_argument("--problem", nargs="+", action="extend", help="built-in problems to run (default: all)")
    parser.add_argument("--mdp", type=cli.path, help="your own problem: a JSON table in gymnasium's toy-text layout")
    parser.add_argument("--gamma", type=float, help="the discount of --mdp (default: 0.99)")
    parser.add_argument("--start", nargs="+", type=cli.whole, help="the states in which --mdp starts, with equal odds")
    parser.add_argument("--seed", "--seeds", nargs="+", type=cli.whole, default=[1], help="one or more (default: 1)")
    parser.add_argument("--updates", type=cli.count, default=3000, help="for each problem (default: 3000)")
    parser.add_argument("--jobs", type=cli.count, default=hardware.cores(), help="processes (default: one a core)")
    parser.add_argument("--figure", type=cli.output(".png", ".pdf", ".svg"), help="default: toy.png; none with --json")
    parser.add_argument("--json", action="store_true", help="print only a JSON list")
    parser.set_defaults(flags=[])


def run(options: argparse.Namespace) -> None:
    known = problems.built_in()
    names = [name.lower() for name in options.problem or ([] if options.mdp else known)]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"unknown problem {unknown[0]!r}: choose from {', '.join(known)}")
    chosen = {name: known[name] for name in names}
    if options.mdp:
        own = problems.from_file(options.mdp, 0.99 if options.gamma is None else options.gamma, options.start)
        best, states = own.q_values().argmax(1), np.resize(np.flatnonzero(own.starts), 100)
        own.simulate(best, states, best[states])  # refuses an endless problem before any training
        chosen[options.mdp.stem] = own
    elif options.gamma is not None or options.start:
        raise InputError("--gamma and --start go with --mdp: each built-in problem has its own")

    trials = []
    for name in options.scripts:
        script, flags = scripts.split_flags(name)
        flags += options.flags
        scripts.parse_flags(scripts.load(script), flags)
        label = " ".join([script, shlex.join(flags)]).strip()
        trials += [(label, name, seed, script, flags) for name in chosen for seed in options.seed]
    jobs = [(script, flags, chosen[name], seed, options.updates) for _, name, seed, script, flags in trials]
    if (workers := min(options.jobs, len(jobs))) == 1:
        scores = [trial(*job) for job in cli.progress(jobs)]
    else:
        with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
            scores = list(cli.progress(pool.map(trial, *zip(*jobs, strict=True)), len(jobs)))
    keys = "script", "problem", "seed"
    rows = [dict(zip(keys, key, strict=False)) | found for key, found in zip(trials, scores, strict=True)]

    if figure := options.figure or (None if options.json else Path("toy.png")):
        draw(rows, figure)
    if options.json:
        print(json.dumps(rows, default=float))
        return
    titles = {"w1": "Wasserstein-1 distance from the true return", "mean_error": "Absolute error of the mean"}
    for column, title in (titles | {"regret": "Value lost by the greedy policy"}).items():
        print(f"{title}\n\n{table(rows, column).to_markdown(floatfmt='.3f')}\n")
    for (script, problem), share in outside_atoms(rows).items():
        print(f"{share:.0%} of the returns of {problem} lie outside the atoms of {script}, which cannot learn them.")
    print(f"figure: {figure}")
