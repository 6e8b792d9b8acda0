"""A script as a process: its output, its terminal and its exit."""

import os
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
from helpers import ROOT, assert_one_whole_run, command_line, python, saved, snapshot, tiny_flags

import c51_atari

resource = pytest.importorskip("resource")


def training(*command):
    process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    while "training on" not in process.stdout.readline():
        assert process.poll() is None
    return process


def c51(folder, steps=800):
    return sys.executable, "c51_atari.py", "--run-dir", folder, *tiny_flags(total_timesteps=steps, eval_episodes=1)


def test_sigterm_saves_and_prints_a_command_that_resumes(tmp_path):
    folder = tmp_path / "it's a run"
    with training(*c51(folder)) as process:
        process.terminate()
        printed = process.stdout.read()
    assert process.returncode == 130 and 0 < saved(folder)["step"] < 800
    name, *flags = shlex.split(printed.split("to carry on: python ")[1])
    assert name == "c51_atari.py"
    command_line(c51_atari, *flags)
    assert_one_whole_run(folder, 800, 45)


def test_a_closed_terminal_saves_though_nothing_can_be_printed(tmp_path):
    with training("env", "--default-signal=HUP", *c51(tmp_path, 10**5)) as process:
        process.stdout.close()
        process.send_signal(signal.SIGHUP)
    assert process.returncode == 130 and saved(tmp_path)["step"] > 0


def test_under_nohup_and_into_a_closed_pipe_a_run_that_prints_goes_on_to_its_end(tmp_path):
    chatty = "import c51_atari as s; s.epsilon_at = lambda *_: print(flush=True) or 0.5; s.main()"
    with training("nohup", sys.executable, "-c", chatty, *c51(tmp_path)[2:]) as process:
        process.stdout.close()
        process.send_signal(signal.SIGHUP)
    assert process.returncode == 0
    assert_one_whole_run(tmp_path, 800, 45)


def test_a_copy_under_another_name_runs_as_it_is(tmp_path):
    shutil.copytree(ROOT / "utils", tmp_path / "utils")
    shutil.copy(ROOT / "nfdrl_atari.py", tmp_path / "my idea.py")
    done = python("my idea.py", *tiny_flags(env_id="q*bert"), cwd=tmp_path)
    assert done.returncode == 0 and "Qbert: sticky actions 0.25" in done.stdout and "total 155,060" in done.stdout
    assert "400/400" in done.stdout and "\r" not in done.stdout + done.stderr
    (folder,) = (tmp_path / "runs").glob("Qbert__my idea__1__*")
    assert (folder / "my idea.py").exists() and (folder / "result.json").exists()


def test_a_bug_in_a_forks_loss_shows_its_traceback_and_does_not_hang(tmp_path):
    """It is raised while the emulator is in the middle of a step."""
    fork = "import c51_atari; c51_atari.Agent.loss = lambda *_: int('bug'); c51_atari.main()"
    done = python("-c", fork, "--run-dir", tmp_path, *tiny_flags(), timeout=120)
    assert done.returncode == 1 and "Traceback" in done.stderr and "ValueError" in done.stderr


def test_a_refusal_is_one_line(tmp_path):
    done = python(ROOT / "vf_atari.py", "--env-id", "Pheonix", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (1, "error: unknown game 'Pheonix': did you mean Phoenix?\n")
    assert not list(tmp_path.iterdir())


def test_sizes_that_together_exceed_the_memory_get_one_line(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (4 * 10**9, 4 * 10**9))

    flags = tiny_flags(loss="exact", n_samples=1024, batch_size=1024)  # 4.3 GB of pairs
    done = python("nfdrl_atari.py", "--run-dir", tmp_path, *flags, preexec_fn=limit)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "need more memory" in done.stderr


def test_a_disk_that_fills_leaves_the_run_resumable(stopped):
    def limit():  # writes past 1 MB fail, as on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))

    done = python("c51_atari.py", "--resume", stopped, "--checkpoint-seconds", 0.01, preexec_fn=limit)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "--resume" in done.stdout
    assert saved(stopped)["step"] == 220
    command_line(c51_atari, "--resume", stopped)
    assert_one_whole_run(stopped, 400, 20)


def test_a_read_only_folder_is_named_before_training(stopped):
    for path in stopped, *stopped.rglob("*"):
        path.chmod(0o555)
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []  # root ignores permissions
    before, command = snapshot(stopped), [*as_a_user, sys.executable, "c51_atari.py", "--resume", stopped]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "Permission denied" in done.stderr
    assert "training" not in done.stdout and snapshot(stopped) == before


def test_a_notebooks_backend_is_no_obstacle(c51_run, tmp_path):
    notebook = os.environ | {"MPLBACKEND": "module://matplotlib_inline.backend_inline"}
    done = python("-m", "tools", "report", c51_run, "--output", tmp_path, env=notebook)
    assert done.returncode == 0, done.stderr
