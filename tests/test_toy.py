import json
import tracemalloc
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from helpers import figures_drawn, lines_in, refusal, tool
from hypothesis import given
from hypothesis import strategies as st

from tools import toy
from tools.lib import problems
from tools.lib.problems import Problem

COIN = {
    "0": {"0": [[1, 1, 0, False]], "1": [[1, 0, 0.1, True]]},
    "1": {a: [[0.5, 0, 2, True], [0.5, 0, 0, True]] for a in "01"},
}


def test_true_means_are_those_worked_by_hand():
    means = {name: problem.starts @ problem.q_values().max(1) for name, problem in problems.built_in().items()}
    g = 0.99**2
    wanted = {"point": g, "bimodal": 0.5 * g, "trimodal": 0.6 * g, "lottery": 0.5 * g, "far": 30 * g}
    wanted |= {"arcade": 0.08 / (1 - g), "mdp1": -0.53, "mdp2": 0.55, "mdp3": 0}
    wanted |= {"cliff": -(1 - 0.99**13) / 0.01}  # 13 steps along the edge
    assert {name: means[name] for name in wanted} == pytest.approx(wanted, abs=1e-5)


def test_the_best_frozenlake_policy_earns_its_value_in_gymnasium():
    q, env, returns = problems.built_in()["frozenlake"].q_values(), gymnasium.make("FrozenLake-v1").unwrapped, []
    for seed in range(1000):
        (state, _), over, steps = env.reset(seed=seed), False, -1
        while not over:
            (state, reward, over, _, _), steps = env.step(q[state].argmax()), steps + 1
        returns.append(reward * 0.99**steps)
    assert np.mean(returns) == pytest.approx(q[0].max(), abs=0.03)


@given(st.integers(0, 10**6))
def test_simulation_and_value_iteration_agree_on_random_tables(seed):
    rng = np.random.default_rng(seed)

    def outcomes():
        return [(p, rng.integers(3), rng.normal(), rng.random() < 0.3) for p in rng.dirichlet([1, 1, 1])]

    problem = Problem.from_table({state: {action: outcomes() for action in range(2)} for state in range(3)}, 0.7)
    q = problem.q_values()
    returns = problem.simulate(q.argmax(1), np.zeros(4000, int), np.ones(4000, int))
    assert returns.mean() == pytest.approx(q[0, 1], abs=5 * returns.std() / 4000**0.5 + 1e-4)


def test_batches_have_the_tables_frequencies():
    stream = toy.batches(problems.built_in()["arcade"], np.random.default_rng(0))
    rewards, discounts = np.array([next(stream)[2:4] for _ in range(300)]).swapaxes(0, 1)
    assert (rewards.mean(), (discounts == 0).mean()) == pytest.approx((0.08, 0.01), abs=3e-4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_opens_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "coin.json").write_text(json.dumps(COIN, indent=1), encoding, newline="\r\n")
    assert problems.from_file(tmp_path / "coin.json", 0.5).q_values()[0].tolist() == [0.5, 0.1]


def test_each_script_learns_a_users_table(script, tmp_path, capsys):
    (tmp_path / "coin.json").write_text(json.dumps(COIN))
    tool("toy", script.__file__, "--mdp", tmp_path / "coin.json", "--gamma", 0.9, "--updates", 500, "--json")
    (row,) = json.loads(capsys.readouterr().out)
    assert (row["problem"], len(row["quantiles"]), row["regret"]) == ("coin", 99, 0)
    assert row["w1"] < 0.25 and abs(row["mean_error"]) < 0.1  # a point at the mean would be 0.9 away
    assert (row["quantiles"][24], row["quantiles"][74]) == pytest.approx((0, 1.8), abs=0.3)


def test_flags_reach_the_script_and_a_figure_is_drawn(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    drawn = figures_drawn(monkeypatch)
    tool("toy", "c51_atari.py", "--problem", "point", "--updates", 5, "--v-min", 100, "--v-max", 102)
    printed = capsys.readouterr().out
    assert "| 100.0" in printed and "100% of the returns of point lie outside the atoms of c51_atari.py" in printed
    truth, learned = ({x for x, _ in line} for line in lines_in(drawn["toy.png"].axes[0]).values())
    assert list(truth) == [pytest.approx(0.99**2)] and min(learned) >= 100 and max(learned) <= 102


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([[0.5, 0, 1, True]], "sum to 0.5"),
        ([[1, 7, 1, True]], "next state 7"),
        ([[1, 0, "1", True]], "reward"),
        ([[1, 0, float("nan"), True]], "reward"),
        ([[-1, 0, 1, True], [2, 0, 1, True]], "probability -1"),
        ([[1, 0, 1, "no"]], "terminated"),
        ([1, 0, 1, True], "expected a list"),
    ],
)
def test_a_malformed_table_names_the_state_and_action(tmp_path, rows, cause):
    (tmp_path / "bad.json").write_text(json.dumps(COIN | {"1": COIN["1"] | {"1": rows}}))
    message = refusal("toy", "c51_atari.py", "--mdp", tmp_path / "bad.json")
    assert "state 1, action 1" in message and cause in message


def test_other_bad_input_is_refused(tmp_path):
    (tmp_path / "loop.json").write_text('{"0": {"0": [[1, 0, 1, false]]}}')
    (tmp_path / "gap.json").write_text(json.dumps(COIN | {"1": {"0": COIN["1"]["0"]}}))
    assert "--gamma" in refusal("toy", "c51_atari.py", "--mdp", tmp_path / "loop.json", "--gamma", 1)
    assert "state 1: action 1 is missing" in refusal("toy", "c51_atari.py", "--mdp", tmp_path / "gap.json")
    assert "unknown problem" in refusal("toy", "c51_atari.py", "--problem", "bimodel")
    assert "no script" in refusal("toy", "c52_atari.py")


@pytest.mark.parametrize(
    ("stated", "flag", "odds"),
    [(1, None, [0, 1]), ([0.25, 0.75], None, [0.25, 0.75]), ({"1": 1}, None, [0, 1]), (1, [0, 1], [0.5, 0.5])],
)
def test_a_table_starts_where_it_is_told_to(tmp_path, stated, flag, odds):
    (tmp_path / "coin.json").write_text(json.dumps(COIN | {"start": stated}))
    assert problems.from_file(tmp_path / "coin.json", 0.5, flag).starts.tolist() == odds


@pytest.mark.parametrize(("stated", "cause"), [(2, "state 2"), ([1], "all 2 states"), ({"0": 0.5}, "sum to 0.5")])
def test_a_start_that_cannot_be_is_named(tmp_path, stated, cause):
    (tmp_path / "coin.json").write_text(json.dumps(COIN | {"start": stated}))
    assert cause in refusal("toy", "c51_atari.py", "--mdp", tmp_path / "coin.json")


def test_errors_are_averaged_over_the_starts():
    """The states pay 0 and 4, and the agent has them the wrong way round, though their mixtures are equal."""
    problem = Problem.from_table({0: {0: [(1, 0, 0, True)]}, 1: {0: [(1, 0, 4, True)]}}, 0.9, {0: 0.5, 1: 0.5})
    belief = torch.tensor([[[4.0]], [[0.0]]])
    agent = SimpleNamespace(q_values=lambda _: belief[:, 0], return_distribution=lambda _: (belief, belief * 0 + 1))
    assert toy.score(agent, problem)["w1"] == 4


def test_thousands_of_outcomes_take_little_memory():
    problem = Problem.from_table({0: {0: [(1 / 2000, 0, reward, True) for reward in range(2000)]}}, 0.9)
    tracemalloc.start()
    returns = problem.simulate(np.zeros(1, int), *np.zeros((2, 400_000), int))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10**8 and returns.mean() == pytest.approx(999.5, abs=4)
