import os
import re
import shutil
import socket
import subprocess
import sys
import time

import pytest
from helpers import ROOT, assert_one_whole_run, read_json, refusal, tiny_flags, tool

from tools import study
from tools.lib import trials

pytest.importorskip("submitit")
pytestmark = [
    pytest.mark.slurm,
    pytest.mark.skipif(not shutil.which("slurmctld") or os.geteuid() != 0, reason="needs Slurm's daemons, and root"),
]


@pytest.fixture
def cluster(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("slurm")
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = [str(server.getsockname()[1]) for server in (first, second)]
    monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
    try:
        subprocess.run([ROOT / "tests" / "slurm.sh", "start", home, *ports], check=True)
        yield
    finally:
        subprocess.run([ROOT / "tests" / "slurm.sh", "stop", home], check=True)


def test_arrays_of_limited_size_survive_a_forced_requeue_and_the_time_limits_warning(cluster, tmp_path):
    out = tmp_path / "a sweep"
    words = ["sweep", "c51_atari.py", "--games", "Phoenix", "--seeds", "1", "2", "--output", str(out), "--slurm"]
    words += ["--cpus", "2", "--time", "10"]
    words += tiny_flags("env_id", "threads", "end_e", total_timesteps=2400, eval_episodes=0)
    assert "Slurm refused" in refusal(*words, "--partition", "absent")
    interruptions = {1: ["scontrol", "requeue"], 2: ["scancel", "--signal=USR2"]}
    with subprocess.Popen([sys.executable, "-m", "tools", *words], cwd=ROOT) as sweep:
        try:
            deadline = time.monotonic() + 200
            while interruptions:
                assert sweep.poll() is None and time.monotonic() < deadline
                for seed in [seed for seed in interruptions if list(out.glob(f"*__{seed}__*/metrics.jsonl"))]:
                    (note,) = out.glob(f"logs/*__{seed}__*.slurm-id")
                    subprocess.run([*interruptions.pop(seed), note.read_text()], check=True)
                time.sleep(0.05)
            assert sweep.wait(200) == 0
        finally:
            sweep.kill()
    for seed in 1, 2:
        (folder,), (log,) = out.glob(f"*__{seed}__*"), out.glob(f"logs/*__{seed}__*.log")
        first, second = map(int, re.findall(r"from step ([\d]+)", log.read_text().replace(",", "")))
        assert first == 0 < second < 2400
        assert_one_whole_run(folder, 2400, 145)
        assert read_json(folder / "config.json")["hardware"]["threads"] == 2
    batches = [path.read_text() for path in out.glob("logs/slurm/*submission.sh")]
    assert len(batches) == 2 and all(re.search(r"srun .*--cpus-per-task=2", batch) for batch in batches)  # one a job


def test_the_study_records_what_the_cluster_trained(cluster, tmp_path, monkeypatch):
    planned = trials.grid(["c51"], ["Qbert"], [1], steps=400)
    monkeypatch.setattr(trials, "AGENTS", {"c51": " ".join(["c51_atari.py", *tiny_flags("env_id", "total_timesteps")])})
    monkeypatch.setattr(trials, "PARTS", {"part": planned})
    tool("study", "all", "--tables", tmp_path, "--output", tmp_path / "runs", "--slurm", "--cpus", 2, "--time", 10)
    assert study.frames_in(tmp_path / "part.csv") == dict.fromkeys(planned, 1600)
    assert list(tmp_path.glob("runs/logs/*.slurm-id"))
