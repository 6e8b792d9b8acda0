import numpy as np
import pandas as pd
import pytest
from helpers import read_games, read_json, snapshot, tiny_flags

from results import study

FLAGS = " ".join(tiny_flags("env_id", "total_timesteps"))


def test_every_planned_run_has_valid_flags_and_its_own_folder(tmp_path):
    first_seed = [trial for trials in study.PARTS.values() for trial in trials if trial.seed == 1]
    on_qbert = [study.job_for(trial, tmp_path) for trial in first_seed if trial.game == "Qbert"]
    assert len({job.folder for job in on_qbert}) == len(on_qbert) == 10
    assert [len(trials) for trials in study.PARTS.values()] == [55, 20, 15]


def test_it_carries_on_from_the_table_alone_and_reports_a_failure(tmp_path, monkeypatch):
    agents = {"c51": f"c51_atari.py {FLAGS}", "broken": f"c51_atari.py {FLAGS} --learning-rate 1e30"}
    monkeypatch.setattr(study, "AGENTS", agents)
    monkeypatch.setattr(study, "PARTS", {"part": study.trials(list(agents), "compact", ["Phoenix"], [1])})
    monkeypatch.setattr(study, "STEPS", 400)
    command = ["part", "--tables", str(tmp_path / "tables"), "--output"]
    study.main([*command, str(tmp_path / "first"), "--runs", "1"])
    (run,) = (tmp_path / "first").glob("Phoenix*")
    (row,) = pd.read_csv(tmp_path / "tables/part.csv").itertuples()
    assert (row.agent, row.frames, row.eval_truncated, row.eval_return_capped_as_random) == ("c51", 1600, 2, 761.4)
    assert read_json(run / "config.json")["args"]["threads"] == 1  # though it had every core to itself
    assert row.eval_return == np.mean(read_json(run / "result.json")["eval_returns"])
    assert row.train_return_last_million == np.mean([game["return"] for game in read_games(run)])
    assert pd.read_csv(tmp_path / "tables/part-curves.csv")["frames"].tolist() == [448, 832, 1216, 1600]

    before = snapshot(tmp_path / "tables")
    with pytest.raises(SystemExit, match=r"1 runs failed.*finite"):
        study.main([*command, str(tmp_path / "second")])
    assert [path.name.split("__")[1] for path in (tmp_path / "second").glob("Phoenix*")] == ["broken"]
    assert snapshot(tmp_path / "tables") == before


def test_a_run_of_other_code_is_refused_and_one_of_the_same_code_is_recorded(tmp_path, monkeypatch):
    monkeypatch.setattr(study, "AGENTS", {"c51": f"c51_atari.py {FLAGS}"})
    monkeypatch.setattr(study, "PARTS", {"part": study.trials(["c51"], "compact", ["Phoenix"], [1])})
    monkeypatch.setattr(study, "STEPS", 400)
    command = ["part", "--output", str(tmp_path / "runs"), "--tables"]
    study.main([*command, str(tmp_path / "first")])
    (ran,) = tmp_path.glob("runs/*/c51_atari.py")
    ran.write_text(ran.read_text() + "# a comment\n")
    study.main([*command, str(tmp_path / "second")])
    assert (tmp_path / "second/part.csv").read_bytes() == (tmp_path / "first/part.csv").read_bytes()
    ran.write_text(ran.read_text() + "SOMETHING = 1\n")
    with pytest.raises(SystemExit, match=r"trained by another c51_atari\.py"):
        study.main([*command, str(tmp_path / "third")])
    assert not (tmp_path / "third").exists()
