import copy
import json
import os
import random
import resource
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import filelock
import numpy as np
import pytest
import torch
from helpers import ROOT, python, read_games, read_json, snapshot, tiny, tiny_flags, tool
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import c51_atari
import nfdrl_atari
from utils import InputError, atari
from utils.replay import ReplayBuffer, load_tensors

KILLS = int(os.environ.get("KILLS", "2"))  # for each script


def stop_at(step, script, args):
    """Train until a Ctrl-C that arrives during this step."""
    recv, calls = atari.Atari.recv, iter(range(args.num_envs, 10**9, args.num_envs))

    def interrupted(self):
        if next(calls) == step:
            signal.raise_signal(signal.SIGINT)
        return recv(self)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(atari.Atari, "recv", interrupted)
        script.train(args)


def resume(script, folder, **changes):
    return script.train(replace(script.saved_args(str(folder)), **changes))


def saved(folder):
    return load_tensors(folder / "checkpoint" / "state.pt")["trainer"]


def assert_one_whole_run(folder, steps, updates):
    result, games = read_json(folder / "result.json"), read_games(folder)
    assert (result["steps"], result["updates"]) == (steps, updates)
    assert {int(state["step"]) for state in saved(folder)["optimizer"].values()} == {updates}
    at = [game["step"] for game in games]
    assert at == sorted(set(at))
    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    logged = events.Scalars("charts/episodic_return") if games else []
    assert [(event.step, event.value) for event in logged] == [(game["step"], game["return"]) for game in games]


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    stop_at(220, c51_atari, tiny(c51_atari, folder))
    return folder


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """A run stopped at step 220 of 400, and moved to a path with spaces."""
    return shutil.copytree(stopped_once, tmp_path / "moved to here")


def test_a_resume_halfway_through_the_decay_goes_on_as_if_nothing_happened(script, tmp_path, monkeypatch):
    """Every draw and update after the resume is compared with those of a run that only saved at that step."""
    seen, epsilons, make_update, epsilon_at = [], [], script.make_update, script.epsilon_at

    def recording(agent, target, optimizer):
        update = make_update(agent, target, optimizer)

        def record(*batch):
            loss = update(*batch)
            seen.append(copy.deepcopy((batch, loss, agent.state_dict(), target.state_dict())))
            return loss

        return record

    monkeypatch.setattr(script, "make_update", recording)
    monkeypatch.setattr(script, "epsilon_at", lambda *args: epsilons.append(epsilon_at(*args)) or epsilons[-1])
    # Whole games end at step 200, and the next update is due at once: both runs then draw from the same replay.
    settings = {"exploration_fraction": 1, "learning_starts": 74, "eval_episodes": 0, "tau": 0.5}
    sample = ReplayBuffer.sample
    monkeypatch.setattr(ReplayBuffer, "sample", lambda self, size, rng: sample(before_the_cut(self), size, rng))
    script.train(tiny(script, tmp_path / "whole", **settings))
    whole = seen[7]
    stop_at(200, script, tiny(script, tmp_path / "cut", **settings))
    assert saved(tmp_path / "cut")["updates"] == 7
    seen.clear(), epsilons.clear()
    resume(script, tmp_path / "cut")
    assert epsilons[0] == pytest.approx(0.505) and len(seen) == 20 - 7
    torch.testing.assert_close(seen[0], whole, rtol=0, atol=0)
    assert_one_whole_run(tmp_path / "cut", 400, 20)


def before_the_cut(buffer):
    """The buffer without the first screens of the fresh games, which a resume adds."""
    view = copy.copy(buffer)
    view.count = min(buffer.count, 200)
    return view


def test_no_transition_spans_the_cut(stopped):
    stop_at(20, c51_atari, c51_atari.saved_args(str(stopped)))
    buffer = ReplayBuffer(457, 2, 1, 0.99, torch.device("cpu"))
    assert buffer.load(stopped / "checkpoint", saved(stopped)["id"])["step"] == 240
    ids = np.arange(buffer.count)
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
        stop_at(60, c51_atari, c51_atari.saved_args(str(tmp_path)))
    resume(c51_atari, tmp_path)
    assert "".join(path.name.split(".")[4] for path in sorted(tmp_path.glob("events.*"))) == "edcba"
    assert_one_whole_run(tmp_path, 400, 20)


def test_sigterm_saves_and_prints_a_command_that_resumes(tmp_path):
    folder = tmp_path / "it's a run"
    command = [sys.executable, "c51_atari.py", "--run-dir", folder, *tiny_flags(total_timesteps=1600)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        while "training on" not in process.stdout.readline():
            assert process.poll() is None
        process.terminate()
        printed = process.stdout.read()
    assert process.returncode == 130 and 0 < saved(folder)["step"] < 1600
    assert python(*shlex.split(printed.split("to carry on: python ")[1])).returncode == 0
    assert_one_whole_run(folder, 1600, 95)


def test_kills_at_random_moments_lose_one_interval_at_most(script, tmp_path):
    """Every other kill waits for a save to begin. Set KILLS=17 for 51 of them over the three scripts."""
    rng, steps, interval = random.Random(script.__name__), 400 + 300 * KILLS, 0.1
    flags = tiny_flags(total_timesteps=steps, checkpoint_seconds=interval, buffer_size=500, eval_episodes=0)
    inside = 0
    for kill in range(KILLS):
        words = ["--resume", tmp_path] if kill else ["--run-dir", tmp_path, *flags]
        with subprocess.Popen([sys.executable, script.SCRIPT, *words], stdout=subprocess.PIPE, text=True) as process:
            while "training on" not in process.stdout.readline():
                assert process.poll() is None
            deadline = time.monotonic() + 10
            while len(read_games_so_far(tmp_path)) < 2 * kill + 2 and time.monotonic() < deadline:
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 0.15))
            before = set(tmp_path.glob("checkpoint/frames-*"))
            while kill % 2 and set(tmp_path.glob("checkpoint/frames-*")) <= before:
                assert process.poll() is None
            time.sleep(rng.uniform(0, 0.005))
            process.kill()
        assert process.returncode == -signal.SIGKILL
        state = saved(tmp_path) if (tmp_path / "checkpoint" / "state.pt").exists() else {"step": 0, "seconds": 0}
        inside += bool(list(tmp_path.glob("checkpoint/.*partial")) or unlisted_screens(tmp_path))
        lost = [game["seconds"] for game in read_games_so_far(tmp_path) if game["step"] > state["step"]]
        assert max(lost, default=0) - min(lost, default=0) <= interval + 0.5  # the step that notices takes time too
    print(f"{inside} of {KILLS} kills left a save half done")
    resume(script, tmp_path)
    assert_one_whole_run(tmp_path, steps, (steps - 80) // 16)


def unlisted_screens(folder):
    state = folder / "checkpoint" / "state.pt"
    return len(list(folder.glob("checkpoint/frames-*"))) - (len(load_tensors(state)["chunks"]) if state.exists() else 0)


def read_games_so_far(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().split("\n")[:-1]]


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
    torch.testing.assert_close(*(saved(folder)["agent"] for folder in (tmp_path, c51_run)), rtol=0, atol=0)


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
    (stopped / "config.json").write_text(json.dumps(read_json(stopped / "config.json") | {"format": 2}))
    with pytest.raises(InputError, match="format 2"):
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


def test_a_disk_that_fills_leaves_the_run_resumable(stopped):
    def limit():  # writes past 1 MB fail, as on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))

    done = python("c51_atari.py", "--resume", stopped, "--checkpoint-seconds", 0.01, preexec_fn=limit)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "--resume" in done.stdout
    assert saved(stopped)["step"] == 220
    resume(c51_atari, stopped)
    assert_one_whole_run(stopped, 400, 20)


def test_a_read_only_folder_is_named_before_training(stopped):
    for path in stopped, *stopped.rglob("*"):
        path.chmod(0o555)
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []  # root ignores permissions
    before, command = snapshot(stopped), [*as_a_user, sys.executable, "c51_atari.py", "--resume", stopped]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "Permission denied" in done.stderr
    assert "training" not in done.stdout and snapshot(stopped) == before


def test_a_script_edited_before_a_resume_is_kept_beside_the_first(stopped):
    (stopped / "c51_atari.py").write_text("# as it was\n")
    resume(c51_atari, stopped)
    assert sorted(path.stat().st_size for path in stopped.glob("*.py")) == [12, c51_atari.SCRIPT.stat().st_size]


def test_a_script_that_saved_nothing_is_not_kept_as_the_code_that_ran(stopped):
    (stopped / "c51_atari.py").write_text("# as it was\n")
    shutil.rmtree(stopped / "checkpoint")
    resume(c51_atari, stopped)
    assert [path.read_bytes() for path in stopped.glob("*.py")] == [c51_atari.SCRIPT.read_bytes()]


def test_a_run_resumes_with_its_own_encoder_and_not_the_default(tmp_path):
    stop_at(100, c51_atari, tiny(c51_atari, tmp_path, encoder="nature", total_timesteps=120))
    assert python("c51_atari.py", "--resume", tmp_path).returncode == 0
    assert read_json(tmp_path / "result.json")["parameters"]["encoder"] == 1_684_128


def test_run_folders_of_format_1_still_open(script, tmp_path, capsys):
    """The archive holds a run of each script, stopped at step 100 of 200, and the Q values of its saved weights."""
    zipfile.ZipFile(ROOT / "tests" / "fixtures" / "format-1.zip").extractall(tmp_path)
    folder = tmp_path / script.__name__
    agent = script.Agent(script.Encoder("compact"), 160, 8, script.saved_args(str(folder)))
    agent.load_state_dict(saved(folder)["agent"])
    obs = atari.Atari(atari.Protocol("Phoenix"), np.array([0])).obs
    wanted = read_json(tmp_path / "q_values.json")[script.__name__]
    assert agent.q_values(torch.from_numpy(obs))[0].tolist() == pytest.approx(wanted, abs=1e-4)
    resume(script, folder)
    assert "from step 100 " in capsys.readouterr().out
    assert_one_whole_run(folder, 200, 7)


def test_a_complete_run_of_format_1_still_evaluates_and_reports(tmp_path, capsys):
    zipfile.ZipFile(ROOT / "tests" / "fixtures" / "format-1.zip").extractall(tmp_path)
    tool("eval", tmp_path / "complete", "--episodes", 2, "--json")
    assert (
        json.loads(capsys.readouterr().out)["returns"] == read_json(tmp_path / "complete/result.json")["eval_returns"]
    )
    tool("report", tmp_path / "complete", "--output", tmp_path / "report")
    assert "160,912" in capsys.readouterr().out
