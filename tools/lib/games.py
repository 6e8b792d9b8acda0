"""Named sets of games."""

from collections.abc import Sequence

from tools.lib import scores

ATARI100K = """Alien Amidar Assault Asterix BankHeist BattleZone Boxing Breakout ChopperCommand CrazyClimber DemonAttack
Freeway Frostbite Gopher Hero Jamesbond Kangaroo Krull KungFuMaster MsPacman Pong PrivateEye Qbert RoadRunner Seaquest
UpNDown"""
GAME_SETS = {
    "atari5": list(scores.ATARI5),
    "atari5-val": ["BankHeist", "VideoPinball", "Assault", "MsPacman", "YarsRevenge"],
    "atari57": list(scores.BASELINES.index),
    "atari100k": ATARI100K.split(),
}


def expand(names: Sequence[str]) -> list[str]:
    """Games, with each set's name replaced by its games. `atari100k-v4` gives each the ending `-v4`."""
    sets = {name.replace("-", ""): games for name, games in GAME_SETS.items()}
    games = []
    for name in names:
        key = name.strip().lower().replace("_", "").replace("-", "")
        ending = "-v4" if key.endswith("v4") else ""
        games += [game + ending for game in sets.get(key.removesuffix("v4"), [])] or [name]
    return games
