"""Atari games on ale-py's C++ vector emulator, under one stated protocol."""

import difflib
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ale_py
import imageio_ffmpeg
import numpy as np
from ale_py import roms
from ale_py.vector_env import AtariVectorEnv

from . import InputError

FRAME_SKIP = 4
STEPS_PER_SECOND = 60 // FRAME_SKIP  # the console draws 60 frames a second
MAX_FRAMES = 108_000  # half an hour of play
GIF_PALETTE = "split[a][b];[a]palettegen[p];[b][p]paletteuse=dither=none"
TWO_PLAYER_ROMS = {"combat", "joust", "maze_craze", "warlords"}  # shipped with ale-py, but they cannot be loaded
ROMS = {rom.title().replace("_", ""): rom for rom in roms.get_all_rom_ids() if rom not in TWO_PLAYER_ROMS}

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


@dataclass(frozen=True)
class Protocol:
    """The rules of play. Scores are comparable only under equal protocols."""

    game: str
    sticky_actions: float = 0.25  # the chance, each frame, that the console repeats the previous action
    noop_max: int = 0  # a game opens with up to this many idle frames
    max_frames: int = MAX_FRAMES

    def __str__(self) -> str:
        start = f"random start of up to {self.noop_max} frames" if self.noop_max else "no random start"
        return (
            f"{self.game}: sticky actions {self.sticky_actions:g}, {start}, "
            f"frame skip {FRAME_SKIP}, 4 screens of 84x84, cap {self.max_frames:,} frames"
        )


def resolve(env_id: str, max_frames: int = MAX_FRAMES) -> Protocol:
    """The protocol that a name implies: `Q*bert`, `name_this_game`, `ALE/Pong-v5`, `PongNoFrameskip-v4`..."""
    if not 100 <= max_frames < 2**31:
        raise InputError(f"--max-episode-frames must be from 100 to 2**31, not {max_frames}")
    name = re.sub(r"^(ale_py:)?ale/", "", env_id.strip().lower())
    name, version = re.findall(r"(?s)^(.*?)(?:(?:noframeskip|deterministic)?[-_ ]v([045]))?$", name)[0]
    games = {game.lower(): game for game in ROMS} | {"montezumasrevenge": "MontezumaRevenge"}
    key = re.sub(r"[\W_]", "", name)
    if key not in games:
        close = difflib.get_close_matches(key, games, n=1)
        hint = f"did you mean {games[close[0]]}?" if close else "try a name such as Phoenix or ALE/Pong-v5"
        raise InputError(f"unknown game {env_id!r}: {hint}")
    if version == "4":  # no sticky actions, so only the random start keeps an agent from memorising one game
        return Protocol(games[key], sticky_actions=0.0, noop_max=30, max_frames=max_frames)
    return Protocol(games[key], max_frames=max_frames)


def emulator(protocol: Protocol, num_envs: int, threads: int, **screen: Any) -> AtariVectorEnv:
    if num_envs < 1:  # the emulator would crash
        raise InputError(f"the number of games must be 1 or more, not {num_envs}")
    return AtariVectorEnv(
        ROMS[protocol.game],
        num_envs,
        num_threads=min(threads, num_envs),
        frameskip=FRAME_SKIP,
        repeat_action_probability=protocol.sticky_actions,
        noop_max=protocol.noop_max,
        max_num_frames_per_episode=protocol.max_frames,
        autoreset_mode="SameStep",  # the default spends a step on each reset
        reward_clipping=False,  # the default hides the score
        use_fire_reset=False,
        **screen,
    )


def action_names(protocol: Protocol) -> list[str]:
    """The game's own action set, in the order in which agents number it."""
    return [action.name for action in emulator(protocol, 1, 1).ale.get_action_set()]


def game_seeds(seed: Sequence[int], count: int) -> np.ndarray:
    """Independent seeds. Given one integer the emulator would count up from it, and runs would share games."""
    return (np.random.SeedSequence(seed).generate_state(count) >> 1).astype(np.int64)


class Game(NamedTuple):
    """A finished game."""

    env: int
    score: float  # raw, over all lives
    length: int  # in agent steps
    truncated: bool  # it hit the frame cap


class Step(NamedTuple):
    """What one action did in each environment."""

    frames: np.ndarray  # (E, 84, 84) the screen that followed: a finished game's last, not the next one's first
    rewards: np.ndarray  # (E,) clipped to ±1
    terminated: np.ndarray  # (E,) the game ended by its own rules
    life_lost: np.ndarray  # (E,)
    game_over: np.ndarray  # (E,) terminated or at the frame cap
    games: list[Game]


class Atari:
    """Games played side by side, each starting again when it ends. They run on between `send` and `recv`."""

    def __init__(self, protocol: Protocol, seeds: np.ndarray, threads: int = 1) -> None:
        self.env = emulator(protocol, len(seeds), threads)
        self.num_actions = len(self.env.ale.get_action_set())
        self.obs: np.ndarray  # (E, 4, 84, 84) uint8, newest screen last, blank before a game's first
        self.obs, self.info = self.env.reset(seed=seeds)
        self.scores = np.zeros(len(seeds))
        self.lengths = np.zeros(len(seeds), dtype=np.int64)
        self.sent = False

    def send(self, actions: np.ndarray) -> None:
        # Given a bad action, or calls out of turn, the emulator hangs and ignores Ctrl-C.
        if self.sent:
            raise RuntimeError("send() twice without recv()")
        if actions.min() < 0 or actions.max() >= self.num_actions:
            raise ValueError(f"actions must be from 0 to {self.num_actions - 1}, not {actions}")
        self.env.send(actions)
        self.sent = True

    def recv(self) -> Step:
        if not self.sent:
            raise RuntimeError("recv() without send()")
        self.sent, lives = False, self.info["lives"]
        self.obs, rewards, terminated, truncated, self.info = self.env.recv()
        self.scores += rewards
        self.lengths += 1
        game_over, frames, games = terminated | truncated, self.obs[:, -1].copy(), []
        for i in np.flatnonzero(game_over).tolist():
            frames[i] = self.info["final_obs"][i, -1]
            games.append(Game(i, float(self.scores[i]), int(self.lengths[i]), not terminated[i]))
            self.scores[i] = self.lengths[i] = 0
        life_lost = (self.info["lives"] < lives) & ~game_over
        return Step(frames, np.sign(rewards).astype(np.float32), terminated, life_lost, game_over, games)


class Playthrough(NamedTuple):
    """One whole game, with enough to play it back."""

    score: float
    truncated: bool
    seed: int
    actions: np.ndarray


def play(
    policy: Callable[[np.ndarray], np.ndarray], protocol: Protocol, episodes: int, seed: int, epsilon: float
) -> list[Playthrough]:
    """Play whole games, ε-greedily. Each has its own emulator and is played out, so short ones are not favoured."""
    seeds, played = game_seeds((seed, 1, 1), episodes), {}  # (seed, 0, step) are the training games
    waiting, running = list(range(episodes)), dict[int, tuple[Atari, np.random.Generator, list[int]]]()
    while waiting or running:
        while waiting and len(running) < 16:
            i = waiting.pop(0)
            running[i] = Atari(protocol, seeds[i : i + 1]), np.random.default_rng(seeds[i]), []
        greedy = policy(np.concatenate([env.obs for env, _, _ in running.values()]))
        for action, (env, rng, actions) in zip(greedy, running.values(), strict=True):
            actions.append(int(rng.integers(env.num_actions) if rng.random() < epsilon else action))
            env.send(np.array(actions[-1:]))
        for i, (env, _, actions) in list(running.items()):
            for game in env.recv().games:
                played[i] = Playthrough(game.score, game.truncated, int(seeds[i]), np.array(actions))
                del running[i]
    return [played[i] for i in range(episodes)]


def retrace(protocol: Protocol, game: Playthrough) -> Iterator[tuple[np.ndarray, Step]]:
    """What the agent saw before each action, (4, 84, 84), and what the action did."""
    env = Atari(protocol, np.array([game.seed]))
    for action in game.actions:
        obs = env.obs[0]
        env.send(np.array([action]))
        yield obs, env.recv()


def screens(protocol: Protocol, game: Playthrough) -> Iterator[np.ndarray]:
    """The (210, 160, 3) colour screen before each action, from a twin emulator that repeats the game."""
    twin = emulator(protocol, 1, 1, grayscale=False, img_height=210, img_width=160, stack_num=1)
    obs: np.ndarray = twin.reset(seed=np.array([game.seed]))[0]
    for action in game.actions:
        yield obs[0, 0]
        obs = twin.step(np.array([action]))[0]


def check_video_encoder() -> None:
    try:
        found = shutil.which(imageio_ffmpeg.get_ffmpeg_exe())
    except RuntimeError:
        found = None
    if not found:
        raise InputError("video needs ffmpeg, which was not found: install it, or name it in IMAGEIO_FFMPEG_EXE")


def write_video(path: Path, images: Iterable[np.ndarray]) -> None:
    """An MP4 or a GIF with one image an agent step, which plays at the game's real speed."""
    gif = {"codec": "gif", "pix_fmt_out": "pal8", "output_params": ["-vf", GIF_PALETTE]}
    options = gif if path.suffix.lower() == ".gif" else {"quality": 8}
    writer = None
    try:
        for image in images:
            if writer is None:
                size = image.shape[1::-1]
                writer = imageio_ffmpeg.write_frames(
                    str(path.absolute()),
                    size,
                    fps=STEPS_PER_SECOND,
                    macro_block_size=2,
                    ffmpeg_log_level="error",
                    **options,
                )
                writer.send(None)
            writer.send(np.ascontiguousarray(image))
    finally:
        if writer is not None:
            writer.close()
