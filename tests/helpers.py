import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tools.__main__ import main
from utils import atari
from utils.replay import Batch
from utils.run_folder import RunFolder

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = ["c51_atari", "nfdrl_atari", "vf_atari"]
HUMAN = {"BattleZone": 37187.5, "DoubleDunk": -16.4, "NameThisGame": 8049.0, "Phoenix": 7242.6, "Qbert": 13455.0}
TINY = {
    "env_id": "Phoenix",
    "total_timesteps": 400,
    "num_envs": 2,
    "learning_starts": 80,
    "exploration_steps": 40,
    "end_e": 0.8,  # random actions are quicker. Tests that must catch a run going leave this out
    "batch_size": 8,
    "max_episode_frames": 200,
    "eval_episodes": 2,
    "threads": 1,
    "cuda": False,
}


def tiny(script, folder, **changes):
    """Arguments for a real run of about a second."""
    return script.Args(**TINY | {"run_dir": str(folder)} | changes)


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


def command_line(script, *words):
    """A script's `main`, in this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [script.__file__, *map(str, words)])
        patch.setattr("utils.hardware.tune_process", lambda: None)
        script.main()


def stop_at(step, script, args):
    """Train until a Ctrl-C that arrives so many steps after the start."""
    recv, calls = atari.Atari.recv, iter(range(TINY["num_envs"], 10**9, TINY["num_envs"]))

    def interrupted(self):
        if next(calls) == step:
            signal.raise_signal(signal.SIGINT)
        return recv(self)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(atari.Atari, "recv", interrupted)
        script.train(args)


def resuming(script, folder, **changes):
    return script.Args(**{"resume": str(folder)} | changes)


def resume(script, folder, **changes):
    return script.train(resuming(script, folder, **changes))


def saved(folder):
    return RunFolder(folder).checkpoint()


def weights(folder):
    return torch.load(folder / "model.pt", weights_only=True)["weights"]


def read_json(path):
    return json.loads(path.read_bytes())


def read_lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def read_games(folder):
    return read_lines(folder / "metrics.jsonl")


def chart(folder, tag):
    return [(event.step, event.value) for event in EventAccumulator(str(folder), {"scalars": 0}).Reload().Scalars(tag)]


def assert_one_whole_run(folder, steps, updates):
    result, games = read_json(folder / "result.json"), read_games(folder)
    assert (result["steps"], result["updates"]) == (steps, updates)
    states = saved(folder)["parts"]["optimizer"]["state"].values()
    assert {int(state["step"]) for state in states if "exp_avg" in state} == {updates}  # Adam's
    at = [game["step"] for game in games]
    assert at == sorted(set(at))
    logged = chart(folder, "charts/episodic_return") if games else []
    assert logged == [(game["step"], game["return"]) for game in games]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def make_agent(script, num_actions=6, bf16=False, **changes):
    agent = script.make_agent(script.Args(**changes), num_actions)
    agent.encoder.bf16 = bf16
    return agent


def random_batch(size=8, num_actions=6, device="cpu"):
    obs, next_obs = torch.randint(256, (2, size, 4, 84, 84), dtype=torch.uint8)
    numbers = torch.randint(num_actions, (size,)), torch.randn(size), 0.97 * (torch.arange(size) % 4 > 0)
    return Batch(*(x.to(device) for x in (obs, *numbers, next_obs, torch.arange(size))))


def edited(code, *changes):
    for old, new in changes:
        assert code.count(old) == 1, old
        code = code.replace(old, new)
    return code


def with_algorithm(code, algorithm):
    between = r"(?s)(# ---- The algorithm.*?\n).*?(    # ---- From here on)"
    return re.sub(between, lambda cut: cut[1] + algorithm + cut[2], code)


def source(name):
    return (ROOT / name).read_text("utf-8")


def figures_drawn(monkeypatch):
    """From now on, each saved figure by its file's name."""
    from matplotlib.figure import Figure

    drawn, save = {}, Figure.savefig

    def record(figure, path, **options):
        save(figure, path, **options)
        drawn[path.name] = figure

    monkeypatch.setattr(Figure, "savefig", record)
    return drawn


def lines_in(ax):
    return {line.get_label(): line.get_xydata().tolist() for line in ax.lines}


def study_rows(agent, games=HUMAN, encoder="compact", seed=1, budget=160_000):
    """Human scores, in evaluation and in training."""
    alike = {"agent": agent, "encoder": encoder, "budget": budget, "seed": seed}
    alike |= {"frames": 2_000_000, "eval_episodes": 10}
    measures = "eval_return", "eval_return_capped_as_random", "train_return_last_million"
    return [
        alike | {"game": game, "parameters": len(game), "eval_truncated": 0} | dict.fromkeys(measures, HUMAN[game])
        for game in games
    ]
