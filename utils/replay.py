"""A replay buffer that stores each screen once, gives n-step transitions and saves its own screens.

It is a ring of observations, numbered in order of arrival. A slot holds one screen, the numbers of the four
screens of its stack, and the step taken from it, with the number of the observation that followed. The last
screen of a game has no successor, and neither has the newest one of a game in progress. An n-step return follows
the successors, so it cannot cross into another game, a resume's cut or the ring's seam.
"""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import InputError, hardware
from .files import load_screens, save_screens

SCREEN, STACK = 84, 4
NONE = -1  # no successor; in a stack, the blank before a game's first screen
SLOT = np.dtype([("stack", "i8", STACK), ("next", "i8"), ("action", "i8"), ("reward", "f4"), ("terminal", "?")])
SLOT_BYTES = SCREEN * SCREEN + SLOT.itemsize
CHUNK = 10_000  # screens in one checkpoint file, at most
PACKED_BYTES = 400  # of a screen on disk, in a game that packs badly
HEADROOM = 600_000_000  # bytes left for the networks, the batches and a checkpoint on its way to disk


class Batch(NamedTuple):
    obs: Tensor  # (B, 4, 84, 84) uint8
    actions: Tensor  # (B,)
    rewards: Tensor  # (B,) the discounted sum over up to n steps
    discounts: Tensor  # (B,) g: γ to the power of those steps, or 0 if they reached a terminal
    next_obs: Tensor  # (B, 4, 84, 84) uint8
    ids: Tensor = torch.zeros(0, dtype=torch.long)  # (B,) each transition's number in the replay; its slot is id % size


class ReplayBuffer:
    def __init__(
        self,
        size: int,
        num_envs: int,
        n_step: int,
        gamma: float,
        device: torch.device,
        total_steps: int = 2**60,
        allow_gpu: bool = True,
    ) -> None:
        if size < 16 * num_envs:
            raise InputError(f"--buffer-size must be {16 * num_envs} or more for {num_envs} environments")
        self.most = most_screens(total_steps, num_envs)
        size = min(size, self.most)
        on_gpu = allow_gpu and device.type == "cuda"
        on_gpu = on_gpu and fits_on_gpu(size * SLOT_BYTES, torch.cuda.mem_get_info(device)[0])
        if not on_gpu and size * SLOT_BYTES > (room := max(0, hardware.free_memory() - HEADROOM)):
            raise InputError(
                f"the replay needs {size * SLOT_BYTES / 1e9:.1f} GB of memory and {room / 1e9:.1f} GB is free: "
                f"--buffer-size {int(0.9 * room / SLOT_BYTES) // 1000 * 1000} would fit"
            )
        self.size = size
        self.n_step = n_step
        self.gamma = gamma
        self.device = device
        self.frames = torch.empty(size + 1, SCREEN, SCREEN, dtype=torch.uint8, device=device if on_gpu else "cpu")
        self.frames[size] = 0  # the blank screen
        self.slots = np.zeros(size, SLOT)
        self.newest = np.full(num_envs, NONE)  # each environment's latest observation
        self.clear()

    def clear(self) -> None:
        self.count = 0  # observations ever stored
        self.first = 0  # those before this were lost before the last `load`
        self.chunks: list[tuple[int, int, str]] = []  # the ranges of them that are on disk, and their files

    @property
    def oldest(self) -> int:
        return max(self.first, self.count - self.size)

    def start(self, obs: np.ndarray, where: np.ndarray | None = None) -> None:
        """Begin new games from their first observations, in all environments or `where` a mask is set."""
        envs = np.arange(len(obs)) if where is None else np.flatnonzero(where)
        if len(envs):
            self.newest[envs] = self._append(obs[envs, -1], np.full((len(envs), STACK - 1), NONE))

    def add(self, actions: np.ndarray, rewards: np.ndarray, terminals: np.ndarray, frames: np.ndarray) -> None:
        """Store one step of every environment. A terminal ends the bootstrap; only `start` ends the game."""
        rows = self.newest % self.size
        self.newest = self._append(frames, self.slots["stack"][rows, 1:])
        for field, value in ("next", self.newest), ("action", actions), ("reward", rewards), ("terminal", terminals):
            self.slots[field][rows] = value

    def _append(self, frames: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        ids = self.count + np.arange(len(frames))
        rows, home = ids % self.size, self.frames.device
        self.frames.index_copy_(0, move(rows, home), move(frames, home))
        self.slots["stack"][rows] = np.column_stack([earlier, ids])
        self.slots["next"][rows] = NONE
        self.count += len(frames)
        return ids

    def usable(self, ids: np.ndarray) -> np.ndarray:
        """Whether a step was taken from each observation, and the ring still holds its whole stack."""
        slots = self.slots[ids % self.size]
        return (slots["next"] != NONE) & ((slots["stack"] >= self.oldest) | (slots["stack"] == NONE)).all(1)

    def sample(self, batch_size: int, rng: np.random.Generator) -> Batch:
        return self.transitions(self.draw(batch_size, rng))

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """The ids of transitions, uniformly and with replacement."""
        ids = rng.integers(self.oldest, self.count, count)
        for _ in range(10_000):
            if not (redraw := ~self.usable(ids)).any():
                return ids
            ids[redraw] = rng.integers(self.oldest, self.count, redraw.sum())
        raise RuntimeError("the replay holds no transition yet")

    def transitions(self, ids: np.ndarray) -> Batch:
        last, rewards, discounts = ids, np.zeros(len(ids), np.float32), np.ones(len(ids), np.float32)
        for _ in range(self.n_step):
            slots = self.slots[last % self.size]
            going = (slots["next"] != NONE) & (discounts > 0)
            rewards += going * discounts * slots["reward"]
            discounts *= np.where(going, self.gamma * ~slots["terminal"], 1)
            last = np.where(going, slots["next"], last)
        return Batch(
            obs=self._stacks(ids),
            actions=move(self.slots["action"][ids % self.size], self.device),
            rewards=move(rewards, self.device),
            discounts=move(discounts, self.device),
            next_obs=self._stacks(last),
            ids=move(ids, self.device),
        )

    def newest_obs(self) -> Tensor:
        """What each environment shows now, on the device. (E, 4, 84, 84) uint8"""
        return self._stacks(self.newest)

    def _stacks(self, ids: np.ndarray) -> Tensor:
        stacks = self.slots["stack"][ids % self.size]  # (B, 4)
        rows = move(np.where(stacks == NONE, self.size, stacks % self.size).ravel(), self.frames.device)
        return channels_last(move(self.frames.index_select(0, rows), self.device))

    def save(self, folder: Path, name: str) -> dict[str, Any]:
        """Write the screens that are new since the last save, and give the rest as a state for `load`."""
        folder.mkdir(exist_ok=True)
        chunks = [chunk for chunk in self.chunks if chunk[1] > self.oldest]
        for start in range(chunks[-1][1] if chunks else self.oldest, self.count, CHUNK):
            end = min(start + CHUNK, self.count)
            file = f"frames-{name}-{start:010d}-{end:010d}.zst"
            rows = torch.arange(start, end, device=self.frames.device) % self.size
            save_screens(folder / file, self.frames.index_select(0, rows).cpu().numpy())
            chunks.append((start, end, file))
        self.chunks = chunks
        slots = torch.from_numpy(self.slots[: self.count].view(np.uint8)).clone()
        return {"count": self.count, "first": self.oldest, "chunks": chunks, "slots": slots}

    def load(self, folder: Path, state: dict[str, Any]) -> None:
        """Restore a save, which a smaller ring may have made. Call `start` next: the games in progress are gone."""
        slots = state["slots"].numpy().view(SLOT) if state["count"] else self.slots[:1]
        self.count = state["count"]
        self.chunks = state["chunks"]
        self.first = max(state.get("first", 0), self.count - len(slots))
        ids = np.arange(self.oldest, self.count)
        self.slots[ids % self.size] = slots[ids % len(slots)]
        for start, end, file in self.chunks:
            frames = torch.from_numpy(load_screens(folder / Path(file).name))
            rows = torch.arange(max(start, self.oldest), end, device=self.frames.device) % self.size
            self.frames.index_copy_(0, rows, frames[-len(rows) :].to(self.frames.device))

    def check_disk(self, folder: Path, other_bytes: int) -> None:
        """Refuse a disk that checkpoints could fill. During a save it holds two, at worst with nothing shared."""
        screens = min(self.most, 2 * self.size + CHUNK)
        need = screens * PACKED_BYTES + 2 * (self.slots.nbytes + other_bytes)
        need -= sum(path.stat().st_size for path in folder.glob("*"))
        free = shutil.disk_usage(next(p for p in folder.absolute().parents if p.exists())).free
        if need > free:
            raise InputError(
                f"checkpoints need {need / 1e9:.2f} GB of disk and {folder.parent} has {free / 1e9:.2f} GB free: "
                "make room, or start the run with a smaller --buffer-size or another --run-dir"
            )


def most_screens(steps: int, num_envs: int) -> int:
    """Room for a whole run: a screen for each step, and one more for each game."""
    return steps * 17 // 16 + 16 * num_envs


def fits_on_gpu(replay_bytes: int, free_bytes: int) -> bool:
    return replay_bytes < free_bytes / 2


def move(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """To the device. A copy from pinned memory lets the host go on while the GPU is busy."""
    tensor = torch.as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" and tensor.is_cpu else tensor


def channels_last(screens: Tensor) -> Tensor:
    """Screens, four to a stack, as (B, 4, 84, 84) with each pixel's four bytes together, as convolutions want them.

    That transposes each stack. So does a channel shuffle, whose kernel is ten times as fast as a copy's.
    """
    rows = screens.reshape(1, -1, 1, STACK * SCREEN * SCREEN).permute(0, 3, 1, 2)
    shuffled = torch.nn.functional.channel_shuffle(rows, STACK).permute(0, 2, 3, 1)
    return shuffled.reshape(-1, SCREEN, SCREEN, STACK).permute(0, 3, 1, 2)
