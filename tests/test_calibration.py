from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import c51_atari
from tools.lib import problems
from utils import atari, calibration


def test_returns_stop_at_terminals_and_are_unknown_near_the_cap():
    returns = calibration.discounted_returns([1, 0, 1, 1, 1], [False, False, True, False, False], 0.5)
    np.testing.assert_equal(returns, [1.25, 0.5, 1, np.nan, np.nan])


@pytest.mark.parametrize("name", ["point", "lottery", "bimodal", "frozenlake"])
def test_a_true_distribution_reads_as_calibrated_point_masses_included(name):
    problem = problems.built_in()[name]
    policy, starts = problem.q_values().argmax(1), np.zeros(3000, int)
    values, outcomes = np.split(problem.simulate(policy, starts, policy[starts]), 2)
    values, counts = np.unique(values, return_counts=True)
    outcomes, repeats = np.unique(outcomes, return_counts=True)
    under = [calibration.under_quantiles(values, counts / counts.sum(), y, calibration.BLUR) for y in outcomes]
    assert np.average(under, 0, repeats) == pytest.approx(calibration.LEVELS, abs=0.04)


def test_a_distribution_that_is_too_high_or_too_narrow_does_not():
    outcomes, weights = stats.norm.ppf((np.arange(200) + 0.5) / 200), np.full(200, 1 / 200)
    for mean, std in (1, 1), (0, 0.5):
        under = np.mean([calibration.under_quantiles(mean + std * outcomes, weights, y, 0.01) for y in outcomes], 0)
        assert under == pytest.approx(stats.norm.cdf(stats.norm.ppf(calibration.LEVELS, mean, std)), abs=0.01)


@given(st.integers(0, 10**6))
def test_the_crps_is_half_of_scipys_squared_energy_distance(seed):
    rng = np.random.default_rng(seed)
    values, weights, outcome = rng.normal(size=9), rng.dirichlet(np.ones(9)), rng.normal()
    wanted = stats.energy_distance(values, [outcome], weights) ** 2 / 2
    assert calibration.crps(values, weights, outcome) == pytest.approx(wanted)


@pytest.mark.parametrize(("clip", "prize"), [(True, 1), (False, 25)])
def test_a_real_game_is_measured_in_the_rewards_that_the_agent_learned(clip, prize):
    """With no discount a return is one reward. This agent is sure of −1, so it is off by 1 more than the reward."""
    belief = torch.tensor([-1.0, 1.0]).view(2, 1, 1, 1).expand(2, 1, 6, 1)
    agent, protocol = SimpleNamespace(return_distribution=lambda obs: belief), atari.Protocol("Qbert", max_frames=800)
    games = atari.play(lambda obs: np.array([3]), protocol, 1, seed=0, epsilon=0, keep=200)
    fit = calibration.measure(agent, games, c51_atari.feedback, c51_atari.Args(gamma=0, clip_rewards=clip))
    paid = games[0].score / 25
    assert paid > 0 and fit["states"] == 200 and fit["crps"] == pytest.approx(1 + prize * paid / 200)
    assert (fit["predicted_mean"], fit["realised_mean"]) == pytest.approx((-1, prize * paid / 200))
