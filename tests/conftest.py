import importlib
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from types import SimpleNamespace

import forked
import pandas as pd
import pytest
import torch
from helpers import SCRIPTS, stop_at, tiny
from hypothesis import settings

from tools.lib import jobs, summary
from utils import atari, hardware

os.environ["OMP_NUM_THREADS"] = "1"  # for the commands that tests start
torch.set_num_threads(1)
hardware.tune_process()  # as a command does: short runs are quicker with its allocator
torch.set_flush_denormal(False)  # Hypothesis refuses to draw floats otherwise
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


IDLE_EMULATORS = defaultdict(list)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name != "test_wheel.py")  # the longest: at the end it would leave a core idle


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")
    torch.manual_seed(0)


@pytest.fixture(params=SCRIPTS, scope="session")
def script(request):
    return importlib.import_module(request.param)


@pytest.fixture(scope="session")
def run(script, tmp_path_factory):
    """A complete run of each script. Copy it before changing it."""
    return script.train(tiny(script, tmp_path_factory.mktemp("runs") / "a run"))


@pytest.fixture(scope="session")
def c51_run(tmp_path_factory):
    script = importlib.import_module("c51_atari")
    return script.train(tiny(script, tmp_path_factory.mktemp("runs") / "a run"))


@pytest.fixture(scope="session")
def stopped_once(tmp_path_factory):
    script, folder = importlib.import_module("c51_atari"), tmp_path_factory.mktemp("stopped")
    stop_at(220, script, tiny(script, folder))
    return folder


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """A run of C51 stopped at step 220 of 400, and moved to a path with spaces."""
    return shutil.copytree(stopped_once, tmp_path / "moved to here")


@pytest.fixture(autouse=True)
def own_streams(monkeypatch):
    """Commands wrap these for the rest of their process."""
    monkeypatch.setattr(sys, "stdout", sys.stdout)
    monkeypatch.setattr(sys, "stderr", sys.stderr)


@pytest.fixture(autouse=True)
def reused_emulators(request, monkeypatch):
    """To build them is a fifth of a short run. A seeded reset makes one as new, which a test of `atari` checks."""
    build = atari.emulator

    def emulator(*kind, **screen):
        if screen:
            return build(*kind, **screen)
        idle = IDLE_EMULATORS[kind]
        env = idle.pop() if idle else build(*kind)
        env.idle = idle
        return env

    def hand_back(games):
        if not getattr(games, "sent", True) and hasattr(games.env, "idle"):
            games.env.idle.append(games.env)

    if request.path.name != "test_atari.py":
        monkeypatch.setattr(atari, "emulator", emulator)
        monkeypatch.setattr(atari.Atari, "__del__", hand_back, raising=False)


@pytest.fixture
def forked_jobs(monkeypatch):
    """A sweep's runs start sooner. Other tests start them as users do."""
    monkeypatch.setattr(jobs, "subprocess", SimpleNamespace(Popen=forked.Popen, DEVNULL=subprocess.DEVNULL))


@pytest.fixture
def scored(tmp_path):
    def through_a_file(records):
        pd.DataFrame(records).to_csv(tmp_path / "part.csv", index=False)
        return summary.scored(tmp_path / "part.csv")

    return through_a_file
