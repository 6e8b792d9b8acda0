"""Film a game, in colour and at real speed, beside each action's return distribution."""

import argparse
import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import gaussian_filter1d

from tools.lib import agents, cli
from utils import InputError, atari, models, video

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 720, 420, 436, 704, 34, 376  # the picture, and the plot within it
BINS = RIGHT - LEFT
BACKGROUND, TEXT, OTHER, CHOSEN, MEAN = "#14161a", "#d5d9e0", "#4a7fb5", "#ffb030", "#f4f6fa"
FONT = ImageFont.load_default(12)


class Belief(NamedTuple):
    """What the agent expects from each action in one state."""

    densities: np.ndarray  # (A, BINS)
    means: np.ndarray  # (A,)
    chosen: int


def picture(screen: np.ndarray, belief: Belief, names: Sequence[str], span: list[float], units: str) -> np.ndarray:
    def x_of(value: float) -> float:
        return LEFT + BINS * (value - span[0]) / (span[1] - span[0])

    image = Image.new("RGB", (WIDTH, HEIGHT), BACKGROUND)
    image.paste(Image.fromarray(screen.repeat(2, 0).repeat(2, 1)))
    draw = ImageDraw.Draw(image)
    draw.text((332, 10), "What the agent expects from each action; a bar marks the mean", TEXT, FONT)
    for tick in MaxNLocator(6).tick_values(*span):
        if LEFT <= (x := x_of(tick)) <= RIGHT:
            draw.line([(x, TOP), (x, BOTTOM + 3)], "#2b2f36")
            draw.text((x, BOTTOM + 6), f"{round(tick, 9) + 0:g}", TEXT, FONT, "ma")
    draw.text(((LEFT + RIGHT) / 2, BOTTOM + 23), f"discounted return, {units}", TEXT, FONT, "ma")

    row_height = (BOTTOM - TOP) / len(names)
    heights = 0.92 * row_height * belief.densities / max(belief.densities.max(), 1e-9)
    for row, name in enumerate(names):
        base = TOP + (row + 1) * row_height
        outline = zip(range(LEFT, RIGHT), (base - heights[row]).tolist(), strict=True)
        draw.polygon([(LEFT, base), *outline, (RIGHT, base)], CHOSEN if row == belief.chosen else OTHER)
        draw.text((LEFT - 8, base), name, CHOSEN if row == belief.chosen else TEXT, FONT, "rs")
        x = min(max(x_of(belief.means[row]), LEFT), RIGHT)
        draw.line([(x, base - row_height + 1), (x, base)], MEAN, width=2)
    return np.asarray(image)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    agents.add_arguments(parser)
    film = cli.output(".mp4", ".gif")
    parser.add_argument("--output", "--out", "-o", type=film, help="an .mp4 or .gif (default: <game>.mp4)")
    parser.add_argument("--seconds", type=cli.count, default=60, help="stop after this much play (default: 60)")
    parser.add_argument("--skip", type=cli.whole, default=0, help="seconds to leave out at the start")


def run(options: argparse.Namespace) -> None:
    video.ffmpeg()
    trained = agents.from_options(options)
    agent, args, protocol = trained[:3]
    first = options.skip * atari.STEPS_PER_SECOND
    protocol = replace(protocol, max_frames=min(protocol.max_frames, 60 * (options.skip + options.seconds)))
    (game,) = models.play(agent, protocol, 1, args, keep=protocol.max_frames)
    if first >= len(game.actions):
        raise InputError(f"the game lasts {len(game.actions) / atari.STEPS_PER_SECOND:.0f} s, less than --skip")

    with models.repeatable(args.seed):
        seen = (torch.from_numpy(obs[None]) for t, obs in game.seen.items() if t >= first)
        predictions = [[x[0].numpy() for x in agent.return_distribution(obs)] for obs in seen]
    values, weights = np.array(predictions).swapaxes(0, 1)  # (steps, actions, n)
    low, high = np.quantile(values.ravel(), [0.003, 0.997], weights=weights.ravel(), method="inverted_cdf")
    span = [low - 0.1 * (high - low) - 0.1, high + 0.1 * (high - low) + 0.1]  # one axis for the whole film
    edges = np.linspace(span[0], span[1], BINS + 1)

    def belief(t: int) -> Belief:
        counts = [np.histogram(v, edges, weights=w)[0] for v, w in zip(values[t], weights[t], strict=True)]
        means = (values[t] * weights[t]).sum(-1)
        return Belief(gaussian_filter1d(counts, 3, mode="constant"), means, game.actions[first + t])

    names = atari.action_names(trained.protocol)
    screens = itertools.islice(atari.screens(protocol, game), first, None)
    output = options.output or Path(f"{protocol.game}.mp4")
    video.write(output, (picture(screen, belief(t), names, span, trained.units) for t, screen in enumerate(screens)))
    print(f"{output}: {len(values) / atari.STEPS_PER_SECOND:.1f} s of {protocol.game}, score {game.score:,.0f}")
    print(trained.describe())
