import subprocess
import sys
import time

import pytest
from helpers import ROOT, read_json, refusal, snapshot, tiny_flags, tool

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
        (["--games", "Pong", "--partition", "gpu"], "go with --slurm"),
    ],
)
def test_bad_input_is_refused_before_any_run(tmp_path, words, cause):
    assert cause in refusal("sweep", "c51_atari.py", *words, "--output", tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_second_sweep_skips_the_complete_and_retries_the_failed(tmp_path, capsys):
    fork, name = tmp_path / "flaky.py", "$(touch pwned); `x` 'q'"
    fault = f"if '--seed=1' in sys.argv and not Path({str(tmp_path / 'mended')!r}).exists():\n    sys.exit('no luck')\n"
    fork.write_text((ROOT / "c51_atari.py").read_text("utf-8").replace("\nSCRIPT =", f"\n{fault}SCRIPT ="), "utf-8")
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


def test_runs_from_before_an_edit_are_not_passed_off_as_the_new_code(tmp_path, capsys):
    fork, code = tmp_path / "fork.py", (ROOT / "c51_atari.py").read_text("utf-8")
    words = "sweep", fork, "--games", "Phoenix", "--seeds", 1, "--output", tmp_path / "out", *FLAGS
    fork.write_text(code.replace("loss.backward()", "loss.backwards()"), "utf-8")
    assert "1 of 1 runs failed" in refusal(*words)
    fork.write_text(code, "utf-8")
    tool(*words)  # the broken script had saved nothing
    fork.write_text(f"{code}# a comment\n", "utf-8")
    tool(*words)
    assert capsys.readouterr().out.endswith("1 complete, 0 to do\n")

    fork.write_text(code.replace("loss.backward()", "(2 * loss).backward()"), "utf-8")
    assert "trained by another fork.py" in refusal(*words)
    tool(*words, "--allow-edits")
    assert capsys.readouterr().out.endswith("1 complete, 0 to do\n")
    next(tmp_path.glob("out/*/result.json")).unlink()  # as if cut after a checkpoint
    assert "trained by another fork.py" in refusal(*words)
    tool(*words, "--allow-edits")
    assert "trained by another fork.py" in refusal(*words)  # the new code only finished it


def test_a_stopped_sweep_saves_its_runs_and_the_next_resumes_them(tmp_path):
    words = ["sweep", "c51_atari.py", "--games", "Phoenix", "--seeds", "1", "--output", str(tmp_path)]
    words += tiny_flags("env_id", total_timesteps=2000, eval_episodes=0)
    with subprocess.Popen([sys.executable, "-m", "tools", *words], cwd=ROOT) as sweep:
        while not list(tmp_path.glob("*/metrics.jsonl")):
            assert sweep.poll() is None
            time.sleep(0.05)
        sweep.terminate()
    assert sweep.returncode == 130 and not list(tmp_path.glob("*/result.json"))
    tool(*words)
    (log,), (result,) = tmp_path.glob("logs/*.log"), tmp_path.glob("*/result.json")
    assert log.read_text().count("training on") == 2 and log.read_text().count("from step 0 ") == 1
    assert read_json(result)["steps"] == 2000
