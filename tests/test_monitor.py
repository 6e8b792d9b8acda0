import copy
import json
import os
import random
import shutil
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import filelock
import forked
import numpy as np
import pytest
import torch
from helpers import (
    assert_one_whole_run,
    chart,
    read_games,
    read_json,
    read_lines,
    resume,
    resuming,
    saved,
    snapshot,
    stop_at,
    tiny,
    tiny_flags,
    weights,
)

import c51_atari
import nfdrl_atari
from utils import InputError, monitor
from utils.replay import ReplayBuffer

KILLS = int(os.environ.get("KILLS", "3"))


def updates_of(script, monkeypatch):
    """From now on, each update's batch and loss, and the networks that it met."""
    seen, backward = [], script.backward

    def recording(agent, target, batch):
        losses = backward(agent, target, batch)
        seen.append(copy.deepcopy((batch[:5], losses, agent.state_dict(), target.state_dict())))
        return losses

    monkeypatch.setattr(script, "backward", recording)
    return seen


def test_a_resume_halfway_through_the_decay_goes_on_as_if_nothing_happened(script, tmp_path, monkeypatch):
    """Every later update is compared with that of a run that never stopped.

    A resume starts fresh games, so both runs are held to the transitions from before the cut.
    """
    seen, sample = updates_of(script, monkeypatch), ReplayBuffer.sample
    monkeypatch.setattr(ReplayBuffer, "sample", lambda self, size: sample(before_the_cut(self), size))
    settings = {"exploration_steps": 400, "end_e": 0.01, "eval_episodes": 0, "tau": 0.5}
    script.train(tiny(script, tmp_path / "whole", **settings))
    whole = seen.copy()
    stop_at(200, script, tiny(script, tmp_path / "cut", **settings))
    seen.clear()
    resume(script, tmp_path / "cut")
    assert len(seen) == 13
    torch.testing.assert_close(seen, whole[7:], rtol=0, atol=0)
    torch.testing.assert_close(weights(tmp_path / "cut"), weights(tmp_path / "whole"), rtol=0, atol=0)
    assert dict(chart(tmp_path / "cut", "charts/epsilon")) == pytest.approx({200: 0.51, 400: 0.015}, abs=1e-3)
    assert_one_whole_run(tmp_path / "cut", 400, 20)


def before_the_cut(buffer):
    """Whole games end at step 200, and they fill the first 204 slots."""
    view = copy.copy(buffer)
    view.span = buffer.span.clamp(max=204)
    return view


def test_an_extended_run_makes_the_updates_of_one_that_was_stopped_there(tmp_path, monkeypatch):
    """The scripts share this code. NFDRL's loss draws random numbers, so it would show any that an evaluation took."""
    seen = updates_of(nfdrl_atari, monkeypatch)
    stop_at(220, nfdrl_atari, tiny(nfdrl_atari, tmp_path / "stopped", eval_episodes=0))
    resume(nfdrl_atari, tmp_path / "stopped")
    stopped = seen.copy()
    seen.clear()
    nfdrl_atari.train(tiny(nfdrl_atari, tmp_path / "extended", eval_episodes=1, total_timesteps=220))
    resume(nfdrl_atari, tmp_path / "extended", total_timesteps=400)
    torch.testing.assert_close(seen, stopped, rtol=0, atol=0)
    assert_one_whole_run(tmp_path / "extended", 400, 20)
    assert [past["frames"] for past in read_lines(tmp_path / "extended/evaluations.jsonl")] == [880, 1600]


def test_an_extension_is_remembered_and_a_shortening_refused(stopped):
    stop_at(20, c51_atari, resuming(c51_atari, stopped, total_timesteps=480))
    with pytest.raises(InputError, match="--total-timesteps would change the experiment: this run has 480"):
        resume(c51_atari, stopped, total_timesteps=400)
    assert_one_whole_run(resume(c51_atari, stopped), 480, 25)


def test_a_run_that_was_told_to_drop_its_replay_points_to_init_from(tmp_path):
    c51_atari.train(tiny(c51_atari, tmp_path, keep_replay=False, eval_episodes=0))
    assert [path.name for path in (tmp_path / "checkpoint").iterdir()] == ["state.pt"]
    with pytest.raises(InputError, match="--init-from"):
        resume(c51_atari, tmp_path, total_timesteps=500)


def test_a_new_run_starts_from_a_model_and_resumes_without_it(c51_run, tmp_path, monkeypatch):
    model, seen = shutil.copy(c51_run / "model.pt", tmp_path), updates_of(c51_atari, monkeypatch)
    stop_at(100, c51_atari, tiny(c51_atari, tmp_path / "run", init_from=model, seed=2, eval_episodes=0))
    torch.testing.assert_close([dict(network) for network in seen[0][2:]], [weights(c51_run)] * 2, rtol=0, atol=0)
    with pytest.raises(InputError, match=r"do not fit this agent.* 8 actions"):
        c51_atari.train(tiny(c51_atari, tmp_path / "other", init_from=model, env_id="Qbert"))
    os.remove(model)
    assert_one_whole_run(resume(c51_atari, tmp_path / "run"), 400, 20)


def test_an_evaluation_on_the_way_is_that_of_a_shorter_run_and_changes_nothing(tmp_path, monkeypatch):
    scored, evaluate = [], monitor.models.evaluate
    monkeypatch.setattr(monitor.models, "evaluate", lambda agent, *rest: scored.append(agent) or evaluate(agent, *rest))
    settings = {"average_steps": 64, "eval_episodes": 1}
    looked = nfdrl_atari.train(tiny(nfdrl_atari, tmp_path / "looked", eval_frames=(100, 960, 1500), **settings))
    plain = nfdrl_atari.train(tiny(nfdrl_atari, tmp_path / "plain", average_steps=64, eval_episodes=0))
    short = nfdrl_atari.train(tiny(nfdrl_atari, tmp_path / "short", total_timesteps=240, **settings))
    torch.testing.assert_close(weights(looked), weights(plain), rtol=0, atol=0)
    torch.testing.assert_close(dict(scored[0].state_dict()), weights(short), rtol=0, atol=0)
    early, last = read_lines(looked / "evaluations.jsonl")  # 100 is before learning, and 1500 inside the last average
    assert (early["frames"], early["returns"]) == (960, read_json(short / "result.json")["eval_returns"])
    assert chart(looked, "eval/mean_return") == [(240, early["returns"][0]), (400, last["returns"][0])]


def test_an_evaluation_that_a_stop_cut_short_is_made_on_resume(tmp_path):
    stop_at(260, c51_atari, tiny(c51_atari, tmp_path, eval_frames=(960,), average_steps=64, eval_episodes=1))
    assert saved(tmp_path)["step"] == 240 and not read_lines(tmp_path / "evaluations.jsonl")
    resume(c51_atari, tmp_path)
    assert [past["frames"] for past in read_lines(tmp_path / "evaluations.jsonl")] == [960, 1600]


def test_no_transition_spans_the_cut(stopped):
    stop_at(20, c51_atari, resuming(c51_atari, stopped))
    buffer = ReplayBuffer(457, 2, 1, 0.99, torch.device("cpu"))
    buffer.load(stopped / "checkpoint", saved(stopped)["parts"]["replay"])
    ids = torch.arange(buffer.count)
    batch = buffer.transitions(ids[buffer.usable(ids)])
    assert len(batch.obs) == 240 and torch.equal(batch.obs[:, 1:], batch.next_obs[:, :-1])
    assert (batch.obs[:, 2].flatten(1).sum(1) == 0).sum() == 8  # first screens: three games each, and the fresh pair


def test_tensorboard_reads_quick_resumes_in_order_whatever_their_hosts(tmp_path, monkeypatch):
    """Within one second, its files sort by host and process, which say nothing about which came first."""
    hosts, slept = iter("edcba"), []
    monkeypatch.setattr(time, "sleep", slept.append)
    monkeypatch.setattr(time, "time", lambda: 1.8e9 + sum(slept))  # a machine on which all else takes no time
    monkeypatch.setattr(socket, "gethostname", lambda: next(hosts))
    stop_at(80, c51_atari, tiny(c51_atari, tmp_path, max_episode_frames=100))
    for _ in range(3):
        stop_at(60, c51_atari, resuming(c51_atari, tmp_path))
    resume(c51_atari, tmp_path)
    assert "".join(path.name.split(".")[4] for path in sorted(tmp_path.glob("events.*"))) == "edcba"
    assert_one_whole_run(tmp_path, 400, 20)


def test_kills_at_random_moments_lose_one_interval_at_most(tmp_path, tmp_path_factory):
    """Every other kill waits for a save to begin. Set KILLS=51 for a longer trial."""
    rng, steps, interval = random.Random(0), 400 + 300 * KILLS, 0.1
    flags = tiny_flags("end_e", total_timesteps=steps, checkpoint_seconds=interval, buffer_size=500, eval_episodes=0)
    inside = 0
    for kill in range(KILLS):
        words = ["--resume", tmp_path] if kill else ["--run-dir", tmp_path, *flags]
        with (tmp_path_factory.mktemp("logs") / "log").open("w+") as log:
            process = forked.Popen([sys.executable, c51_atari.__file__, *words], log)
            while "training on" not in Path(log.name).read_text():
                time.sleep(0.01)
                assert process.poll() is None
            deadline = time.monotonic() + 10
            while len(read_games(tmp_path)) < 2 * kill + 2 and time.monotonic() < deadline:
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 0.15))
            before = set(tmp_path.glob("checkpoint/frames-*"))
            while kill % 2 and set(tmp_path.glob("checkpoint/frames-*")) <= before:
                assert process.poll() is None
            time.sleep(rng.uniform(0, 0.005))
            process.send_signal(signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
        state = saved(tmp_path) if (tmp_path / "checkpoint" / "state.pt").exists() else {"step": 0, "seconds": 0}
        inside += bool(list(tmp_path.glob("checkpoint/.*partial")) or unlisted_screens(tmp_path))
        lost = [game["seconds"] for game in read_games(tmp_path) if game["step"] > state["step"]]
        assert max(lost, default=0) - min(lost, default=0) <= interval + 0.5  # the step that notices takes time too
    print(f"{inside} of {KILLS} kills left a save half done")
    resume(c51_atari, tmp_path)
    assert_one_whole_run(tmp_path, steps, (steps - 80) // 16)


def unlisted_screens(folder):
    listed = saved(folder)["parts"]["replay"]["chunks"] if (folder / "checkpoint" / "state.pt").exists() else []
    return len(list(folder.glob("checkpoint/frames-*"))) - len(listed)


def test_a_moved_folder_resumes_and_a_second_resume_changes_nothing(stopped, capsys):
    resume(c51_atari, f"{stopped}/", env_id="ALE/Phoenix-v5", checkpoint_seconds=9)
    assert_one_whole_run(stopped, 400, 20)
    before = snapshot(stopped)
    resume(c51_atari, stopped)
    assert "already complete" in capsys.readouterr().out and snapshot(stopped) == before


def test_a_stop_during_the_evaluation_resumes(tmp_path, c51_run):
    stop_at(420, c51_atari, tiny(c51_atari, tmp_path))
    assert not (tmp_path / "result.json").exists()
    resume(c51_atari, tmp_path)
    assert_one_whole_run(tmp_path, 400, 20)
    torch.testing.assert_close(*(saved(folder)["parts"]["agent"] for folder in (tmp_path, c51_run)), rtol=0, atol=0)


@pytest.mark.parametrize("changes", [{"learning_rate": 0.1}, {"seed": 2}, {"env_id": "PhoenixNoFrameskip-v4"}])
def test_a_flag_that_changes_the_experiment_is_refused_by_name(stopped, changes):
    with pytest.raises(InputError, match=f"--{next(iter(changes)).replace('_', '-')} would change"):
        resume(c51_atari, stopped, **changes)


def test_a_second_process_is_refused(stopped):
    with filelock.FileLock(stopped / ".lock"), pytest.raises(InputError, match="another process"):
        resume(c51_atari, stopped)


@pytest.mark.parametrize("pattern", ["checkpoint/state.pt", "checkpoint/frames-*", "config.json"])
@pytest.mark.parametrize("damage", ["cut", "empty", "flip"])
def test_a_damaged_file_is_named_and_nothing_is_lost(stopped, pattern, damage):
    (path,) = stopped.glob(pattern)
    content = path.read_bytes()
    start, rest = content[: len(content) // 2], content[len(content) // 2 :]
    path.write_bytes(
        {"cut": start, "empty": b"", "flip": start + bytes(b ^ 255 for b in rest[:200]) + rest[200:]}[damage]
    )
    before = snapshot(stopped)
    with pytest.raises(InputError, match=f"{path.name} is missing or damaged"):
        resume(c51_atari, stopped)
    assert snapshot(stopped) == before


def test_another_scripts_run_and_a_newer_format_are_named(stopped):
    with pytest.raises(InputError, match=r"a run of c51_atari\.py"):
        resume(nfdrl_atari, stopped)
    (stopped / "config.json").write_text(json.dumps(read_json(stopped / "config.json") | {"format": 3}))
    with pytest.raises(InputError, match="format 3"):
        resume(c51_atari, stopped)


def test_another_runs_checkpoint_is_named(stopped, tmp_path):
    stop_at(600, nfdrl_atari, tiny(nfdrl_atari, tmp_path / "other", total_timesteps=900))
    shutil.copytree(tmp_path / "other" / "checkpoint", stopped / "checkpoint", dirs_exist_ok=True)
    with pytest.raises(InputError, match="belongs to another run"):
        resume(c51_atari, stopped)


def test_too_little_disk_is_reported_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**6))
    with pytest.raises(InputError, match="of disk"):
        c51_atari.train(tiny(c51_atari, tmp_path / "run"))
    assert not list(tmp_path.iterdir())


def test_a_script_edited_before_a_resume_is_kept_beside_the_first(stopped):
    (stopped / "c51_atari.py").write_text("# as it was\n")
    resume(c51_atari, stopped)
    assert sorted(path.stat().st_size for path in stopped.glob("*.py")) == [12, Path(c51_atari.__file__).stat().st_size]


def test_a_script_that_saved_nothing_is_not_kept_as_the_code_that_ran(stopped):
    (stopped / "c51_atari.py").write_text("# as it was\n")
    shutil.rmtree(stopped / "checkpoint")
    (stopped / "progress.json").unlink()  # as if it had been killed before its first save
    resume(c51_atari, stopped)
    assert [path.read_bytes() for path in stopped.glob("*.py")] == [Path(c51_atari.__file__).read_bytes()]


def test_a_run_resumes_with_its_own_encoder_and_not_the_default(tmp_path):
    stop_at(100, c51_atari, tiny(c51_atari, tmp_path, encoder="nature", total_timesteps=120))
    resume(c51_atari, tmp_path)
    assert read_json(tmp_path / "result.json")["parameters"]["encoder"] == 1_684_128


@pytest.mark.parametrize("finished", [False, True])
def test_a_folder_that_lost_its_checkpoint_is_left_alone(stopped, finished):
    if finished:
        (resume(c51_atari, stopped) / "result.json").unlink()
    shutil.rmtree(stopped / "checkpoint")
    before = snapshot(stopped)
    with pytest.raises(InputError, match=r"state\.pt is gone"):
        resume(c51_atari, stopped)
    assert snapshot(stopped) == before


def test_without_flock_a_lock_that_another_node_left_is_named(stopped, monkeypatch):
    (stopped / ".lock").write_text("12345\nanother-node\n")
    monkeypatch.setattr(filelock, "FileLock", filelock.SoftFileLock)  # what filelock falls back to there
    with pytest.raises(InputError, match=r"if none is, delete .*\.lock"):
        resume(c51_atari, stopped)
    (stopped / ".lock").unlink()
    assert_one_whole_run(resume(c51_atari, stopped), 400, 20)


def test_a_thread_can_train(tmp_path):
    with ThreadPoolExecutor() as pool:
        pool.submit(c51_atari.train, tiny(c51_atari, tmp_path, eval_episodes=0)).result()
    assert_one_whole_run(tmp_path, 400, 20)


def test_a_stop_is_a_clean_end_for_weights_and_biases_and_a_failure_is_not(tmp_path, monkeypatch):
    wandb = mock.Mock(__spec__=mock.Mock())
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    stop_at(100, c51_atari, tiny(c51_atari, tmp_path / "stopped", track=True, wandb_entity="team"))
    positional, keywords = wandb.init.call_args
    assert not positional and keywords.items() >= {"entity": "team", "project": "nfdrl"}.items()
    with pytest.raises(InputError, match="finite"):
        c51_atari.train(tiny(c51_atari, tmp_path / "failed", track=True, learning_rate=1e30))
    assert wandb.init().finish.call_args_list == [mock.call(exit_code=0), mock.call(exit_code=1)]


def test_a_runs_own_args_resume_it_and_changed_ones_do_not(stopped):
    args = tiny(c51_atari, stopped, resume=stopped, seed=np.int64(1))
    with pytest.raises(InputError, match="--batch-size would change"):
        c51_atari.train(replace(args, batch_size=c51_atari.Args.batch_size))
    assert_one_whole_run(c51_atari.train(args), 400, 20)


def test_an_extension_adds_no_evaluation_whose_average_it_has_missed(tmp_path):
    """At 300 steps, that of step 280 is too near the end, so nothing is averaged from step 216."""
    settings = {"eval_frames": (1120, 1440), "average_steps": 64, "eval_episodes": 1, "total_timesteps": 300}
    stop_at(230, c51_atari, tiny(c51_atari, tmp_path, **settings))
    resume(c51_atari, tmp_path, total_timesteps=440)
    assert [past["frames"] for past in read_lines(tmp_path / "evaluations.jsonl")] == [1440, 1760]
