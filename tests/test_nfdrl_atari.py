import copy
from itertools import pairwise

import numpy as np
import pytest
import torch
from helpers import make_agent, random_batch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import nfdrl_atari
from nfdrl_atari import Flow, energy_distance, grid_masses, kde_loss, nested_form, nested_loss, omega, surrogate

FORM = nested_form()
seeds = st.integers(0, 10**6)


def random_flow(seed):
    w, mu, sigma, rest = torch.randn(4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return Flow(w.softmax(0), mu, 1.5 + sigma.sigmoid(), rest[:1].exp(), rest[1:2])


def nested(first, second, targets, half_width=10.0):
    centre = torch.zeros(len(targets), 1)
    return nested_loss(torch.cat([first, second], 1), targets, centre, centre + half_width, FORM)


@given(seeds)
def test_the_flow_is_the_papers_formula(seed):
    flow, z = random_flow(seed), np.linspace(-3, 3, 7)
    cdf = stats.norm.cdf(z[:, None], flow.locations, flow.scales) @ flow.weights.numpy()
    assert flow(torch.tensor(z)).numpy() == pytest.approx(flow.centre.item() + flow.half_range.item() * (2 * cdf - 1))


@given(seeds)
def test_the_density_integrates_to_one(seed):
    flow, z = random_flow(seed), torch.linspace(-7, 7, 4001, dtype=torch.float64)
    assert torch.trapezoid(flow.log_density(z).exp(), flow(z)) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_density_mean_and_quantiles_match_samples(seed):
    flow = random_flow(seed)
    samples = flow(torch.randn(400_000, dtype=torch.float64))
    low, high = samples.quantile(torch.tensor([0.05, 0.95], dtype=torch.float64)).tolist()
    counts, edges = np.histogram(samples, 20, (low, high))
    density = flow.log_density(flow.inverse(torch.tensor(edges[1:] + edges[:-1]) / 2)).exp()
    assert density.numpy() == pytest.approx(counts / len(samples) / np.diff(edges), rel=0.04)
    assert flow.mean().item() == pytest.approx(samples.mean().item(), abs=4 * stats.sem(samples.numpy()))
    assert (samples < flow.quantile(torch.tensor([0.2]))).double().mean() == pytest.approx(0.2, abs=0.003)


@given(seeds)
def test_the_inverse_undoes_the_flow(seed):
    flow, z = random_flow(seed), torch.linspace(-4, 4, 17, dtype=torch.float64)
    torch.testing.assert_close(flow.inverse(flow(z)), z, atol=1e-6, rtol=0)


def test_the_shift_makes_the_mean_an_output():
    outputs = torch.randn(5, 14)
    torch.testing.assert_close(make_agent(nfdrl_atari).flow(outputs).mean()[:, 0], outputs[:, -1])


def test_omega_and_the_surrogate_on_the_integers():
    support, point = torch.arange(-10.0, 11), torch.eye(21)
    assert omega(support)[[0, 1, 20]].tolist() == [210, 191, 210]
    assert 21**2 * surrogate(support, point[0], point[1]) == pytest.approx(401)
    assert 21**2 * surrogate(support, point[0], point[20]) == pytest.approx(420)


@given(seeds)
def test_the_quadratic_form_is_the_plain_sum_over_grids(seed):
    x, y = np.random.default_rng(seed).normal([[0], [3]], 5, (2, 32))
    total = 0
    for points in 2, 3, 5, 9, 17, 33, 65, 129:
        grid = np.linspace(-10, 10, points)
        w, v = (np.array([np.interp(samples, grid, hat).mean() for hat in np.eye(points)]) for samples in (x, y))
        total += (np.abs(grid[:, None] - grid).sum(1) * (w - v) ** 2).sum() / points**2
    x, y = (torch.tensor(samples[None], dtype=torch.float32) for samples in (x, y))
    assert nested(x, x, y).item() == pytest.approx(total, rel=1e-3)


def test_the_surrogate_grows_with_distance():
    x = torch.zeros(1, 8)
    losses = [nested(x, x, x + distance).item() for distance in (0, 0.1, 0.3, 1, 2, 4, 8)]
    assert losses[0] == 0 and all(far > 1.5 * near for near, far in pairwise(losses))


@pytest.mark.parametrize("odds", [0.15, 0.2, 0.25, 0.3, 0.4])
def test_the_surrogate_has_no_false_minimum_on_the_way_to_a_rare_outcome(odds):
    """The truth pays 5 with odds 0.1. Among bets with its mean, the squared Cramér distance is odds / 2 − 0.05."""
    odds = torch.tensor(odds, requires_grad=True)
    prize = (0.5 / odds).expand(2000, 1)
    centre, half_width = Flow(None, None, None, prize / 2, prize / 2).grid()
    nothing, ours, theirs = (grid_masses((y - centre) / half_width, 129) for y in (0, prize, 5))
    gap = (0.1 - odds) * nothing + odds * ours - 0.1 * theirs
    (half_width * gap @ FORM * gap).sum(1).mean().backward()
    assert odds.grad.item() == pytest.approx(0.5, abs=0.15)


def test_the_gradient_from_two_samples_is_on_average_the_true_one():
    """The truth takes its masses from 20,000 quantiles. One draw used twice must fail the same comparison."""
    size, scale = 60_000, torch.tensor(1.0, requires_grad=True)
    z = torch.special.ndtri((torch.arange(20_000) + 0.5) / 20_000)[None]
    gap = grid_masses(scale * z / 10, 129) - grid_masses((1 + 2 * z) / 10, 129)
    (truth,) = torch.autograd.grad(10 * (gap @ FORM * gap).sum(), scale)
    first, second, target = torch.randn(3, size, 2)
    (ours,) = torch.autograd.grad(nested(scale * first, scale * second, 1 + 2 * target).mean(), scale)
    (reused,) = torch.autograd.grad(nested(scale * first, scale * first, 1 + 2 * target).mean(), scale)
    assert ours.item() == pytest.approx(truth.item(), rel=0.05)
    assert reused.item() != pytest.approx(truth.item(), rel=0.5)


@given(seeds)
def test_the_exact_loss_is_scipys_energy_distance(seed):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(1, 20)), rng.exponential(size=(1, 31))
    wanted = stats.energy_distance(x[0], y[0]) ** 2 / 2
    assert energy_distance(torch.tensor(x), torch.tensor(y)).item() == pytest.approx(wanted)


def test_the_kde_loss_is_equation_28():
    x, y = np.random.default_rng(0).normal(0, 0.2, (2, 12))
    total = 0
    for support in x, y:
        w, v = (stats.norm.pdf(support[:, None], samples, 0.05).sum(1) for samples in (x, y))
        total += np.sqrt((np.abs(support[:, None] - support).sum(1) * (w / w.sum() - v / v.sum()) ** 2).sum()) / 12
    assert kde_loss(torch.tensor(x[None]), torch.tensor(y[None]), 0.05).item() == pytest.approx(total)


@pytest.mark.parametrize("gap", [0.1, 1, 20])
def test_equation_28_cannot_tell_two_points_apart_and_the_default_loss_can(gap):
    point, one = torch.zeros(1, 32), torch.ones(1, 1)
    assert kde_loss(point, point + gap, 0.05).item() == pytest.approx(0, abs=1e-5)
    assert nested_loss(point.repeat(1, 2), point + gap, 0 * one, one, nested_form()).item() > 0.01


@pytest.mark.parametrize(("shift", "outputs"), [(True, 14), (False, 13)])
def test_resolution_costs_no_parameters(shift, outputs):
    for samples in 8, 500:
        assert make_agent(nfdrl_atari, 6, shift=shift, n_samples=samples).head.out_features == 6 * outputs


def test_the_flow_loss_alone_trains_the_encoder_and_the_whole_head():
    agent = make_agent(nfdrl_atari, mean_weight=0)
    agent.loss(random_batch(), copy.deepcopy(agent)).mean().backward()
    assert agent.encoder.first.weight.grad.abs().sum() > 0
    assert agent.head.bias.grad.view(6, 14).abs().sum(0).min() > 0  # every output, the mean too
