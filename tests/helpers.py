import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tools.__main__ import main
from utils.replay import Batch

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = ["c51_atari", "nfdrl_atari", "vf_atari"]
TINY = {
    "env_id": "Phoenix",
    "total_timesteps": 400,
    "num_envs": 2,
    "learning_starts": 80,
    "batch_size": 8,
    "target_network_frequency": 64,
    "max_episode_frames": 200,
    "eval_episodes": 2,
    "threads": 1,
}


def tiny(script, folder, **changes):
    """Arguments for a real run of about a second."""
    return script.Args(**TINY | {"run_dir": str(folder), "cuda": False} | changes)


def tiny_flags(*without, **changes):
    chosen = {name: value for name, value in (TINY | changes).items() if name not in without}
    return [word for name, value in chosen.items() for word in (f"--{name.replace('_', '-')}", str(value))]


def python(*words, cwd=ROOT, **options):
    return subprocess.run([sys.executable, *map(str, words)], cwd=cwd, capture_output=True, text=True, **options)


def tool(*words):
    main([str(word) for word in words])


def refusal(*words):
    """The one line with which a tool refuses."""
    with pytest.raises(SystemExit) as stop:
        tool(*words)
    assert stop.value.code.startswith("error: ") and "\n" not in stop.value.code
    return stop.value.code


def read_json(path):
    return json.loads(path.read_bytes())


def read_games(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def make_agent(script, num_actions=6, bf16=False, **changes):
    args = script.Args(**changes)
    encoder = script.Encoder(args.encoder, bf16)
    return script.Agent(encoder, encoder.num_features, num_actions, args)


def random_batch(size=8, num_actions=6, device="cpu"):
    obs, next_obs = torch.randint(256, (2, size, 4, 84, 84), dtype=torch.uint8)
    numbers = torch.randint(num_actions, (size,)), torch.randn(size), 0.97 * (torch.arange(size) % 4 > 0)
    return Batch(*(x.to(device) for x in (obs, *numbers, next_obs)))
