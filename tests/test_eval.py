import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import read_json, refusal, tiny, tool

import c51_atari
from tools import eval as evaluation
from tools import runs
from utils import atari


def test_a_folder_or_a_model_repeats_the_runs_own_evaluation(script, tmp_path, capsys):
    settings = {"total_timesteps": 120, "max_episode_frames": 600, "eval_epsilon": 0.5}
    folder = script.train(tiny(script, tmp_path / "a run", bf16=False, **settings))
    returns = read_json(folder / "result.json")["eval_returns"]
    assert any(returns)
    for source in f"{folder}/", shutil.copy(folder / "model.pt", tmp_path / "my model.pt"):
        capsys.readouterr()
        tool("eval", source, "--episodes", 2, "--json")
        printed = json.loads(capsys.readouterr().out)
        assert (printed["game"], printed["returns"]) == ("Phoenix", returns)


def test_the_summary_counts_capped_games(c51_run, capsys):
    tool("eval", c51_run, "--episodes", 3, "--cvar-alpha", 0.5, "--seed", 7)
    printed = capsys.readouterr().out
    assert "cap 200 frames" in printed and "3 of 3 games" in printed and "95% interval" in printed
    assert "--cvar-alpha must be" in refusal("eval", c51_run, "--cvar-alpha", 2)


def test_returns_stop_at_terminals_and_are_unknown_near_the_cap():
    returns = evaluation.discounted_returns([1, 0, 1, 1, 1], [False, False, True, False, False], 0.5)
    np.testing.assert_equal(returns, [1.25, 0.5, 1, np.nan, np.nan])


def test_calibration_counts_the_returns_under_each_quantile():
    """With no discount a return is one reward, 0 or 1. This agent says −1, 0.5 and 2, with odds 0.2, 0.6 and 0.2."""
    belief = torch.tensor([[-1, 0.5, 2], [0.2, 0.6, 0.2]])[:, None, None].expand(2, 1, 6, 3)
    agent, protocol = SimpleNamespace(return_distribution=lambda obs: belief), atari.Protocol("Qbert", max_frames=800)
    (game,) = atari.play(lambda obs: np.array([3]), protocol, 1, seed=0, epsilon=0)
    unpaid = np.mean([step.rewards[0] == 0 for _, step in atari.retrace(protocol, game)])
    shares = np.mean(evaluation.under_quantiles(agent, c51_atari.Args(gamma=0), protocol, game), 0)
    assert unpaid < 1 and shares.tolist() == [0, unpaid, unpaid, unpaid, 1]


@pytest.mark.parametrize("command", ["eval", "watch", "report"])
def test_missing_empty_unfinished_and_damaged_folders_get_one_line(command, c51_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "does not exist" in refusal(command, tmp_path / "absent")
    assert "holds no run" in refusal(command, tmp_path)
    folder = shutil.copytree(c51_run, tmp_path / "a run")
    for content in b"", b"[]", (folder / "model.pt").read_bytes()[:9999]:
        for name in "model.pt", "result.json":
            (folder / name).write_bytes(content)
        assert "damaged" in refusal(command, folder)
    for name in "model.pt", "result.json":
        (folder / name).unlink()
    assert "unfinished" in refusal(command, folder)
    (folder / "config.json").write_text('{"format": 2}')
    assert "format 2" in refusal(command, folder)


def test_a_folders_script_runs_only_when_named(c51_run, tmp_path):
    folder, mark = shutil.copytree(c51_run, tmp_path / "downloaded"), tmp_path / "it ran"
    (folder / "fork.py").write_text(f"open({str(mark)!r}, 'w').close()\nfrom c51_atari import *\n")
    model = torch.load(folder / "model.pt")
    for name in "fork.py", str(folder / "fork.py"):
        torch.save(model | {"script": name}, folder / "model.pt")
        assert "--script" in refusal("eval", folder) and not mark.exists()
    assert "do not fit" in refusal("eval", folder, "--script", "vf_atari.py")
    tool("eval", folder, "--script", folder / "fork.py", "--episodes", 1, "--json")
    assert mark.exists()


def test_tools_and_scripts_agree_on_what_is_not_part_of_an_experiment():
    assert {*c51_atari.FREE_ON_RESUME, "run_dir", "wandb_project_name", "wandb_entity"} == runs.OPERATIONAL
    assert runs.FORMAT == c51_atari.FORMAT
