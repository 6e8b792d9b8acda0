"""Stored runs keep opening. Each format's archive holds a run of each script, stopped at step 100 of 200, the Q values
of its saved weights, and a complete run. Never make an archive again."""

import json
import zipfile

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_one_whole_run, chart, read_json, refusal, resume, saved, snapshot, source, tool

import c51_atari
import nfdrl_atari
import tools
from utils import InputError, atari
from utils.run_folder import FORMAT, RunFolder, code_digest


def unpacked(number, folder):
    zipfile.ZipFile(ROOT / "tests" / "fixtures" / f"format-{number}.zip").extractall(folder)
    return folder


@pytest.fixture(params=range(1, FORMAT + 1))
def archive(request, tmp_path):
    return unpacked(request.param, tmp_path)


def test_a_stopped_run_opens_and_resumes_as_it_was_trained(script, archive, capsys):
    folder, obs = archive / script.__name__, atari.Atari(atari.Protocol("Phoenix"), np.array([0])).obs
    wanted, args = read_json(archive / "q_values.json")[script.__name__], read_json(folder / "config.json")["args"]
    assert tools.load(folder).q_values(torch.from_numpy(obs))[0].tolist() == pytest.approx(wanted, abs=1e-4)
    resume(script, folder)
    assert "from step 100 " in capsys.readouterr().out
    assert_one_whole_run(folder, 200, 7)
    assert chart(folder, "charts/epsilon")[-1] == (200, pytest.approx(0.01))  # today's schedule would be near 1
    assert read_json(folder / "config.json")["args"].items() >= args.items()
    assert saved(folder)["parts"]["replay"]["chunks"][0][:2] == (0, 104)


def test_a_complete_run_evaluates_and_reports(archive, capsys):
    tool("eval", archive / "complete", "--episodes", 2, "--json")
    assert json.loads(capsys.readouterr().out)["returns"] == read_json(archive / "complete/result.json")["eval_returns"]
    tool("report", archive / "complete", archive / "c51_atari", "--output", archive / "report")
    printed = capsys.readouterr().out
    assert "160,912" in printed and "step 100 of 200" in printed


def test_a_complete_run_of_format_1_has_no_replay_to_go_on_with(tmp_path):
    folder = unpacked(1, tmp_path) / "complete"
    before = snapshot(folder)
    with pytest.raises(InputError, match=r"kept no replay.*--init-from"):
        resume(nfdrl_atari, folder, total_timesteps=400)
    assert snapshot(folder) == before


def test_logs_of_format_1_are_not_overwritten_when_the_checkpoint_is_gone(tmp_path):
    folder = unpacked(1, tmp_path) / "c51_atari"
    (folder / "checkpoint").rename(tmp_path / "elsewhere")
    with pytest.raises(InputError, match=r"state\.pt is gone"):
        resume(c51_atari, folder)


def test_a_model_of_format_1_cannot_vouch_for_a_new_flag(tmp_path):
    fork = source("nfdrl_atari.py").replace("    # ---- Learning\n", "    # ---- Learning\n    bonus: float = 0.5\n")
    (tmp_path / "fork.py").write_text(fork, "utf-8")
    assert "older than --bonus" in refusal("eval", unpacked(1, tmp_path) / "complete", "--script", tmp_path / "fork.py")


def test_a_line_that_is_still_being_written_is_no_damage(stopped):
    games = RunFolder(stopped).games()
    with (stopped / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2')
    assert RunFolder(stopped).games() == games != []


def test_a_digest_ignores_comments_and_the_wheels_imports(tmp_path):
    digests = []
    for code in "from utils import a\nx = 1", "from nfdrl.utils import a\nx=1  # one", "from utils import a\nx = 2":
        (tmp_path / "script.py").write_text(code)
        digests.append(code_digest(tmp_path / "script.py"))
    assert digests[0] == digests[1] != digests[2]
