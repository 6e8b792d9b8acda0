import json
import shutil

import pytest
import torch
from helpers import read_json, read_lines, refusal, saved, tiny, tool

import tools


def test_a_folder_or_a_model_repeats_the_runs_own_evaluation(script, tmp_path, capsys, monkeypatch):
    settings = {"total_timesteps": 120, "max_episode_frames": 600, "eval_epsilon": 0.5}
    monkeypatch.setattr("utils.calibration.states_to_keep", lambda episodes: 10)  # Value Forcing's are slow
    folder = script.train(tiny(script, tmp_path / "a run", gamma=0.5, **settings))
    returns = read_json(folder / "result.json")["eval_returns"]
    assert any(returns)
    for source in f"{folder}/", shutil.copy(folder / "model.pt", tmp_path / "my model.pt"):
        capsys.readouterr()
        tool("eval", source, "--episodes", 2, "--json")
        printed = json.loads(capsys.readouterr().out)
        assert (printed["game"], printed["returns"]) == ("Phoenix", returns)
        assert printed["calibration"] == read_lines(folder / "evaluations.jsonl")[-1]["calibration"]
        assert printed["calibration"]["crps"] > 0


def test_the_summary_counts_capped_games(c51_run, capsys):
    tool("eval", c51_run, "--episodes", 3, "--cvar-alpha", 0.5, "--seed", 7)
    printed = capsys.readouterr().out
    assert "cap 200 frames" in printed and "3 of 3 games" in printed and "95% interval" in printed
    assert "--cvar-alpha must be" in refusal("eval", c51_run, "--cvar-alpha", 2)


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
    (folder / "progress.json").unlink()
    shutil.rmtree(folder / "checkpoint")
    assert "no checkpoint yet" in refusal(command, folder)
    (folder / "config.json").write_text('{"format": 3}')
    assert "format 3" in refusal(command, folder)


def test_an_unfinished_run_plays_its_last_checkpoint_and_says_so(stopped, tmp_path, capsys):
    torch.testing.assert_close(tools.load(stopped).state_dict(), saved(stopped)["parts"]["agent"], rtol=0, atol=0)
    tool("eval", stopped, "--episodes", 1)
    tool("watch", stopped, "--seconds", 1, "--output", tmp_path / "film.mp4")
    assert capsys.readouterr().out.count("the weights of step 220, of an unfinished 400") == 2
