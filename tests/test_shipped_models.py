from pathlib import PurePosixPath
from statistics import fmean

import pytest
from helpers import ROOT

from tools import load, study
from tools.lib import scores, scripts, trials
from utils import atari, flags, models, settings
from utils.run_folder import open_model

MODELS = {trial: ROOT / "results" / "models" / f"{trial.agent}-{trial.game}.pt" for trial in trials.SHIPPED}


def test_the_folder_holds_the_planned_models_in_under_8_mb():
    assert set((ROOT / "results" / "models").iterdir()) == set(MODELS.values())
    assert sum(path.stat().st_size for path in MODELS.values()) < 8e6


@pytest.mark.parametrize(("trial", "path"), MODELS.items(), ids=[path.stem for path in MODELS.values()])
def test_it_loads_and_has_the_defaults_and_a_row_in_the_study(trial, path):
    assert load(path).args.env_id == trial.game
    model = open_model(path)
    rows = study.rows_in(ROOT / "results" / "atari5.csv")[trial]
    assert (4 * model["step"], model["parameters"]["total"]) in [(row["frames"], row["parameters"]) for row in rows]
    defaults = flags.as_stored(scripts.load(model["script"]).Args(env_id=trial.game, exp_name=trial.agent))
    changed = {name for name, value in model["args"].items() if value != defaults[name]}
    assert changed <= {*settings.OPERATIONAL, "total_timesteps", "eval_frames"}
    assert not PurePosixPath(model["args"]["run_dir"]).is_absolute()


@pytest.mark.parametrize("head", trials.HEADS)
def test_one_minute_of_phoenix_beats_a_whole_game_of_random_play(head):
    """Random play scores about half of that in its first minute. An agent has a bad game now and then."""
    agent = load(ROOT / "results" / "models" / f"{head}-Phoenix.pt")
    games = models.play(agent, atari.resolve("Phoenix", max_frames=3600), 3, agent.args, keep=0)
    assert fmean(game.score for game in games) > scores.random_score("Phoenix")
