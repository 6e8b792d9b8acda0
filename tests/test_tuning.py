import numpy as np
import pandas as pd
import pytest

from tools.lib import manual, tuning


def test_the_intervals_hold_known_effects_95_times_in_100():
    trials, rng = pd.read_csv(manual.RESULTS / "factorial.csv"), np.random.default_rng(0)
    effects = pd.Series(rng.normal(0, 0.2, len(tuning.SWITCHES)), list(tuning.SWITCHES))
    levels = trials[effects.index] @ effects + trials["game"].str.len() + (trials["agent"] == "vf")
    assert tuning.regress(trials, np.exp(levels))["factor"].tolist() == pytest.approx(np.exp(effects).tolist())
    fits = [tuning.regress(trials, np.exp(levels + rng.normal(0, 0.3, len(trials)))) for _ in range(400)]
    held = [np.exp(effects).between(fit["low"], fit["high"]) for fit in fits]
    assert np.mean(held) == pytest.approx(0.95, abs=0.02)
