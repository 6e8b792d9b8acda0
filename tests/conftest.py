import importlib
import os

import pytest
import torch
from helpers import SCRIPTS, tiny
from hypothesis import settings

os.environ["OMP_NUM_THREADS"] = "1"  # for the commands that tests start
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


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
