import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, read_games, read_json, refusal, snapshot, tiny_flags, tool

from tools import study

FLAGS = " ".join(tiny_flags("env_id", "total_timesteps"))


def test_every_planned_run_has_valid_flags_and_its_own_folder(tmp_path):
    first_seed = [trial for trials in study.PARTS.values() for trial in trials if trial.seed == 1]
    on_qbert = [study.job_for(trial, study.STEPS, tmp_path) for trial in first_seed if trial.game == "Qbert"]
    assert len({job.folder for job in on_qbert}) == len(on_qbert) > 0


@pytest.mark.parametrize("part", study.PARTS)
def test_a_published_table_holds_the_planned_runs_and_no_other(part):
    assert study.rows_in(ROOT / "results" / f"{part}.csv").keys() == set(study.PARTS[part])


def test_it_carries_on_from_the_table_alone_and_reports_a_failure(tmp_path, monkeypatch):
    agents = {"c51": f"c51_atari.py {FLAGS}", "broken": f"c51_atari.py {FLAGS} --learning-rate 1e30"}
    monkeypatch.setattr(study, "AGENTS", agents)
    monkeypatch.setattr(study, "PARTS", {"part": study.trials(list(agents), "compact", ["Phoenix"], [1])})
    monkeypatch.setattr(study, "STEPS", 400)
    command = ["study", "part", "--tables", str(tmp_path / "tables"), "--output"]
    tool(*command, str(tmp_path / "first"), "--runs", "1")
    (run,) = (tmp_path / "first").glob("Phoenix*")
    (row,) = pd.read_csv(tmp_path / "tables/part.csv").itertuples()
    assert (row.agent, row.frames, row.eval_truncated, row.eval_return_capped_as_random) == ("c51", 1600, 2, 761.4)
    assert read_json(run / "config.json")["args"]["threads"] == 1  # though it had every core to itself
    assert row.eval_return == np.mean(read_json(run / "result.json")["eval_returns"])
    assert row.train_return_last_million == np.mean([game["return"] for game in read_games(run)])
    assert pd.read_csv(tmp_path / "tables/part-curves.csv")["frames"].tolist() == [448, 832, 1216, 1600]

    before = snapshot(tmp_path / "tables")
    assert "1 of 1 runs failed" in refusal(*command, tmp_path / "second")
    assert [path.name.split("__")[1] for path in (tmp_path / "second").glob("Phoenix*")] == ["broken"]
    assert snapshot(tmp_path / "tables") == before


def test_a_run_of_other_code_is_refused_and_one_of_the_same_code_is_recorded(tmp_path, monkeypatch):
    monkeypatch.setattr(study, "AGENTS", {"c51": f"c51_atari.py {FLAGS}"})
    monkeypatch.setattr(study, "PARTS", {"part": study.trials(["c51"], "compact", ["Phoenix"], [1])})
    monkeypatch.setattr(study, "STEPS", 400)
    command = ["study", "part", "--output", str(tmp_path / "runs"), "--tables"]
    tool(*command, str(tmp_path / "first"))
    (ran,) = tmp_path.glob("runs/*/c51_atari.py")
    ran.write_text(ran.read_text() + "# a comment\n")
    tool(*command, str(tmp_path / "second"))
    assert (tmp_path / "second/part.csv").read_bytes() == (tmp_path / "first/part.csv").read_bytes()
    ran.write_text(ran.read_text() + "SOMETHING = 1\n")
    with pytest.raises(SystemExit, match=r"trained by another c51_atari\.py"):
        tool(*command, str(tmp_path / "third"))
    assert not (tmp_path / "third").exists()
