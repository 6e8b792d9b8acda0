"""The runs of the published study."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from tools.lib.games import GAME_SETS

AGENTS = {
    "nfdrl": "nfdrl_atari.py",
    "vf": "vf_atari.py",
    "c51": "c51_atari.py",
    "nfdrl-exact": "nfdrl_atari.py --loss exact",
    "nfdrl-as-written": "nfdrl_atari.py --loss kde --no-shift --mean-weight 0 --fence 0 --terminal-std 0.05 "
    "--no-precision-weights",
    "nfdrl-mean-only": "nfdrl_atari.py --flow-weight 0",
    "ivf": "vf_atari.py --variant ivf",
    "c51-14": "c51_atari.py --n-atoms 14",
    "nfdrl-points": "nfdrl_atari.py --no-clip-rewards",
    "vf-points": "vf_atari.py --no-clip-rewards",
    "c51-points": "c51_atari.py --no-clip-rewards",
    "c51-points-500": "c51_atari.py --no-clip-rewards --v-min 0 --v-max 500",
    "c51-points-1000": "c51_atari.py --no-clip-rewards --v-min 0 --v-max 1000",
}
FIXED_SIZE_RECIPE = "--target-network-frequency=2000", "--gamma=0.98", "--patience=0"  # for compact and nature
BUDGETS = 12_000, 40_000  # of parameters
OWN_SIZE = 0  # no --parameters
STEPS = 500_000

HEADS = "nfdrl", "vf", "c51"
ABLATED = "nfdrl-exact", "nfdrl-as-written", "nfdrl-mean-only", "ivf"
FIVE, TWO = GAME_SETS["atari5"], ["Phoenix", "Qbert"]
# Drawn at random from the 45 games with published curves that are neither in Atari-5 nor in its validation set.
UNTOUCHED = "Alien Amidar Asteroids Bowling Centipede CrazyClimber Gravitar Kangaroo Riverraid SpaceInvaders"


class Trial(NamedTuple):
    agent: str
    encoder: str
    budget: int
    game: str
    seed: int

    @property
    def flags(self) -> list[str]:
        flags = [f"--exp-name={self.agent}", f"--encoder={self.encoder}"]
        if self.budget:
            flags.append(f"--parameters={self.budget}")
        if self.encoder != "pooled":
            flags += FIXED_SIZE_RECIPE
        return flags


def grid(
    agents: Sequence[str],
    games: Sequence[str],
    seeds: Sequence[int],
    encoder: str = "pooled",
    budget: int = OWN_SIZE,
    steps: int = STEPS,
) -> dict[Trial, int]:
    """Trials and their steps, in the order that makes an unfinished table most useful: whole seeds, whole agents."""
    return {Trial(agent, encoder, budget, game, seed): steps for seed, agent, game in product(seeds, agents, games)}


SHIPPED = [*grid(["nfdrl"], FIVE, [1]), *grid(["vf", "c51"], ["Phoenix"], [1])]  # their models are kept
PARTS = {  # a trial that is named twice keeps its first place and its last length
    "atari5": {
        **grid(HEADS, FIVE, [1, 2, 3], "compact"),
        **grid(["nfdrl", "c51"], FIVE, [1], "nature"),
        **grid(["nfdrl"], ["Phoenix"], [1], steps=10_000_000),
        **grid([*HEADS, "c51-14"], FIVE, [1, 2, 3], budget=40_000),
        **grid([*HEADS, "c51-14"], FIVE, [1, 2], budget=12_000),
        **grid(HEADS, FIVE, [2]),
        **grid(["nfdrl"], FIVE, [1], steps=10_000_000),
        **grid(["vf", "c51"], FIVE, [1], steps=2_500_000),
        **grid(["vf", "c51"], ["Phoenix"], [1], steps=10_000_000),
    },
    "ablations": {
        **grid([*ABLATED, "c51-14"], TWO, [1, 2], "compact"),
        **grid(ABLATED, TWO, [1, 2], budget=40_000),
    },
    "validation": grid(HEADS, GAME_SETS["atari5-val"], [1], "compact"),
    "breadth": grid(["nfdrl"], UNTOUCHED.split(), [1]),
    "points": {
        **grid([f"{head}-points" for head in HEADS], TWO, [1, 2, 3], "compact", steps=240_000),
        **grid(["c51-points-500"], ["Phoenix"], [1, 2, 3], "compact", steps=240_000),
        **grid(["c51-points-1000"], ["Qbert"], [1, 2, 3], "compact", steps=240_000),
    },
}
