import copy

import numpy as np
import pytest
import torch
from helpers import make_agent, random_batch

import vf_atari
from tools import toy
from tools.lib.problems import Problem
from vf_atari import flow_bellman, integrate


def gaussian_velocity(mean, std):
    """E[X − N | τX + (1 − τ)N = z] for X ~ N(mean, std²), by the regression formula for joint Gaussians."""
    return lambda z, tau: mean + (tau * std**2 - (1 - tau)) / (tau**2 * std**2 + (1 - tau) ** 2) * (z - tau * mean)


@pytest.mark.parametrize("g", [0.0, 0.5, 0.99**3])
@pytest.mark.parametrize("level", [0.0, 0.3, 0.7, 0.95])
def test_the_target_is_in_expectation_the_exact_velocity_of_a_gaussian_return(g, level):
    """If the next return is N(2, 1.5²) and the reward 1, this return is N(1 + 2g, (1.5g)²)."""
    tau, following = torch.full((1, 200_000), level), gaussian_velocity(2, 1.5)
    z = integrate(following, torch.randn_like(tau), tau, 12, midpoint=True)
    z, wanted = flow_bellman(z, following(z, tau), tau, torch.ones(1, 1), torch.full((1, 1), g))
    assert z.mean() == pytest.approx(level * (1 + 2 * g), abs=0.015)
    assert z.std() == pytest.approx(np.hypot(level * 1.5 * g, 1 - level), rel=0.01)
    residual = (wanted - gaussian_velocity(1 + 2 * g, 1.5 * g)(z, tau))[0]
    for fifth in residual[z[0].argsort()].chunk(5):
        assert fifth.mean() == pytest.approx(0, abs=0.02)


def test_euler_steps_narrow_a_gaussian_and_midpoint_steps_do_not():
    one = torch.ones(1, 1)
    assert integrate(gaussian_velocity(0, 2), one, one, 6, midpoint=False) < 1.7
    assert integrate(gaussian_velocity(0, 2), one, one, 3, midpoint=True) == pytest.approx(2, rel=0.04)


def test_the_split_velocity_starts_at_q_minus_z():
    agent, features, z = make_agent(vf_atari, reward_scale=0.5), torch.randn(3, 144), torch.randn(3, 5)
    velocity = agent.velocity(features, torch.full((3,), 2))(z, torch.zeros(3, 5))
    torch.testing.assert_close(velocity, 0.5 * agent.preference(features)[:, 2:3] - z)


def test_the_flow_term_reaches_the_encoder():
    agent = make_agent(vf_atari)
    agent.q_head.weight.data.zero_()  # the TD term's only path to the encoder
    agent.loss(random_batch(), copy.deepcopy(agent)).mean().backward()
    assert agent.encoder.first.weight.grad.abs().sum() > 0


def test_ivf_value_is_the_expectile_of_the_actions_values():
    """Of two actions worth 0 and 1, replayed alike, the μ-expectile is μ."""
    bandit = Problem.from_table({0: {0: [(1, 0, 0, True)], 1: [(1, 0, 1, True)]}}, 0.99)
    for expectile in 0.5, 0.9:
        agent = toy.fit("vf_atari.py", ["--variant", "ivf", "--expectile", str(expectile)], bandit, 0, 200)
        features = agent.encoder(torch.zeros(1, dtype=torch.long))
        assert (agent.unit() * agent.values(features))[0].tolist() == pytest.approx([0, 1, expectile], abs=0.02)


@pytest.mark.parametrize("flags", [["--reward-scale", "0.3"], ["--reward-scale", "0.5", "--no-split"]])
def test_values_are_in_unscaled_units(flags):
    agent = toy.fit("vf_atari.py", flags, Problem.from_table({0: {0: [(1, 0, 3, True)]}}, 0.99), 0, 300)
    state = torch.zeros(1, dtype=torch.long)
    assert agent.q_values(state).item() == pytest.approx(3, abs=0.15)
    assert agent.return_distribution(state)[0].mean().item() == pytest.approx(3, abs=0.15)
