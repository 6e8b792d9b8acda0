import re
import signal
import subprocess
import sys
import time

import pytest
import torch
from helpers import ROOT, edited, read_json, refusal, snapshot, source, tiny_flags, tool

from tools.lib import local

FLAGS = tiny_flags("env_id", eval_episodes=0)


def test_a_dry_run_lists_the_product_and_writes_nothing(tmp_path, capsys):
    grid = "--games", "atari5-val", "ms_pacman", "--seeds", 1, 2, "--vary", "n-step", 1, 3, "--vary", "bf16", "false"
    tool("sweep", "c51_atari.py", "nfdrl_atari.py --loss exact", *grid, "--output", tmp_path / "out", "--dry-run")
    *lines, summary = capsys.readouterr().out.splitlines()
    assert summary == "40 runs: 0 complete, 40 to do" and len({line.split()[1] for line in lines}) == 40
    assert lines[-1].endswith("nfdrl_atari.py --env-id=YarsRevenge --seed=2 --loss exact --n-step=3 --no-bf16")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--games", "Pheonix"], "did you mean Phoenix"),
        (["--games", "Pong", "--vary", "gamma", 0.9, 2], "--gamma must be"),
        (["--games", "Pong", "--vary", "gamma"], "needs the values"),
        (["--games", "Pong", "--run-dir", "x"], "the sweep sets --run-dir"),
        (["c51_atari.py --env-id Phoenix", "--games", "Qbert"], "the sweep sets --env-id"),
        (["c51_atari.py --seed=1", "--games", "Qbert"], "the sweep sets --seed"),
        (["--games", "Qbert", "--env_id", "Phoenix"], "the sweep sets --env-id"),
        (["--games", "Qbert", "--vary", "seed", 1, 2], "the sweep sets --seed"),
        (["--games", "Pong", "--gamma", 0.5, "--vary", "gamma", 0.9], "--gamma is given as both 0.5 and 0.9"),
        (["c51_atari.py --no-bf16", "--games", "Pong", "--bf16"], "--bf16 is given as both"),
        (["--games", "Pong", "--total-timesteps", 3000], "before its first update"),
        (["--games", "atari57", "--seeds", *range(200)], "10,000 runs at most"),
        (["--games", "Pong", "--partition", "gpu"], "go with --slurm"),
    ],
)
def test_bad_input_is_refused_before_any_run(tmp_path, words, cause):
    assert cause in refusal("sweep", "c51_atari.py", *words, "--output", tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_second_sweep_skips_the_complete_and_retries_the_failed(tmp_path, capsys, forked_jobs):
    fork, name = tmp_path / "flaky.py", "$(touch pwned); `x` 'q'"
    unmended = f"'--seed=1' in sys.argv and not Path({str(tmp_path / 'mended')!r}).exists()"
    fault = f"import sys\nif {unmended}:\n    sys.exit('no luck')\n"
    fork.write_text(
        (ROOT / "c51_atari.py").read_text("utf-8").replace("\n@dataclass\n", f"\n{fault}@dataclass\n"), "utf-8"
    )
    words = "sweep", fork, "--games", "Phoenix", "--seeds", 1, 2, "--output", tmp_path / "a b", "--exp-name", name
    assert "1 of 2 runs failed" in refusal(*words, *FLAGS, "--jobs", 1)
    assert "failed: no luck" in capsys.readouterr().out
    (complete,) = (tmp_path / "a b").glob("*__2__*")
    assert read_json(complete / "config.json")["args"]["exp_name"] == name
    before = snapshot(complete)
    (tmp_path / "mended").touch()
    tool(*words, *FLAGS)
    assert "1 complete, 1 to do" in capsys.readouterr().out and snapshot(complete) == before
    assert len(list(tmp_path.glob("a b/*/result.json"))) == 2
    tool(*words, *FLAGS, "--gamma", 0.5, "--dry-run")
    assert "0 complete" in capsys.readouterr().out


def test_runs_from_before_an_edit_are_not_passed_off_as_the_new_code(tmp_path, capsys, forked_jobs):
    fork, code = tmp_path / "fork.py", (ROOT / "c51_atari.py").read_text("utf-8")
    words = "sweep", fork, "--games", "Phoenix", "--seeds", 1, "--output", tmp_path / "out", *FLAGS
    broken = edited(code, ("losses.mean().backward()", "losses.backwards()"), ("Fraction = 0.99", "Fraction = 0.5"))
    fork.write_text(broken, "utf-8")
    assert "1 of 1 runs failed" in refusal(*words)
    fork.write_text(code, "utf-8")
    tool(*words)  # the broken script had saved nothing
    assert read_json(next(tmp_path.glob("out/*/config.json")))["args"]["gamma"] == 0.99
    fork.write_text(f"{code}# a comment\n", "utf-8")
    tool(*words)
    assert capsys.readouterr().out.endswith("1 complete, 0 to do\n")

    fork.write_text(code.replace("losses.mean().backward()", "losses.sum().backward()"), "utf-8")
    assert "trained by another fork.py" in refusal(*words)
    tool(*words, "--allow-edits")
    assert capsys.readouterr().out.endswith("1 complete, 0 to do\n")
    next(tmp_path.glob("out/*/result.json")).unlink()  # as if cut after a checkpoint
    assert "trained by another fork.py" in refusal(*words)
    tool(*words, "--allow-edits")
    assert "trained by another fork.py" in refusal(*words)  # the new code only finished it


def test_a_stopped_sweep_saves_its_runs_and_the_next_resumes_them(tmp_path, forked_jobs):
    words = ["sweep", "c51_atari.py", "--games", "Phoenix", "--seeds", "1", "--output", str(tmp_path)]
    words += tiny_flags("env_id", "end_e", total_timesteps=1200, train_frequency=100, eval_episodes=0)
    command = "env", "--default-signal=HUP", sys.executable, "-m", "tools", *words

    def starts():
        """The step of each."""
        logged = "".join(log.read_text() for log in tmp_path.glob("logs/*.log"))
        return [int(step.replace(",", "")) for step in re.findall(r"from step ([\d,]+) ", logged)]

    for earlier, number in enumerate([signal.SIGTERM, signal.SIGHUP]):
        with subprocess.Popen(command, cwd=ROOT) as sweep:
            while len(starts()) == earlier:
                assert sweep.poll() is None
                time.sleep(0.05)
            sweep.send_signal(number)
        assert sweep.returncode == 130 and not list(tmp_path.glob("*/result.json"))
    tool(*words)
    first, second, third = starts()
    assert 0 == first < second < third
    assert read_json(next(tmp_path.glob("*/result.json")))["steps"] == 1200


@pytest.mark.parametrize(
    ("words", "runs"),
    [
        (["--games", "atari100k-v4", "Pong-v4"], 26),
        (["--games", "Atari-57", "atari5", "atari100k"], 57),
        (["--games", "Pong", "--vary", "bf16", "true", "false"], 2),
        (["c51_atari.py --threads 2", "--games", "Pong"], 2),
    ],
)
def test_sets_of_games_and_flags_of_speed_give_every_run(tmp_path, capsys, words, runs):
    tool("sweep", "c51_atari.py", *words, "--seeds", 1, "--output", tmp_path, "--dry-run")
    assert capsys.readouterr().out.endswith(f"{runs} runs: 0 complete, {runs} to do\n")


def test_an_edit_during_a_sweep_does_not_reach_it_and_no_cuda_touches_no_gpu(tmp_path, monkeypatch):
    """The script takes its learning rate from a module beside it. Both are broken before any run starts."""
    fork, rates, run = tmp_path / "fork.py", tmp_path / "my_rates.py", local.run
    code = "import my_rates\n" + source("c51_atari.py").replace("args.learning_rate,", "my_rates.RATE,")
    fork.write_text(code, "utf-8")
    rates.write_text("RATE = 1e-3")

    def after_an_edit(*arguments):
        for path in fork, rates:
            path.write_text("raise SystemExit('edited')")
        return run(*arguments)

    monkeypatch.setattr(local, "run", after_an_edit)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("the GPU was touched"))
    words = "sweep", fork, "--games", "Phoenix", "--seeds", 1, "--output", tmp_path / "out", *FLAGS
    tool(*words)
    assert [path.read_text("utf-8") for path in tmp_path.glob("out/*/fork.py")] == [code]
    fork.write_text(code, "utf-8")
    rates.write_text("RATE = 1e-4")
    assert "before an edit of what fork.py imports" in refusal(*words)
