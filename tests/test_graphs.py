import pytest
import torch
from helpers import tiny

import c51_atari
from utils import InputError


def test_a_compiler_that_fails_is_reported_before_training(tmp_path, monkeypatch):
    def broken(function):
        raise RuntimeError("No working C++ compiler found\nand many more lines")

    monkeypatch.setattr(torch, "compile", broken)
    with pytest.raises(InputError, match=r"--compile does not work on this machine: No working C\+\+ compiler found$"):
        c51_atari.train(tiny(c51_atari, tmp_path / "run", compile=True))
    assert not list(tmp_path.iterdir())
