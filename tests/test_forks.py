"""Forks as a researcher makes them: the recipes of docs/forking.md, and edits after training."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    SCRIPTS,
    assert_one_whole_run,
    chart,
    command_line,
    edited,
    random_batch,
    read_json,
    refusal,
    resume,
    saved,
    snapshot,
    source,
    stop_at,
    tiny,
    tool,
    weights,
    with_algorithm,
)

import tools
from tools.lib import scripts
from utils import InputError

SECTIONS = dict(re.findall(r"(?s)\n## ([^\n]*)\n(.*?)(?=\n## |$)", source("docs/forking.md")))
ENCODER, SCHEDULE = "Your own encoder, with BatchNorm and a flag", "A learning-rate schedule"
RECIPES = ["A new head", ENCODER, "A logged diagnostic", SCHEDULE, "Double Q", "Priorities"]
TANH = "self.norm(features.float()).relu()", "self.norm(features.float()).tanh()"
NEW_FIELD = "    # ---- Learning\n", "    # ---- Learning\n    bonus: float = 0.5\n"


def cooked(*recipes, base="c51_atari.py"):
    code = source(base)
    for recipe in recipes:
        for algorithm in re.findall(r"(?s)```python\n(.*?)```", SECTIONS[recipe]):
            code = with_algorithm(code, algorithm)
        for diff in re.findall(r"(?s)```diff\n(.*?)```", SECTIONS[recipe]):
            for hunk in diff.split("@@\n"):
                lines = hunk.splitlines(keepends=True)
                code = edited(code, ["".join(line[1:] for line in lines if line[0] != other) for other in "+-"])
    assert code != source(base) or not recipes
    return code


@pytest.fixture
def fork(tmp_path, monkeypatch):
    """Writes fork.py beside the tools, as it were, and imports it."""
    monkeypatch.setattr(scripts, "ROOT", tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # it is edited within a second

    def write(code):
        (tmp_path / "fork.py").write_text(code, "utf-8")
        return scripts.load("fork.py")

    return write


def printed(capsys, *words):
    capsys.readouterr()
    tool(*words, "--json")
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_resumes_and_every_tool_is_right_on_it(recipe, fork, tmp_path, capsys):
    script, folder = fork(cooked(recipe)), tmp_path / "run"
    flags = {"kernel": 5} if recipe == ENCODER else {}
    stop_at(200, script, tiny(script, folder, eval_episodes=1, max_episode_frames=500, eval_epsilon=0.3, **flags))
    resume(script, folder)
    assert_one_whole_run(folder, 400, 20)
    result = read_json(folder / "result.json")
    assert printed(capsys, "eval", folder, "--episodes", 1)["returns"] == result["eval_returns"] != [0]
    (sizes,) = printed(capsys, "params", "fork.py", *(f"--{name}={value}" for name, value in flags.items()))
    assert sizes.items() >= result["parameters"].items()
    (toy,) = printed(capsys, "toy", "fork.py", "--problem", "bimodal", "--updates", 500)
    assert toy["w1"] < 0.3
    tool("watch", folder, "--seconds", 1, "--output", tmp_path / "film.mp4")
    assert "1.0 s of Phoenix" in capsys.readouterr().out


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_algorithm_written_for_version_0_1_runs_in_any_script(name, fork, tmp_path):
    script = fork(with_algorithm(source(f"{name}.py"), source("tests/fixtures/block-0.1.txt")))
    folder = script.train(tiny(script, tmp_path / "run", total_timesteps=120, eval_episodes=0))
    assert tools.load(folder).return_distribution(random_batch().obs)[0].shape == (8, 8, 32)


def test_a_whole_copy_from_version_0_1_is_told_how_to_upgrade(tmp_path):
    (tmp_path / "old.py").write_text("from utils.replay import Batch, ReplayBuffer, move, replace_file\n")
    assert "paste its algorithm into a new copy" in refusal("params", tmp_path / "old.py")


@pytest.mark.parametrize(
    ("base", "recipes", "flags"),
    [("c51_atari.py", [ENCODER, "Double Q"], {}), ("vf_atari.py", [ENCODER], {"variant": "ivf"})],
)
def test_batchnorm_learns_only_in_the_loss_and_reaches_every_copy(base, recipes, flags, fork, tmp_path):
    script = fork(cooked(*recipes, base=base))
    folder = script.train(tiny(script, tmp_path / "run", average_steps=0, tau=1, eval_episodes=1, **flags))
    parts = saved(folder)["parts"]
    assert parts["agent"]["encoder.layers.3.num_batches_tracked"] == 20  # once an update: never by acting or a target
    assert parts["agent"]["encoder.layers.3.running_mean"].abs().min() > 0
    torch.testing.assert_close([parts["target"], weights(folder)], [parts["agent"]] * 2, rtol=0, atol=0)
    agent, obs = tools.load(folder), random_batch().obs
    torch.testing.assert_close(agent.q_values(obs)[:1], agent.q_values(obs[:1]))


def test_a_target_with_batchnorm_keeps_the_statistics_that_it_was_given(fork, tmp_path):
    script = fork(cooked(ENCODER))
    folder = script.train(tiny(script, tmp_path / "run", target_network_frequency=10**6, eval_episodes=0))
    assert saved(folder)["parts"]["target"]["encoder.layers.3.num_batches_tracked"] == 0


def test_an_encoders_flag_reaches_the_count(fork, capsys):
    fork(cooked(ENCODER))
    (sizes,) = printed(capsys, "params", "fork.py", "--kernel", 1)
    assert sizes["encoder"] == 257 * 16 + 17 * 32 + 2 * 32 + 2 * 289 * 32 + 801 * 144 + 2 * 144


def test_a_diagnostic_is_charted_as_its_mean(fork, tmp_path):
    script = fork(cooked("A logged diagnostic"))
    folder = script.train(tiny(script, tmp_path / "run", learning_rate=1e-9, eval_episodes=0))
    assert chart(folder, "losses/entropy") == [(400, pytest.approx(np.log(51), abs=0.15))]


@pytest.mark.parametrize(
    ("schedule", "rate"),
    [
        ("LinearLR(optimizer, 1, 0.1, total_iters=30)", 5e-4 * (1 - 0.9 * 20 / 30)),
        ("LambdaLR(optimizer, lambda update: np.cos(update / 20))", 5e-4 * np.cos(1)),  # NumPy's numbers
    ],
)
def test_a_schedule_goes_on_where_it_stopped(schedule, rate, fork, tmp_path):
    script = fork(edited(cooked(SCHEDULE), ("LinearLR(optimizer, 1, 0.1, total_iters=10_000)", schedule)))
    stop_at(240, script, tiny(script, tmp_path / "run", eval_episodes=0))
    folder = resume(script, tmp_path / "run")
    assert saved(folder)["parts"]["optimizer"]["param_groups"][0]["lr"] == pytest.approx(rate)


def test_an_array_in_the_state_comes_back(fork, tmp_path):
    script = fork(cooked("Priorities"))
    stop_at(240, script, tiny(script, tmp_path / "run", eval_episodes=0))
    before = saved(tmp_path / "run")["parts"]["priorities"]
    stop_at(2, script, script.Args(resume=str(tmp_path / "run")))
    assert len(set(before)) > 20 and (saved(tmp_path / "run")["parts"]["priorities"] != before).sum() == 2


def test_a_part_that_cannot_be_saved_or_was_not_is_named(fork, tmp_path):
    script = fork(edited(cooked(), ("    state = {\n", '    state = {\n        "count": 3,\n')))
    with pytest.raises(InputError, match="'count' cannot be saved"):
        script.train(tiny(script, tmp_path / "run"))
    assert not (tmp_path / "run").exists()
    stop_at(100, script := fork(cooked()), tiny(script, tmp_path / "run"))
    with pytest.raises(InputError, match="older than the script's 'schedule'"):
        resume(fork(cooked(SCHEDULE)), tmp_path / "run")


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_model_is_not_played_by_code_that_computes_something_else(name, fork, tmp_path, capsys):
    code = source(f"{name}.py")
    script = fork(code)
    folder = script.train(tiny(script, tmp_path / "a run", total_timesteps=120, eval_episodes=1))
    fork(edited(code, TANH))
    for path in folder, folder / "model.pt":
        assert refusal("eval", path).endswith(f"add --script '{folder / 'fork.py'}'")
    assert "does not compute" in refusal("watch", shutil.copy(folder / "model.pt", tmp_path / "alone.pt"))
    scores = read_json(folder / "result.json")["eval_returns"]
    assert printed(capsys, "eval", folder, "--episodes", 1, "--script", folder / "fork.py")["returns"] == scores
    fork(edited(code, ("losses.mean().backward()", "losses.sum().backward()"), NEW_FIELD))
    assert printed(capsys, "eval", folder, "--episodes", 1)["returns"] == scores


def test_an_edit_of_the_distribution_alone_is_noticed(fork, tmp_path):
    code = source("nfdrl_atari.py")
    stop_at(100, script := fork(code), tiny(script, tmp_path / "run"))
    fork(edited(code, ("half_range.clamp(-9, 9).exp()", "nn.functional.softplus(half_range)")))
    assert "does not compute" in refusal("eval", tmp_path / "run")


def test_an_agent_that_samples_as_it_acts_is_recognised_and_repeats(fork, tmp_path, capsys):
    script = fork(edited(cooked(), ("return masses @ self.atoms", "return torch.rand_like(masses) @ self.atoms")))
    folder = script.train(tiny(script, tmp_path / "run", total_timesteps=120, max_episode_frames=600))
    scores = read_json(folder / "result.json")["eval_returns"]
    assert printed(capsys, "eval", folder, "--episodes", 2)["returns"] == scores


def test_a_field_that_came_or_went_is_named_and_a_changed_default_is_ignored(fork, tmp_path):
    folder = tmp_path / "run"
    stop_at(100, script := fork(cooked()), tiny(script, folder, eval_episodes=0))
    before = snapshot(folder)
    newer = edited(cooked(), NEW_FIELD, ("gamma: Fraction = 0.99", "gamma: Fraction = 0.5"))
    with pytest.raises(InputError, match="older than --bonus"):
        resume(fork(newer), folder)
    fork(edited(newer, ("return masses @ self.atoms", "return masses @ self.atoms + self.args.bonus")))
    assert "older than --bonus" in refusal("eval", folder) and snapshot(folder) == before

    command_line(fork(newer), "--resume", folder, "--bonus", 0.5)
    assert read_json(folder / "config.json")["args"].items() >= {"bonus": 0.5, "gamma": 0.99}.items()
    with pytest.raises(InputError, match=r"trained with --bonus 0\.5, which this script does not have"):
        resume(fork(cooked()), folder, total_timesteps=500)
    assert tools.load(folder).args.gamma == 0.99


def test_a_folders_script_runs_only_when_named(c51_run, tmp_path):
    folder, mark = shutil.copytree(c51_run, tmp_path / "downloaded"), tmp_path / "it ran"
    (folder / "fork.py").write_text(f"open({str(mark)!r}, 'w').close()\nfrom c51_atari import *\n")
    model = torch.load(folder / "model.pt")
    for name in "fork.py", str(folder / "fork.py"):
        torch.save(model | {"script": name}, folder / "model.pt")
        assert "--script" in refusal("eval", folder) and not mark.exists()
    assert "do not fit" in refusal("eval", folder, "--script", ROOT / "vf_atari.py")
    tool("eval", folder, "--script", folder / "fork.py", "--episodes", 1, "--json")
    assert mark.exists()
