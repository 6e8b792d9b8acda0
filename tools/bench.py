"""Measure steps a second and memory beside Stable-Baselines3, a plain baseline and the emulator alone.

The contenders of a section take short turns, so that a machine's drift hits them alike. Run it on a quiet machine.
"""

import argparse
import importlib.util
import json
import tempfile
from contextlib import ExitStack
from importlib import metadata
from multiprocessing import get_context
from typing import Any

import pandas as pd
import torch

from tools.lib import cli, contenders, scripts, tables
from tools.lib.bench_tables import CHECKPOINT_SECONDS, SECTIONS, head_table, save_table, summary
from utils import InputError, atari, command, hardware, provenance

Contender = tuple[Any, ...]  # a function of `contenders`, the game, and the function's own arguments
OPTIONS = {  # those that matter on each device
    "cpu": ["--threads 1", "--threads 1 --no-muon", "--threads 1 --compile", "", "--compile"],
    "cuda": [
        "",
        "--compile",
        "--no-cuda-graphs",
        "--no-gpu-replay",
        "--threads 4",
        "--num-envs 64 --batch-size 256 --train-frequency 64",
    ],
}


def line_ups(names: list[str], game: str, encoder: str | None) -> dict[str, dict[str, Contender]]:
    """The first of each section is what the others are compared with."""

    def ours(name: str, flags: str = "", game: str = game, fill: bool = False) -> Contender:
        return contenders.script, game, name, [*([f"--encoder={encoder}"] if encoder else []), *flags.split()], fill

    c51, as_peers = "c51_atari.py", "--encoder nature --n-step 1 --screen-shift 0 --target-network-frequency 10000"
    peers = {
        "plain baseline": (contenders.plain_c51, game),
        "Stable-Baselines3 DQN": (contenders.sb3_dqn, game),
        "C51, identical settings": ours(c51, f"--num-envs 1 --batch-size 32 --train-frequency 4 {as_peers}"),
        "C51, equal samples": ours(c51, f"--num-envs 32 --batch-size 256 --train-frequency 32 {as_peers}"),
        "C51, defaults": ours(c51),
        "emulator alone": (contenders.emulator, game),
    }
    games, sizes = dict.fromkeys([game, "BattleZone"]), (10**5, 10**6)
    return {
        "peers": peers,
        "heads": {f"{name}, {on}": ours(name, game=on) for on in games for name in names},
        "replay": {f"{n:,} screens": ours(c51, f"--buffer-size {n}", fill=True) for n in sizes},
        "options": {flags or "all threads": ours("nfdrl_atari.py", flags) for flags in OPTIONS[contenders.DEVICE.type]},
    }


def race(line_up: dict[str, Contender], options: argparse.Namespace) -> list[dict[str, Any]]:
    context, lines, turns = get_context("spawn"), dict[str, Any](), []

    def answer(name: str) -> dict[str, Any]:
        try:
            reply = lines[name].recv()
        except EOFError:
            reply = "its process ended"
        if isinstance(reply, str):
            raise InputError(f"{name}: {reply}")
        return reply

    with ExitStack() as cleanup:
        for name, (function, game, *own) in line_up.items():
            folder = cleanup.enter_context(tempfile.TemporaryDirectory())
            lines[name], far_end = context.Pipe()
            process = context.Process(
                target=contenders.serve, args=(far_end, function, game, options.threads, folder, *own)
            )
            process.start()
            far_end.close()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
        for name in lines:
            answer(name)  # it is warm
        for turn in cli.progress(range(options.repeats)):
            for name, line in lines.items():
                line.send(options.seconds)
                turns.append({"contender": name, "turn": turn} | answer(name))
    return turns


def add_arguments(parser: argparse.ArgumentParser) -> None:
    threads = min(hardware.TORCH_THREADS if contenders.DEVICE.type == "cpu" else 16, hardware.cores())
    parser.add_argument("scripts", nargs="*", metavar="SCRIPT", help="for the heads section (default: all)")
    parser.add_argument("--env-id", default="Phoenix", help="one of the usual 57 games (default: Phoenix)")
    parser.add_argument("--encoder", help="in place of the scripts' default, where no peer sets it")
    parser.add_argument("--section", nargs="+", choices=SECTIONS, default=SECTIONS, help="replay takes 9 GB of memory")
    parser.add_argument("--repeats", type=cli.count, default=7, help="turns for each contender (default: 7)")
    parser.add_argument("--seconds", type=cli.count, default=2, help="the length of a turn (default: 2)")
    parser.add_argument("--threads", type=cli.count, default=threads, help="for every contender")
    parser.add_argument("--output", "--out", "-o", type=cli.output(".json"), default="bench.json", help="every turn")


def run(options: argparse.Namespace) -> None:
    names, game = options.scripts or scripts.shipped(), atari.resolve(options.env_id).game
    modules = [scripts.load(name) for name in names]
    for module in modules if options.encoder else []:  # refuse an unknown encoder before any race
        scripts.parse_flags(module, [f"--encoder={options.encoder}"])
    torch.set_num_threads(options.threads)
    command.forgive_output()
    record: dict[str, Any] = {
        "commit": provenance.commit(scripts.ROOT),
        "versions": provenance.versions(),
        "hardware": hardware.describe(contenders.DEVICE, hardware.has_bf16(contenders.DEVICE)),
        "game": game,
        "encoder": options.encoder,
        "seconds": options.seconds,
    }
    if "peers" in options.section:
        if not all(map(importlib.util.find_spec, ("stable_baselines3", "cv2"))):
            raise InputError("the peers need Stable-Baselines3: pip install stable-baselines3 opencv-python-headless")
        record["versions"]["stable-baselines3"] = metadata.version("stable-baselines3")
    print(f"{record['hardware']}\nMedians of {options.repeats} turns, with the least and the most.")
    for section in options.section:
        record[section] = race(line_ups(names, game, options.encoder)[section], options)
        print(f"\n{tables.markdown(summary(record[section]))}", flush=True)
        if section == "heads":
            costs = {name: contenders.head_costs(name, 18) for name in names}
            record["head_costs"] = [{"script": n} | next(costs[n]) for _ in range(options.repeats) for n in names]
            print(f"\n{tables.markdown(head_table(record['head_costs']))}")
        if section == "replay":
            steps = int(CHECKPOINT_SECONDS * pd.DataFrame(record[section])["steps_per_second"].median())
            record["saves"] = {"steps": steps, "seconds": contenders.save_times(game, steps, 3)}
            print(f"\n{tables.markdown(save_table(record['saves']))}")
        options.output.write_text(json.dumps(record, indent=1) + "\n")
    print(f"\nwritten to {options.output}")
