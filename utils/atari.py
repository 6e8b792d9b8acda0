"""Atari games on ale-py's C++ vector emulator, under one stated protocol."""

import difflib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import ale_py
import numpy as np
from ale_py import roms
from ale_py.vector_env import AtariVectorEnv

from . import InputError

FRAME_SKIP = 4
STEPS_PER_SECOND = 60 // FRAME_SKIP  # the console draws 60 frames a second
MAX_FRAMES = 108_000  # half an hour of play
USUAL_BUDGETS = 400_000, 1_000_000, 2_000_000, 4_000_000, 10_000_000, 20_000_000, 40_000_000  # in frames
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
    full_action_space: bool = False  # all 18 actions, not only those that the game uses

    def __str__(self) -> str:
        start = f"random start of up to {self.noop_max} frames" if self.noop_max else "no random start"
        actions = "all 18 actions, " if self.full_action_space else ""
        return (
            f"{self.game}: sticky actions {self.sticky_actions:g}, {start}, {actions}"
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


def protocol_for(args: Any) -> Protocol:
    """The one that a script's flags ask for."""
    return replace(resolve(args.env_id, args.max_episode_frames), full_action_space=args.full_action_space)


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
        full_action_space=protocol.full_action_space,
        autoreset_mode="SameStep",  # the default spends a step on each reset
        reward_clipping=False,  # the default hides the score
        use_fire_reset=False,
        **screen,
    )


@functools.cache
def action_names(protocol: Protocol) -> tuple[str, ...]:
    """In the order in which agents number them."""
    return tuple(action.name for action in emulator(protocol, 1, 1).ale.get_action_set())


def without_rollover(rewards: np.ndarray) -> np.ndarray:
    """A score that passes its counter's last digit starts again from 0, which the emulator pays as a huge loss.

    Counters have five digits or more here, since a true loss can reach 10,000: Skiing's for missed gates.
    """
    if rewards.min() > -50_000:
        return rewards
    counter = 10 ** np.ceil(np.log10(np.maximum(-rewards, 1))).astype(np.int64)
    return np.where(rewards > -50_000, rewards, rewards + counter)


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
    rewards: np.ndarray  # (E,) in the game's own points
    terminated: np.ndarray  # (E,) the game ended by its own rules
    life_lost: np.ndarray  # (E,)
    game_over: np.ndarray  # (E,) terminated or at the frame cap
    games: list[Game]


class Atari:
    """Games played side by side, each starting again when it ends. They run on between `send` and `recv`."""

    def __init__(self, protocol: Protocol, seeds: np.ndarray, threads: int = 1) -> None:
        self.env = emulator(protocol, len(seeds), threads)
        self.num_actions = len(self.env.ale.get_action_set())
        self.reset(seeds)

    def reset(self, seeds: np.ndarray) -> None:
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
        rewards = without_rollover(rewards)
        self.scores += rewards
        self.lengths += 1
        game_over, frames, games = terminated | truncated, self.obs[:, -1].copy(), []
        for i in np.flatnonzero(game_over).tolist():
            frames[i] = self.info["final_obs"][i, -1]
            games.append(Game(i, float(self.scores[i]), int(self.lengths[i]), not terminated[i]))
            self.scores[i] = self.lengths[i] = 0
        life_lost = (self.info["lives"] < lives) & ~game_over
        return Step(frames, rewards.astype(np.float32), terminated, life_lost, game_over, games)


class Playthrough(NamedTuple):
    """One whole game, with enough to play it back."""

    score: float
    truncated: bool
    seed: int
    actions: np.ndarray  # (T,)
    outcomes: Step  # with a row for each action, and no frames
    seen: dict[int, np.ndarray]  # some evenly spaced steps, and what the agent saw before each


class Player:
    """One ε-greedy game on an emulator of its own."""

    def __init__(self, env: Atari, seed: int, epsilon: float, keep: int) -> None:
        self.env = env
        self.rng = np.random.default_rng(seed)
        self.seed = seed
        self.epsilon = epsilon
        self.keep = keep
        self.stride = 1
        self.seen: dict[int, np.ndarray] = {}
        self.actions: list[int] = []
        self.outcomes: list[tuple[float, bool, bool, bool]] = []

    def send(self, greedy: int) -> None:
        if self.keep and len(self.actions) % self.stride == 0:
            self.seen[len(self.actions)] = self.env.obs[0].copy()
            if len(self.seen) > self.keep:
                self.stride *= 2
                self.seen = {t: obs for t, obs in self.seen.items() if t % self.stride == 0}
        explore = self.rng.random() < self.epsilon
        self.actions.append(int(self.rng.integers(self.env.num_actions) if explore else greedy))
        self.env.send(np.array(self.actions[-1:]))

    def recv(self) -> Playthrough | None:
        """The whole game, once it has ended."""
        step = self.env.recv()
        self.outcomes.append((step.rewards[0], step.terminated[0], step.life_lost[0], step.game_over[0]))
        if not step.games:
            return None
        rewards, terminated, life_lost, game_over = map(np.array, zip(*self.outcomes, strict=True))
        outcomes = Step(step.frames[:0], rewards, terminated, life_lost, game_over, step.games)
        (game,) = step.games
        return Playthrough(game.score, game.truncated, self.seed, np.array(self.actions), outcomes, self.seen)


def play(
    policy: Callable[[np.ndarray], np.ndarray],
    protocol: Protocol,
    episodes: int,
    seed: int,
    epsilon: float,
    keep: int = 0,
) -> list[Playthrough]:
    """Play whole games, each to its end, so that short ones are not favoured. Each keeps up to `keep` of its states."""
    waiting = list(enumerate(game_seeds((seed, 1, 1), episodes).tolist()))  # (seed, 0, step) are the training games
    running, played = dict[int, Player](), {}
    idle: list[Atari] = []  # to reset an emulator takes half as long as to build one
    while waiting or running:
        while waiting and len(running) < 16:
            number, game_seed = waiting.pop(0)
            if idle:
                (env := idle.pop()).reset(np.array([game_seed]))
            else:
                env = Atari(protocol, np.array([game_seed]))
            running[number] = Player(env, game_seed, epsilon, keep)
        greedy = policy(np.concatenate([player.env.obs for player in running.values()]))
        for action, player in zip(greedy, running.values(), strict=True):
            player.send(action)
        for number, player in list(running.items()):
            if game := player.recv():
                played[number] = game
                idle.append(running.pop(number).env)
    return [played[number] for number in range(episodes)]


def screens(protocol: Protocol, game: Playthrough) -> Iterator[np.ndarray]:
    """The (210, 160, 3) colour screen before each action, from a twin emulator that repeats the game."""
    twin = emulator(protocol, 1, 1, grayscale=False, img_height=210, img_width=160, stack_num=1)
    obs: np.ndarray = twin.reset(seed=np.array([game.seed]))[0]
    for action in game.actions:
        yield obs[0, 0]
        obs = twin.step(np.array([action]))[0]
