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

from tools import cli, contenders, scripts, tables
from utils import InputError, atari

SECTIONS = "peers", "heads", "replay"
CHECKPOINT_SECONDS = 300  # the scripts' default
Contender = tuple[Any, ...]  # a function of `contenders`, the game, and the function's own arguments


def line_ups(names: list[str], game: str, encoder: str) -> dict[str, dict[str, Contender]]:
    """The first of each section is what the others are compared with."""

    def ours(name: str, flags: str = "", game: str = game, fill: bool = False, encoder: str = "nature") -> Contender:
        return contenders.script, game, name, [f"--encoder={encoder}", *flags.split()], fill

    c51, as_peers = "c51_atari.py", "--n-step 1 --screen-shift 0"
    peers = {
        "plain baseline": (contenders.plain_c51, game),
        "Stable-Baselines3 DQN": (contenders.sb3_dqn, game),
        "C51, identical settings": ours(c51, f"--num-envs 1 --batch-size 32 --train-frequency 4 {as_peers}"),
        "C51, equal samples": ours(c51, f"--num-envs 32 --batch-size 256 --train-frequency 32 {as_peers}"),
        "C51, defaults": ours(c51),
        "emulator alone": (contenders.emulator, game),
    }
    if torch.cuda.is_available():
        peers |= {f"{name}, no CUDA graphs": ours(name, "--no-cuda-graphs") for name in names}
    games, sizes = dict.fromkeys([game, "BattleZone"]), (10**5, 10**6)
    return {
        "peers": peers,
        "heads": {f"{name}, {on}": ours(name, game=on, encoder=encoder) for on in games for name in names},
        "replay": {f"{n:,} screens": ours(c51, f"--buffer-size {n}", fill=True, encoder=encoder) for n in sizes},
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
            answer(name)  # it is warm
        for turn in cli.progress(range(options.repeats)):
            for name, line in lines.items():
                line.send(options.seconds)
                turns.append({"contender": name, "turn": turn} | answer(name))
    return turns


def spread(values: pd.Series, digits: int = 0) -> str:
    return f"{values.median():,.{digits}f} ({values.min():,.{digits}f} to {values.max():,.{digits}f})"


def summary(turns: list[dict[str, Any]]) -> pd.DataFrame:
    frame, rows = pd.DataFrame(turns).set_index("turn"), []
    first = frame.loc[frame["contender"] == turns[0]["contender"], "steps_per_second"]
    for name, own in frame.groupby("contender", sort=False):
        row = {"contender": name, "steps/s": spread(own["steps_per_second"])}
        row |= {"ratio to the first": spread(own["steps_per_second"] / first, 2)}
        row |= {"peak GB": f"{own['peak_memory'].max() / 1e9:.2f}"}
        row |= {"GPU GB": f"{own['gpu_memory'].max() / 1e9:.2f}"} if own["gpu_memory"].any() else {}
        for part in "emulator", "acting", "sampling", "update":
            if pd.notna(share := own.get(f"share_{part}", pd.Series(dtype=float)).median()):
                row[part] = f"{share:.0%}"
        rows.append(row)
    return pd.DataFrame(rows).fillna("-")


def head_table(turns: list[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(
        {"head alone, 18 actions": name, "update, ms": spread(own["update_ms"], 1), "kept for backward, MB": megabytes}
        for name, own in pd.DataFrame(turns).groupby("script", sort=False)
        for megabytes in [f"{own['saved_bytes'].max() / 1e6:.2f}"]
    )


def save_table(saves: dict[str, Any]) -> pd.DataFrame:
    seconds = pd.Series(saves["seconds"])
    row = {"new screens in a checkpoint": f"{saves['steps']:,}", "seconds to save": spread(seconds, 2)}
    return pd.DataFrame([row | {"% of the run's time": spread(100 * seconds / CHECKPOINT_SECONDS, 2)}])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scripts", nargs="*", metavar="SCRIPT", help="for the heads section (default: all)")
    parser.add_argument("--env-id", default="Phoenix", help="one of the usual 57 games (default: Phoenix)")
    parser.add_argument("--encoder", default="nature", help="for heads and replay (default: nature, as the peers have)")
    parser.add_argument("--section", nargs="+", choices=SECTIONS, default=SECTIONS, help="replay takes 9 GB of memory")
    parser.add_argument("--repeats", type=cli.count, default=7, help="turns for each contender (default: 7)")
    parser.add_argument("--seconds", type=cli.count, default=2, help="the length of a turn (default: 2)")
    parser.add_argument("--threads", type=cli.count, default=min(8, cli.cores()), help="for every contender")
    parser.add_argument("--output", "--out", "-o", type=cli.output(".json"), default="bench.json", help="every turn")


def run(options: argparse.Namespace) -> None:
    names, game = options.scripts or scripts.shipped(), atari.resolve(options.env_id).game
    modules = [scripts.load(name) for name in names]
    for module in modules:  # refuse an unknown encoder before any race
        scripts.parse_flags(module, [f"--encoder={options.encoder}"])
    torch.set_num_threads(options.threads)
    about = modules[0].provenance(torch.cuda.is_available(), modules[0].has_bf16(contenders.DEVICE))
    record: dict[str, Any] = {key: about[key] for key in ("commit", "versions", "hardware")} | {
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
            record["saves"] = {"steps": steps, "seconds": contenders.save_times(steps, 3)}
            print(f"\n{tables.markdown(save_table(record['saves']))}")
        options.output.write_text(json.dumps(record, indent=1) + "\n")
    print(f"\nwritten to {options.output}")
