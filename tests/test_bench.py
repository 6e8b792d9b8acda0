import multiprocessing

from helpers import read_json, tool

from tools import bench
from tools.lib import scripts


def test_ratios_are_taken_within_a_turn():
    speeds = {"plain": [10, 20, 40], "ours": [30, 40, 160]}
    turns = [
        {"contender": name, "turn": turn, "steps_per_second": speed, "peak_memory": 10**9, "gpu_memory": 0}
        for name in speeds
        for turn, speed in enumerate(speeds[name])
    ]
    assert bench.summary(turns)["ratio to the first"].tolist() == ["1.00 (1.00 to 1.00)", "3.00 (2.00 to 4.00)"]


def test_our_scripts_race_the_peers_on_the_peers_network():
    def args_of(name, encoder):
        line_ups = bench.line_ups(["vf_atari.py"], "Phoenix", encoder)
        _, _, script, flags, _ = (line_ups["peers"] | line_ups["heads"])[name]
        return scripts.parse_flags(scripts.load(script), flags)

    for encoder in None, "compact":
        assert {args_of(f"C51, {name}", encoder).encoder for name in ("identical settings", "equal samples")} == {
            "nature"
        }
        assert args_of("vf_atari.py, Phoenix", encoder).encoder == (encoder or "pooled")


def test_each_kind_of_contender_takes_its_turn(tmp_path, monkeypatch):
    kinds = "plain baseline", "Stable-Baselines3 DQN", "C51, defaults", "emulator alone"
    peers = bench.line_ups(["c51_atari.py"], "Phoenix", None)["peers"]
    monkeypatch.setattr(bench, "line_ups", lambda *_: {"heads": {kind: peers[kind] for kind in kinds}})
    monkeypatch.setattr(bench, "get_context", lambda _: multiprocessing)  # as in forked.py
    short = "--repeats", 1, "--seconds", 1, "--threads", 1
    tool("bench", "c51_atari.py", "--section", "heads", *short, "--output", tmp_path / "bench.json")
    record = read_json(tmp_path / "bench.json")
    assert [turn["contender"] for turn in record["heads"] if turn["steps_per_second"] > 0] == list(kinds)
    assert all(0 < record["heads"][2][f"share_{part}"] < 1 for part in ("emulator", "acting", "sampling", "update"))
    assert record["head_costs"][0]["saved_bytes"] > 4 * 512 * 18 * 51 and record["hardware"]["threads"] == 1
