import os
import re
import shutil
import subprocess
import sys
import zipfile

import forked
from helpers import ROOT, SCRIPTS, python, tiny, tiny_flags

import nfdrl_atari

PIP_OFFLINE = "--no-deps", "--no-build-isolation", "--no-index", "--quiet"


def test_the_wheel_works_from_another_folder_and_a_git_url_installs_the_same(tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "my work"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "tests", "docs", "*venv*", "__pycache__"))
    (source / "stray_atari.py").touch()
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in ["init", "-q"], ["add", "."], ["commit", "-qm", "All", "--no-gpg-sign"]:
        subprocess.run(git + words, check=True)
    python("-m", "pip", "wheel", *PIP_OFFLINE, "--wheel-dir", tmp_path, source, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    python("-m", "pip", "install", *PIP_OFFLINE, "--target", site, wheel, check=True)
    python("-m", "pip", "install", *PIP_OFFLINE, "--target", tmp_path / "git", f"git+{source.as_uri()}", check=True)
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"nfdrl"}
    ours = [*(f"{name}.py" for name in SCRIPTS), "utils/*.py", "tools/**/*.py", "tools/data/*"]
    listed = {f"nfdrl/{path.relative_to(ROOT).as_posix()}" for pattern in ours for path in ROOT.glob(pattern)}
    assert {name for name in names if name.startswith("nfdrl/")} == listed | {"nfdrl/__init__.py"}
    for name in (name for name in names if name.startswith("nfdrl/")):
        assert (tmp_path / "git" / name).read_bytes() == (site / name).read_bytes()
    assert sorted(os.listdir(site / "bin")) == ["c51-atari", "nfdrl-atari", "nfdrl-tools", "vf-atari"]

    installed = os.environ | {"PYTHONPATH": str(site)}

    def command(name, *words):
        with (tmp_path / "log").open("w+") as log:
            process = forked.Popen([sys.executable, site / "bin" / name, *words], log, installed, work)
            assert process.wait() == 0, log.read()
            return log.read()

    work.mkdir()
    command("nfdrl-atari", "--run-dir", "runs/first", *tiny_flags())
    assert "mean score" in command("nfdrl-tools", "eval", "runs/first", "--episodes", 1)
    command("nfdrl-atari", "--resume", "runs/first", "--total-timesteps", 480)
    command(
        "nfdrl-tools",
        "sweep",
        "nfdrl-atari",
        "--games",
        "Phoenix",
        "--seeds",
        2,
        *tiny_flags("env_id", total_timesteps=480),
    )
    nfdrl_atari.train(tiny(nfdrl_atari, work / "runs" / "from a clone", seed=3, total_timesteps=480))
    assert re.search(r"nfdrl_atari .*1: .*; 2: .*; 3: ", command("nfdrl-tools", "report", "runs"))
    loading = "from nfdrl import load; print(load('runs/first').args.total_timesteps)"
    assert python("-c", loading, cwd=work, env=installed).stdout == "480\n"
