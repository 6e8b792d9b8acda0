"""Count an agent's parameters, bytes and multiply-adds, with no training. Other flags go to the scripts."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from tabulate import tabulate
from torch.utils.flop_counter import FlopCounterMode

from tools.lib import cli, figures, scripts
from utils import atari, models, settings

RESOLUTION_FLAGS = "n_atoms", "n_quantiles", "n_samples"  # a script's resolution is the first that it has
RESOLUTIONS = 8, 16, 32, 64, 128, 256, 512


def measure(script: ModuleType, args: Any, num_actions: int) -> dict[str, Any]:
    agent = script.make_agent(args, num_actions).eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        agent.q_values(torch.zeros(1, 4, 84, 84, dtype=torch.uint8))
    sizes = models.sizes(agent)
    return sizes | {
        "head_percent": round(100 * sizes["head"] / sizes["total"]),
        "features": agent.encoder.num_features,
        "bytes": sum(p.nbytes for p in agent.parameters()),
        "multiply_adds": counter.get_total_flops() // 2,  # of convolutions and matrix products, for one decision
    }


def draw(agents: dict[str, tuple[ModuleType, Any, int]], game: str, path: Path) -> None:
    figure, (ax,) = figures.grid(1)
    colours = figures.colours(agents)
    for name, (script, args, num_actions) in agents.items():
        flag = next((flag for flag in RESOLUTION_FLAGS if hasattr(args, flag)), None)
        variants = [replace(args, **{flag: n}) if flag else args for n in RESOLUTIONS]
        encoder = script.make_agent(args, num_actions).encoder  # a budget would shrink it as the head grows
        heads = [models.sizes(script.make_agent(variant, num_actions, encoder))["head"] for variant in variants]
        ax.loglog(RESOLUTIONS, heads, marker="o", markersize=3.5, color=colours[name], label=figures.title(name))
    ax.set_xticks(RESOLUTIONS, map(str, RESOLUTIONS))
    figures.count_ticks(ax.yaxis)
    ax.set(xlabel="resolution: atoms or samples", ylabel="head parameters", title=game)
    figures.save(figure, path)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scripts", nargs="*", metavar="SCRIPT", help="default: every *_atari.py beside the tools")
    parser.add_argument("--env-id", default="Phoenix", help="the game, which sets the number of actions")
    image = cli.output(".png", ".pdf", ".svg")
    parser.add_argument("--figure", type=image, help="default: params.png; none with --json")
    parser.add_argument("--json", action="store_true", help="print only a JSON list")
    parser.set_defaults(flags=[])


def run(options: argparse.Namespace) -> None:
    protocol, agents = atari.resolve(options.env_id), {}
    for entry in options.scripts or scripts.shipped():
        name, flags = scripts.split_flags(entry)
        script = scripts.load(name)
        args = scripts.parse_flags(script, [f"--env-id={options.env_id}", *flags, *options.flags])
        settings.check_size(args)
        agents[entry] = script, args, len(atari.action_names(atari.protocol_for(args)))
    rows = [{"script": entry} | measure(*agent) for entry, agent in agents.items()]
    if figure := options.figure or (None if options.json else Path("params.png")):
        draw(agents, protocol.game, figure)
    print(json.dumps(rows) if options.json else f"{tabulate(rows, 'keys', 'pipe', intfmt=',')}\n\nfigure: {figure}")
