import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tools.lib import scores
from utils import atari

seed_scores = st.lists(st.integers(0, 9), min_size=1, max_size=5).map(np.array)


def test_atari5_of_the_papers_scores():
    paper = pd.read_csv(scores.DATA / "nfdrl_paper.csv")
    assert paper.apply(scores.atari5_of, axis=1).round(1).tolist() == [126.0, 215.6, 147.6, 159.1]


def test_human_normalisation():
    assert scores.normalise("Phoenix", 4002) == pytest.approx(0.5)
    assert len(scores.BASELINES) == 57 and set(scores.BASELINES.index) <= set(atari.ROMS)


def test_the_interquartile_mean_drops_a_quarter_at_each_end_and_weighs_games_alike():
    assert scores.iqm([np.array([-99, 0, 1, 2]), np.array([3, 6, 50, 99])]) == 3
    assert scores.iqm([np.zeros(4), np.ones(1)]) == 0.5


@given(seed_scores, seed_scores)
def test_the_probability_of_improvement_is_mann_whitneys(x, y):
    assert scores.improvement([x, y]) == pytest.approx(stats.mannwhitneyu(x, y).statistic / len(x) / len(y))


@pytest.mark.parametrize(
    ("statistic", "plain"),
    [
        (scores.iqm, lambda x, y: np.mean(sorted(x + y)[2:6])),
        (scores.improvement, lambda x, y: sum(a > b for a in x for b in y) / 16),
    ],
)
def test_intervals_are_those_of_listing_every_resample(statistic, plain):
    games = np.random.default_rng(1).normal(size=(2, 4))
    every = [plain(x, y) for x in itertools.product(games[0], repeat=4) for y in itertools.product(games[1], repeat=4)]
    point, low, high = scores.estimate(statistic, list(games))
    assert point == pytest.approx(plain(*games.tolist()))
    assert np.quantile(every, 0.02) - 1e-9 <= low <= np.quantile(every, 0.03) + 1e-9
    assert np.quantile(every, 0.97) - 1e-9 <= high <= np.quantile(every, 0.98) + 1e-9


def test_one_seed_gives_no_interval():
    assert np.isnan(scores.estimate(scores.iqm, [np.ones(3), np.ones(1)])[1:]).all()


def test_the_interval_of_a_mean_is_the_textbook_one():
    assert scores.mean_interval([1, 2, 3]) == pytest.approx(4.303 / 3**0.5, rel=1e-3)


@given(st.lists(seed_scores, min_size=1, max_size=4))
def test_uneven_seeds_give_the_trimmed_mean_of_seeds_repeated_to_even_counts(games):
    evened = np.concatenate([seeds.repeat(np.lcm.reduce([len(x) for x in games]) // len(seeds)) for seeds in games])
    assert scores.iqm(games) == pytest.approx(stats.trim_mean(evened, 0.25))


def test_many_uneven_seeds_need_no_repeating():
    games = [np.linspace(0, 1, seeds) for seeds in (30, 29, 28, 27, 31, 23, 19)]
    point, low, high = scores.estimate(scores.iqm, games)
    assert low < point == pytest.approx(0.5) and high > 0.5
