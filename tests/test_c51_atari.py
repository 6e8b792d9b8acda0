import copy

import pytest
import torch
from helpers import make_agent, random_batch
from hypothesis import given
from hypothesis import strategies as st

import c51_atari
from c51_atari import project

ATOMS = torch.linspace(-10, 10, 51)


@pytest.mark.parametrize(("reward", "masses"), [(0, {25: 1}), (1, {27: 0.5, 28: 0.5}), (100, {50: 1}), (-100, {0: 1})])
def test_projection_of_a_terminal_reward(reward, masses):
    projected = project(torch.full((1, 51), float(reward)), torch.rand(1, 51).softmax(1), ATOMS)
    assert projected[0].tolist() == pytest.approx([masses.get(atom, 0) for atom in range(51)], abs=1e-5)


@given(st.floats(-15, 15), st.floats(0, 1))
def test_projection_is_the_triangular_kernel_of_equation_7(reward, discount):
    values, masses = reward + discount * ATOMS[None], torch.randn(1, 51).softmax(1)
    kernel = (1 - (values.clamp(-10, 10).T - ATOMS).abs() / 0.4).clamp(0, 1)
    projected = project(values, masses, ATOMS)
    torch.testing.assert_close(projected, masses @ kernel, atol=1e-5, rtol=0)
    assert projected.sum() == pytest.approx(1)


@pytest.mark.parametrize(("actions", "total"), [(18, 2_155_062), (8, 1_893_432), (6, 1_841_106)])
def test_parameter_counts(actions, total):
    assert sum(p.numel() for p in make_agent(c51_atari, actions, encoder="nature").parameters()) == total


def test_an_underflowing_probability_still_gets_its_gradient():
    agent, batch = make_agent(c51_atari, 1), random_batch(1, 1)
    agent.head.bias.data[25] = -1000
    agent.loss(batch._replace(rewards=torch.zeros(1), discounts=torch.zeros(1)), copy.deepcopy(agent)).mean().backward()
    assert agent.head.bias.grad[25] == pytest.approx(-1, abs=1e-4)
