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
import pandas as pd
import torch
from scipy.stats import wasserstein_distance
from torch import nn

from tools import cli, figures, problems, scripts
from tools.problems import Problem
from utils import InputError
from utils.replay import Batch

FEATURES, BATCH_SIZE, LEARNING_RATE, TARGET_PERIOD = 64, 64, 2e-3, 4
LEVELS = np.arange(1, 100) / 100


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
        numbers = rewards.astype(np.float32), problem.discounts[cell].astype(np.float32)
        yield Batch._make(torch.tensor(x) for x in (cell[0], cell[1], *numbers, problem.next_states[cell]))


def fit(script: str, flags: list[str], problem: Problem, seed: int, updates: int) -> Any:
    """The script's agent, with a table of features in place of its encoder, trained on the problem."""
    module = scripts.load(script)
    torch.manual_seed(seed)
    num_states, num_actions, _ = problem.rewards.shape
    encoder = nn.Sequential(nn.Embedding(num_states, FEATURES), nn.ReLU())
    agent = module.Agent(encoder, FEATURES, num_actions, scripts.parse_flags(module, flags))
    target = copy.deepcopy(agent).requires_grad_(False)
    pairs = [(old, new.detach()) for old, new in zip(target.parameters(), agent.parameters(), strict=True)]
    optimizer = torch.optim.Adam(agent.parameters(), fused=True)
    for update, batch in zip(range(updates), batches(problem, np.random.default_rng(seed)), strict=False):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 + np.cos(np.pi * update / updates)) / 2
        optimizer.zero_grad()
        agent.loss(batch, target).backward()
        optimizer.step()
        if (update + 1) % TARGET_PERIOD == 0:
            for old, new in pairs:
                old.copy_(new)
    return agent


@torch.no_grad()
def score(agent: Any, problem: Problem) -> dict[str, Any]:
    """The greedy action's distribution in state 0, against the returns of that action and then the best policy."""
    states, best_q = torch.arange(len(problem.rewards)), problem.q_values()
    q = agent.q_values(states).numpy()
    policy = q.argmax(1)
    values, weights = (x[0, policy[0]].double().numpy() for x in agent.return_distribution(states[:1]))
    if not (np.isfinite(values).all() and np.isfinite(weights).all()):
        raise InputError("training diverged: the learned distribution is not finite")
    # Actions can tie in value and differ in distribution. Where the agent's choice is among the best, follow it.
    optimal = np.isclose(best_q[np.arange(len(q)), policy], best_q.max(1), atol=1e-7)
    truth = problem.simulate(np.where(optimal, policy, best_q.argmax(1)), policy[0])
    mean = np.average(values, weights=weights)
    return {
        "w1": wasserstein_distance(values, truth, weights),
        "mean_error": mean - best_q[0, policy[0]],
        "q_error": q[0, policy[0]] - best_q[0, policy[0]],
        "regret": max(0.0, best_q[0].max() - problem.q_values(policy)[0, policy[0]]),
        "quantiles": np.quantile(values, LEVELS, weights=weights, method="inverted_cdf").tolist(),
        "true_quantiles": np.quantile(truth, LEVELS, method="inverted_cdf").tolist(),
    }


def trial(script: str, flags: list[str], problem: Problem, seed: int, updates: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    return score(fit(script, flags, problem, seed, updates), problem)


def table(rows: list[dict[str, Any]], column: str = "w1") -> pd.DataFrame:
    """Scripts by problems: the mean over seeds of a figure's absolute value."""
    frame = pd.DataFrame(rows).assign(value=lambda frame: frame[column].abs())
    return frame.pivot_table("value", "script", "problem", sort=False)


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    """Each script's learned distribution function over the true one, for the first seed."""
    first = pd.DataFrame(rows).drop_duplicates(["script", "problem"])
    figure, axes = figures.grid(first["problem"].nunique())
    for ax, (problem, group) in zip(axes, first.groupby("problem", sort=False), strict=True):
        ax.plot(group["true_quantiles"].iloc[0], LEVELS, color="0.8", linewidth=6, label="truth")
        for script, quantiles in zip(group["script"], group["quantiles"], strict=True):
            ax.plot(quantiles, LEVELS, linewidth=1.2, label=script)
        ax.set(title=problem, xlabel="return")
    figure.supylabel("cumulative probability")
    figures.save(figure, path)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scripts", nargs="+", metavar="SCRIPT", help="a training script, or a fork of one")
    parser.add_argument("--problem", nargs="+", action="extend", help="built-in problems to run (default: all)")
    parser.add_argument("--mdp", type=cli.path, help="your own problem: a JSON table in gymnasium's toy-text layout")
    parser.add_argument("--gamma", type=float, help="the discount of --mdp (default: 0.99)")
    parser.add_argument("--seed", "--seeds", nargs="+", type=cli.whole, default=[1], help="one or more (default: 1)")
    parser.add_argument("--updates", type=cli.count, default=3000, help="for each problem (default: 3000)")
    parser.add_argument("--jobs", type=cli.count, default=cli.cores(), help="processes (default: one a core)")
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
        own = problems.from_file(options.mdp, 0.99 if options.gamma is None else options.gamma)
        own.simulate(own.q_values().argmax(1), 0, episodes=100)  # refuses an endless problem before any training
        chosen[options.mdp.stem] = own
    elif options.gamma is not None:
        raise InputError("--gamma goes with --mdp: each built-in problem has its own discount")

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
    print(f"figure: {figure}")
