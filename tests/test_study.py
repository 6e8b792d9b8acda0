import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, read_games, read_json, refusal, snapshot, stop_at, tiny_flags, tool

from tools import study
from tools.lib import scripts, trials

FLAGS = " ".join(tiny_flags("env_id", "total_timesteps"))


@pytest.fixture
def planned(monkeypatch, forked_jobs):
    """Replaces the study with one part, of runs of 400 steps on Qbert."""

    def replace(agents, **size):
        monkeypatch.setattr(trials, "AGENTS", {name: f"c51_atari.py {FLAGS} {own}" for name, own in agents.items()})
        monkeypatch.setattr(trials, "PARTS", {"part": trials.grid(list(agents), ["Qbert"], [1], steps=400, **size)})

    return replace


def test_every_planned_agent_has_valid_flags_and_its_own_folder(tmp_path):
    every = {trial: steps for part in trials.PARTS.values() for trial, steps in part.items()}
    chosen = [trial for trial in every if (trial.game, trial.seed) == ("Qbert", 1)]
    assert len({study.job_for(trial, every[trial], tmp_path).folder for trial in chosen}) == len(chosen) > 0


@pytest.mark.parametrize("part", trials.PARTS)
def test_a_published_table_holds_only_planned_runs_and_all_of_fixed_size(part):
    frames, planned = study.frames_in(ROOT / "results" / f"{part}.csv"), trials.PARTS[part]
    assert frames.keys() <= planned.keys()
    assert all(frames[trial] == 4 * steps for trial, steps in planned.items() if trial.encoder != "pooled")


def test_the_first_pooled_run_is_the_default_command_whole(tmp_path):
    trial, steps = next(pair for pair in trials.PARTS["atari5"].items() if pair[0].encoder == "pooled")
    script = scripts.load("nfdrl_atari.py")
    args = scripts.parse_flags(script, study.job_for(trial, steps, tmp_path).flags)
    assert args == script.Args(exp_name="nfdrl", threads=1)
    args = scripts.parse_flags(script, study.job_for(trial, steps, tmp_path, on_gpu=True).flags)
    assert args == script.Args(exp_name="nfdrl")  # one thread for the games would leave a GPU idle


def test_it_carries_on_from_the_table_alone_and_reports_a_failure(tmp_path, planned):
    planned({"c51": "", "broken": "--learning-rate 1e30"}, encoder="compact")
    command = ["study", "all", "--tables", str(tmp_path / "tables"), "--output"]
    tool(*command, str(tmp_path / "first"), "--runs", "1")
    (run,) = (tmp_path / "first").glob("Qbert*")
    (row,) = pd.read_csv(tmp_path / "tables/part.csv").itertuples()
    assert (row.agent, row.frames, row.eval_truncated, row.eval_return_capped_as_random) == ("c51", 1600, 2, 163.9)
    assert (row.parameters, row.budget) == (192_146, 208_568)  # on Qbert, and on Phoenix
    assert read_json(run / "config.json")["args"]["threads"] == 1  # though it had every core to itself
    assert row.hardware == read_json(run / "config.json")["hardware"]["cpu"]
    assert row.eval_return == np.mean(read_json(run / "result.json")["eval_returns"])
    assert row.train_return_last_million == np.mean([game["return"] for game in read_games(run)])
    assert pd.read_csv(tmp_path / "tables/part-curves.csv")["frames"].tolist() == [448, 832, 1216, 1600]

    before = snapshot(tmp_path / "tables")
    assert "1 of 1 runs failed" in refusal(*command, tmp_path / "second")
    assert [path.name.split("__")[1] for path in (tmp_path / "second").glob("Qbert*")] == ["broken"]
    assert snapshot(tmp_path / "tables") == before


def test_a_stopped_run_gives_its_evaluations_and_never_replaces_one_that_went_further(tmp_path, planned):
    planned({"c51": "--eval-frames 600 1000 --average-steps 0"}, budget=40_000)
    (trial,), table, script = trials.PARTS["part"], tmp_path / "part.csv", scripts.load("c51_atari.py")

    def recorded_after_a_stop(evaluations, output):
        job = study.job_for(trial, 400, tmp_path / output)
        args = scripts.parse_flags(script, [*job.flags, f"--run-dir={job.folder}"])
        stop_at(100 + 300 * evaluations, script, args)  # each takes 100 steps of training, and counts as 200 more
        study.record(trial, job.folder, table)
        return pd.read_csv(table)[["budget", "frames"]].to_numpy().tolist()

    assert recorded_after_a_stop(2, "further") == [[40_000, 600], [40_000, 1000]]
    assert recorded_after_a_stop(1, "behind") == [[40_000, 600], [40_000, 1000]]
    tool("study", "part", "--tables", tmp_path, "--output", tmp_path / "behind")
    assert pd.read_csv(table)["frames"].tolist() == [600, 1000, 1600]


def test_a_run_of_other_code_is_refused_and_one_of_the_same_code_is_recorded(tmp_path, planned):
    planned({"c51": ""})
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


def test_it_keeps_the_models_that_ship_and_no_others(tmp_path, planned):
    planned({"c51": "", "nfdrl": ""})
    tool("study", "part", "--tables", tmp_path, "--output", tmp_path / "runs")
    (kept,), (trained,) = tmp_path.glob("models/*"), tmp_path.glob("runs/Qbert__nfdrl*/model.pt")
    assert kept.name == "nfdrl-Qbert.pt" and kept.read_bytes() == trained.read_bytes()
