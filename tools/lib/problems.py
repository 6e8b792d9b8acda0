"""Small decision problems, and their true values and return distributions. No agent's code is used here."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from utils import InputError

Table = dict[int, dict[int, list[Any]]]  # state -> action -> [(probability, next state, reward, terminated[, sd])]
Starts = dict[int, float]  # state -> odds
MAX_CELLS = 1_000_000  # states x actions x outcomes
MAX_HORIZON = 20_000  # steps within which rewards must stop mattering


@dataclass
class Problem:
    """Every array but `starts` is (states, actions, outcomes)."""

    gamma: float
    probabilities: np.ndarray
    next_states: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray  # γ, or 0 where the outcome ends the episode
    reward_stds: np.ndarray
    starts: np.ndarray  # the odds that play starts in each state

    @classmethod
    def from_table(cls, table: Table, gamma: float, starts: Starts | None = None) -> "Problem":
        outcomes = max(len(rows) for actions in table.values() for rows in actions.values())
        if len(table) * len(table[0]) * outcomes > MAX_CELLS:
            raise InputError(f"the table is too large: states x actions x outcomes may be {MAX_CELLS:,} at most")
        cells = np.zeros((5, len(table), len(table[0]), outcomes))
        for state, actions in table.items():
            for action, rows in actions.items():
                for k, row in enumerate(rows):
                    cells[: len(row), state, action, k] = row
        probabilities, next_states, rewards, terminated, stds = cells
        probabilities /= probabilities.sum(-1, keepdims=True)
        odds = np.zeros(len(table))
        for state, chance in (starts or {0: 1}).items():
            odds[state] = chance
        discounts = gamma * (1 - terminated)
        return cls(gamma, probabilities, next_states.astype(int), rewards, discounts, stds, odds / odds.sum())

    def q_values(self, policy: np.ndarray | None = None) -> np.ndarray:
        """By value iteration: of a policy, or of the best one. (states, actions)"""
        values = np.zeros(len(self.rewards))
        for _ in range(MAX_HORIZON):
            q = (self.probabilities * (self.rewards + self.discounts * values[self.next_states])).sum(-1)
            previous, values = values, q.max(1) if policy is None else q[np.arange(len(q)), policy]
            if np.abs(values - previous).max() <= 1e-9 * max(1, np.abs(values).max()):
                return q
        raise InputError(f"values do not settle within {MAX_HORIZON:,} steps: use a lower --gamma")

    def simulate(self, policy: np.ndarray, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The discounted return of an episode from each of these states, with that action and then the policy."""
        episodes = len(states)
        rng, outcomes = np.random.default_rng(0), self.probabilities.shape[-1]
        # The odds of pair k of a state and an action add up from k to k + 1, so one search draws every outcome.
        cumulative = self.probabilities.reshape(-1, outcomes).cumsum(-1)
        cumulative = (cumulative / cumulative[:, -1:] + np.arange(len(cumulative))[:, None]).ravel()
        returns, alive, weights = np.zeros(episodes), np.arange(episodes), np.ones(episodes)
        for _ in range(MAX_HORIZON):
            pairs = states * self.probabilities.shape[1] + actions
            drawn = np.searchsorted(cumulative, pairs + rng.random(len(alive)), side="right") - pairs * outcomes
            cell = states, actions, drawn.clip(max=outcomes - 1)
            noise = self.reward_stds[cell] * rng.standard_normal(len(alive)) if self.reward_stds.any() else 0
            returns[alive] += weights * (self.rewards[cell] + noise)
            weights = weights * self.discounts[cell]
            going = weights > 1e-6
            alive, weights, states = alive[going], weights[going], self.next_states[cell][going]
            actions = policy[states]
            if not len(alive):
                return returns
        raise InputError(f"some episodes do not end within {MAX_HORIZON:,} steps: use a lower --gamma")

    def reachable(self) -> np.ndarray:
        """The states in which an agent can come to act."""
        frontier = np.flatnonzero(self.starts).tolist()
        seen = set(frontier)
        while frontier:
            state = frontier.pop()
            found = set(self.next_states[state][self.probabilities[state] * self.discounts[state] > 0].tolist())
            frontier += found - seen
            seen |= found
        return np.array(sorted(seen))


def chain(rewards: list[float], endings: list[tuple[float, float]], gamma: float = 0.99, std: float = 0.0) -> Problem:
    """States in a row that pay `rewards`, then a last one that pays one of `endings`: (probability, reward)."""
    table: Table = {state: {0: [(1, state + 1, reward, False)]} for state, reward in enumerate(rewards)}
    table[len(rewards)] = {0: [(probability, 0, reward, True, std) for probability, reward in endings]}
    return Problem.from_table(table, gamma)


def built_in() -> dict[str, Problem]:
    pays, ends = ((0.08, 1), (0.92, 0)), ((0.01, True), (0.99, False))
    arcade = {0: {0: [(p * q, 0, reward, end) for p, reward in pays for q, end in ends]}}
    branch: Table = {0: {0: [(0.5, 1, 0, False), (0.5, 2, 0, False)]}}
    branch |= {1: {0: [(1, 0, 0.8, True)]}, 2: {0: [(1, 0, 0.3, True)]}}
    lake: Any = gymnasium.make("FrozenLake-v1", is_slippery=True).unwrapped
    cliff: Any = gymnasium.make("CliffWalking-v1").unwrapped
    return {
        "point": chain([0, 0], [(1, 1)]),
        "bimodal": chain([0, 0], [(0.5, -2), (0.5, 3)], std=0.2),
        "trimodal": chain([0, 0], [(0.2, -3), (0.5, 0), (0.3, 4)], std=0.2),
        "lottery": chain([0, 0], [(0.1, 5), (0.9, 0)]),
        "far": chain([0, 0], [(0.5, 25), (0.5, 35)], std=1),
        "arcade": Problem.from_table(arcade, 0.99),
        "mdp1": chain([-0.8], [(1, 0.3)], gamma=0.9),
        "mdp2": Problem.from_table(branch, 1.0),
        "mdp3": chain([0, 0, 0], [(0.5, -2), (0.5, 2)], gamma=1.0, std=1),
        "frozenlake": Problem.from_table(lake.P, 0.99),
        "cliff": Problem.from_table(cliff.P, 0.99, {int(cliff.start_state_index): 1}),
    }


def from_file(path: Path, gamma: float, start: list[int] | None = None) -> Problem:
    """A table in gymnasium's toy-text layout: {state: {action: [[probability, next state, reward, terminated]]}}.

    Play starts in any of `start` alike, or else as the table's key "start" says, or else in state 0.
    """
    if not 0 <= gamma <= 1:
        raise InputError(f"--gamma must be from 0 to 1, not {gamma}")
    try:
        raw = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {error}") from error
    stated = raw.pop("start", 0) if isinstance(raw, dict) else 0
    table: Table = {}
    for state, actions in enumerate(numbered(raw, f"{path}:", "state")):
        table[state] = dict(enumerate(numbered(actions, f"{path}: state {state}:", "action", len(table.get(0, ())))))
        for action, rows in table[state].items():
            if fault := fault_in(rows, len(raw)):
                raise InputError(f"{path}: state {state}, action {action}: {fault}")
    if start:
        stated = {str(state): 1 / len(set(start)) for state in start}
    return Problem.from_table(table, gamma, starts_of(stated, len(table), path))


def starts_of(stated: Any, num_states: int, path: Path) -> Starts:
    """From a state, from a list of every state's odds, or from an object of some states' odds."""
    if isinstance(stated, list) and len(stated) != num_states:
        raise InputError(f"{path}: a list as start must hold the odds of all {num_states} states")
    odds = dict(enumerate(stated)) if isinstance(stated, list) else stated if isinstance(stated, dict) else {stated: 1}
    rows = [[chance, int(state) if str(state).isdecimal() else state, 0, False] for state, chance in odds.items()]
    if fault := fault_in(rows, num_states):
        raise InputError(f"{path}: start: {fault.replace('next state', 'state')}")
    return {int(state): chance for chance, state, _, _ in rows}


def numbered(mapping: Any, where: str, kind: str, count: int = 0) -> list[Any]:
    """The values of an object whose keys are "0", "1"..., `count` of them if that is given."""
    if not isinstance(mapping, dict) or not mapping:
        raise InputError(f"{where} expected an object with an entry for each {kind}")
    keys = [str(number) for number in range(count or len(mapping))]
    if missing := [key for key in keys if key not in mapping]:
        raise InputError(f"{where} {kind} {missing[0]} is missing; {kind}s are numbered from 0 with no gap")
    if extra := sorted(set(mapping) - set(keys)):
        raise InputError(f"{where} {kind} {extra[0]} is not in state 0; all states must have the same {kind}s")
    return [mapping[key] for key in keys]


def fault_in(rows: Any, num_states: int) -> str | None:
    if not isinstance(rows, list) or not all(isinstance(row, list) and len(row) == 4 for row in rows):
        return "expected a list of [probability, next_state, reward, terminated]"
    for probability, next_state, reward, terminated in rows:
        if type(probability) not in (int, float) or not 0 <= probability <= 1:
            return f"the probability {probability!r} is not a number from 0 to 1"
        if type(next_state) not in (int, float) or next_state not in range(num_states):
            return f"the next state {next_state!r} is not in the table"
        if type(reward) not in (int, float) or not math.isfinite(reward):
            return f"the reward {reward!r} is not a finite number"
        if terminated not in (True, False):
            return f"terminated is {terminated!r}, not true or false"
    total = sum(row[0] for row in rows)
    return None if abs(total - 1) <= 1.001e-3 else f"the probabilities sum to {total:g}, not 1"
