"""A replay buffer that stores each screen once, gives n-step transitions and saves its own screens.

It is a ring of observations, numbered in order of arrival. A slot holds one screen, the numbers of the four
screens of its stack, and the step taken from it, with the number of the observation that followed. The last
screen of a game has no successor, and neither has the newest one of a game in progress. An n-step return follows
the successors, so it cannot cross into another game, a resume's cut or the ring's seam.

Sampling is tensor operations of fixed shapes, where the ring lives. So a GPU can replay it as a graph.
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
FIELDS = [("stack", "i8", STACK), ("next", "i8"), ("action", "i8"), ("reward", "f4"), ("terminal", "?")]
SLOT = np.dtype(FIELDS, align=True)
SAVED_SLOT = np.dtype(FIELDS)
SLOT_BYTES = SCREEN * SCREEN + SLOT.itemsize
SPARE_DRAWS = 64  # to stand in for the few observations from which no step was taken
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
        self.home = device if on_gpu else torch.device("cpu")
        self.frames = torch.empty(size + 1, SCREEN, SCREEN, dtype=torch.uint8, device=self.home)
        self.frames[size] = 0  # the blank screen
        self.slots = torch.zeros(size, SLOT.itemsize, dtype=torch.uint8, device=self.home)  # one write fills all fields
        self.stacks = self.slots[:, :32].view(torch.long)
        self.successors, self.actions = self.slots[:, 32:48].view(torch.long).unbind(1)
        self.rewards = self.slots[:, 48:52].view(torch.float32)[:, 0]
        self.terminals = self.slots[:, 52].view(torch.bool)
        self.marks = torch.zeros(2 + num_envs, dtype=torch.long, device=self.home)  # where a graph sees them:
        self.span = self.marks[:2]  # `oldest` and `count`
        self.latest = self.marks[2:]  # `newest`
        self.playing = np.zeros(num_envs, SLOT)  # each environment's latest observation
        self.clear()

    def clear(self) -> None:
        self.count = 0  # observations ever stored
        self.first = 0  # those before this were lost before the last `load`
        self.chunks: list[tuple[int, int, str]] = []  # the ranges of them that are on disk, and their files

    @property
    def oldest(self) -> int:
        return max(self.first, self.count - self.size)

    @property
    def newest(self) -> np.ndarray:
        """The number of each environment's latest observation."""
        return self.playing["stack"][:, -1].copy()

    # ---- Storing
    def start(self, obs: np.ndarray, where: np.ndarray | None = None) -> None:
        """Begin new games from their first observations, in all environments or `where` a mask is set."""
        envs = np.arange(len(obs)) if where is None else np.flatnonzero(where)
        if len(envs):
            self.playing[envs] = self._append(obs[envs, -1], np.full((len(envs), STACK - 1), NONE))
            self._write(self.playing[envs])

    def add(self, actions: np.ndarray, rewards: np.ndarray, terminals: np.ndarray, frames: np.ndarray) -> None:
        """Store one step of every environment. A terminal ends the bootstrap; only `start` ends the game."""
        played = self.playing
        self.playing = self._append(frames, played["stack"][:, 1:])
        for field, value in ("next", self.newest), ("action", actions), ("reward", rewards), ("terminal", terminals):
            played[field] = value
        self._write(np.concatenate([played, self.playing]))

    def _append(self, frames: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        """Store screens, and give their slots."""
        ids = self.count + np.arange(len(frames))
        self.frames.index_copy_(0, move(ids % self.size, self.home), move(frames, self.home))
        self.count += len(frames)
        slots = np.zeros(len(frames), SLOT)
        slots["stack"] = np.column_stack([earlier, ids])
        slots["next"] = NONE
        return slots

    def _write(self, slots: np.ndarray) -> None:
        rows = move(slots["stack"][:, -1] % self.size, self.home)
        self.slots.index_copy_(0, rows, move(slots[:, None].view(np.uint8), self.home))
        self.marks.copy_(move(np.append([self.oldest, self.count], self.newest), self.home))

    # ---- Sampling
    def sample(self, batch_size: int) -> Batch:
        return self.transitions(self.draw(batch_size))

    def usable(self, ids: Tensor) -> Tensor:
        """Whether a step was taken from each observation, and the ring still holds its whole stack."""
        rows = ids % self.size
        stacks = self.stacks[rows]
        return (self.successors[rows] != NONE) & ((stacks >= self.span[0]) | (stacks == NONE)).all(1)

    def draw(self, count: int) -> Tensor:
        """The ids of transitions, uniformly and with replacement: the first usable ones of more than enough."""
        oldest, end = self.span
        ids = oldest + torch.randint(2**62, (count + SPARE_DRAWS,), device=self.home) % (end - oldest)
        usable = self.usable(ids)
        order = usable.byte().argsort(descending=True, stable=True)
        return ids[order[torch.arange(count, device=self.home) % usable.sum()]]  # a nearly empty ring repeats some

    def transitions(self, ids: Tensor) -> Batch:
        last = ids
        rewards = torch.zeros(len(ids), device=self.home)
        discounts = torch.ones(len(ids), device=self.home)
        for _ in range(self.n_step):
            rows = last % self.size
            successors = self.successors[rows]
            going = (successors != NONE) & (discounts > 0)
            rewards.addcmul_(going * discounts, self.rewards[rows])
            discounts = torch.where(going, self.gamma * discounts * ~self.terminals[rows], discounts)
            last = torch.where(going, successors, last)
        obs, next_obs = self._screens(self.stacks[torch.cat([ids, last]) % self.size]).chunk(2)
        return Batch(
            obs=obs,
            actions=move(self.actions[ids % self.size], self.device),
            rewards=move(rewards, self.device),
            discounts=move(discounts, self.device),
            next_obs=next_obs,
            ids=move(ids, self.device),
        )

    def newest_obs(self) -> Tensor:
        """What each environment shows now, on the device. (E, 4, 84, 84) uint8"""
        return self._screens(self.stacks[self.latest % self.size])

    def _screens(self, stacks: Tensor) -> Tensor:  # (B, 4) -> (B, 4, 84, 84)
        rows = (stacks % self.size).masked_fill(stacks == NONE, self.size).flatten()
        return channels_last(move(self.frames.index_select(0, rows), self.device))

    # ---- Saving
    def save(self, folder: Path, name: str) -> dict[str, Any]:
        """Write the screens that are new since the last save, and give the rest as a state for `load`."""
        folder.mkdir(exist_ok=True)
        chunks = [chunk for chunk in self.chunks if chunk[1] > self.oldest]
        for start in range(chunks[-1][1] if chunks else self.oldest, self.count, CHUNK):
            end = min(start + CHUNK, self.count)
            file = f"frames-{name}-{start:010d}-{end:010d}.zst"
            rows = torch.arange(start, end, device=self.home) % self.size
            save_screens(folder / file, self.frames.index_select(0, rows).cpu().numpy())
            chunks.append((start, end, file))
        self.chunks = chunks
        slots = self.slots[: self.count, : SAVED_SLOT.itemsize].cpu().clone().flatten()
        return {"count": self.count, "first": self.oldest, "chunks": chunks, "slots": slots}

    def load(self, folder: Path, state: dict[str, Any]) -> None:
        """Restore a save, which a smaller ring may have made. Call `start` next: the games in progress are gone."""
        slots = state["slots"].numpy().view(SAVED_SLOT) if state["count"] else np.zeros(1, SAVED_SLOT)
        self.count = state["count"]
        self.chunks = state["chunks"]
        self.first = max(state.get("first", 0), self.count - len(slots))
        self._write(slots[np.arange(self.oldest, self.count) % len(slots)].astype(SLOT))
        for start, end, file in self.chunks:
            frames = torch.from_numpy(load_screens(folder / Path(file).name))
            rows = torch.arange(max(start, self.oldest), end, device=self.home) % self.size
            self.frames.index_copy_(0, rows, frames[-len(rows) :].to(self.home))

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
    """To the device, without waiting for a GPU. Pinning it first would wake torch's threads, which slow the games."""
    return torch.as_tensor(array).to(device, non_blocking=True)


def channels_last(screens: Tensor) -> Tensor:
    """Screens, four to a stack, as (B, 4, 84, 84) with each pixel's four bytes together, as convolutions want them.

    Adding them up as the digits of one number is three times as fast as a transposing copy.
    """
    first, second, third, fourth = screens.view(-1, STACK, SCREEN, SCREEN).int().unbind(1)
    pixels = first.add(second, alpha=1 << 8).add_(third, alpha=1 << 16).add_(fourth, alpha=1 << 24)
    return pixels[..., None].view(torch.uint8).permute(0, 3, 1, 2)
