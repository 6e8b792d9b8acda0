"""Film a game, in colour and at real speed, beside each action's return distribution."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import gaussian_filter1d

from tools import cli, runs
from tools.eval import play
from utils import InputError, atari

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 720, 420, 436, 704, 34, 376  # the picture, and the plot within it
BINS = RIGHT - LEFT
BACKGROUND, TEXT, OTHER, CHOSEN = "#14161a", "#d5d9e0", "#4a7fb5", "#ffb030"
FONT = ImageFont.load_default(12)


def picture(screen: np.ndarray, densities: np.ndarray, names: list[str], action: int, span: list[float]) -> np.ndarray:
    image = Image.new("RGB", (WIDTH, HEIGHT), BACKGROUND)
    image.paste(Image.fromarray(screen.repeat(2, 0).repeat(2, 1)))
    draw, row_height = ImageDraw.Draw(image), (BOTTOM - TOP) / len(names)
    draw.text((332, 10), "What the agent expects from each action", TEXT, FONT)
    for tick in MaxNLocator(6).tick_values(*span):
        if LEFT <= (x := LEFT + BINS * (tick - span[0]) / (span[1] - span[0])) <= RIGHT:
            draw.line([(x, TOP), (x, BOTTOM + 3)], "#2b2f36")
            draw.text((x, BOTTOM + 6), f"{round(tick, 9) + 0:g}", TEXT, FONT, "ma")
    draw.text(((LEFT + RIGHT) / 2, BOTTOM + 23), "discounted return, in clipped rewards", TEXT, FONT, "ma")
    for row, (name, heights) in enumerate(zip(names, densities / max(densities.max(), 1e-9), strict=True)):
        base, colour = TOP + (row + 1) * row_height, CHOSEN if row == action else OTHER
        outline = zip(range(LEFT, RIGHT), (base - 0.92 * row_height * heights).tolist(), strict=True)
        draw.polygon([(LEFT, base), *outline, (RIGHT, base)], colour)
        draw.text((LEFT - 8, base), name, CHOSEN if row == action else TEXT, FONT, "rs")
    return np.asarray(image)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    runs.add_model_arguments(parser)
    video = cli.output(".mp4", ".gif")
    parser.add_argument("--output", "--out", "-o", type=video, help="an .mp4 or .gif (default: <game>.mp4)")
    parser.add_argument("--seconds", type=cli.count, default=60, help="stop after this much play (default: 60)")
    parser.add_argument("--skip", type=cli.whole, default=0, help="seconds to leave out at the start")


def run(options: argparse.Namespace) -> None:
    atari.check_video_encoder()
    agent, args, protocol = runs.load_agent(options)
    first = options.skip * atari.STEPS_PER_SECOND
    protocol = replace(protocol, max_frames=min(protocol.max_frames, 60 * (options.skip + options.seconds)))
    (game,) = play(agent, args, protocol, 1)
    if first >= len(game.actions):
        raise InputError(f"the game lasts {len(game.actions) / atari.STEPS_PER_SECOND:.0f} s, less than --skip")

    seen = (obs for t, (obs, _) in enumerate(atari.retrace(protocol, game)) if t >= first)
    beliefs = [[x[0].numpy() for x in agent.return_distribution(torch.from_numpy(obs[None]))] for obs in seen]
    values, weights = np.array(beliefs).swapaxes(0, 1)  # (steps, actions, n)
    low, high = np.quantile(values.ravel(), [0.003, 0.997], weights=weights.ravel(), method="inverted_cdf")
    span = [low - 0.1 * (high - low) - 0.1, high + 0.1 * (high - low) + 0.1]  # one axis for the whole film
    edges, names = np.linspace(span[0], span[1], BINS + 1), atari.action_names(protocol)

    def densities(t: int) -> np.ndarray:
        counts = [np.histogram(v, edges, weights=w)[0] for v, w in zip(values[t], weights[t], strict=True)]
        return gaussian_filter1d(counts, 3, mode="constant")

    shown = enumerate(zip(atari.screens(protocol, game), game.actions, strict=True), -first)
    output = options.output or Path(f"{protocol.game}.mp4")
    atari.write_video(output, (picture(screen, densities(t), names, a, span) for t, (screen, a) in shown if t >= 0))
    print(f"{output}: {len(values) / atari.STEPS_PER_SECOND:.1f} s of {protocol.game}, score {game.score:,.0f}")
