"""A replay buffer that stores each screen once, gives n-step transitions and saves itself.

It is a ring of observations, numbered in order of arrival. A slot holds one screen, the numbers of the four
screens of its stack, and the step taken from it, with the number of the observation that followed. The last
screen of a game has no successor, and neither has the newest one of a game in progress. An n-step return follows
the successors, so it cannot cross into another game, a resume's cut or the ring's seam.
"""

import io
import os
import pickle
import shutil
import zipfile
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from . import InputError

SCREEN, STACK = 84, 4
NONE = -1  # no successor; in a stack, the blank before a game's first screen
SLOT = np.dtype([("stack", "i8", STACK), ("next", "i8"), ("action", "i8"), ("reward", "f4"), ("terminal", "?")])
SLOT_BYTES = SCREEN * SCREEN + SLOT.itemsize
CHUNK = 10_000  # screens in one checkpoint file, at most
HEADROOM = 600_000_000  # bytes left for the networks, the batches and a checkpoint on its way to disk


class Batch(NamedTuple):
    obs: Tensor  # (B, 4, 84, 84) uint8
    actions: Tensor  # (B,)
    rewards: Tensor  # (B,) the discounted sum over up to n steps
    discounts: Tensor  # (B,) g: γ to the power of those steps, or 0 if they reached a terminal
    next_obs: Tensor  # (B, 4, 84, 84) uint8


class ReplayBuffer:
    def __init__(
        self, size: int, num_envs: int, n_step: int, gamma: float, device: torch.device, total_steps: int = 2**60
    ) -> None:
        if size < 16 * num_envs:
            raise InputError(f"--buffer-size must be {16 * num_envs} or more for {num_envs} environments")
        self.most = most_screens(total_steps, num_envs)
        size = min(size, self.most)
        on_gpu = device.type == "cuda" and size * SLOT_BYTES < torch.cuda.mem_get_info(device)[0] / 2
        if not on_gpu and size * SLOT_BYTES > (room := max(0, free_memory() - HEADROOM)):
            raise InputError(
                f"the replay needs {size * SLOT_BYTES / 1e9:.1f} GB of memory and {room / 1e9:.1f} GB is free: "
                f"--buffer-size {int(0.9 * room / SLOT_BYTES) // 1000 * 1000} would fit"
            )
        self.size, self.n_step, self.gamma, self.device = size, n_step, gamma, device
        self.frames = torch.empty(size + 1, SCREEN, SCREEN, dtype=torch.uint8, device=device if on_gpu else "cpu")
        self.frames[size] = 0  # the blank screen
        self.slots = np.zeros(size, SLOT)
        self.newest = np.full(num_envs, NONE)  # each environment's latest observation
        self.clear()

    def clear(self) -> None:
        self.count = 0  # observations ever stored
        self.chunks: list[tuple[int, int]] = []  # the ranges of them that are on disk

    @property
    def oldest(self) -> int:
        return max(0, self.count - self.size)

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
        """Transitions drawn uniformly, with replacement."""
        ids = rng.integers(self.oldest, self.count, batch_size)
        for _ in range(10_000):
            if not (redraw := ~self.usable(ids)).any():
                return self.transitions(ids)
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
        numbers = (move(x, self.device) for x in (self.slots["action"][ids % self.size], rewards, discounts))
        return Batch._make((self._stacks(ids), *numbers, self._stacks(last)))

    def _stacks(self, ids: np.ndarray) -> Tensor:
        stacks = self.slots["stack"][ids % self.size].T  # (4, B)
        rows = move(np.where(stacks == NONE, self.size, stacks % self.size).ravel(), self.frames.device)
        screens = move(self.frames.index_select(0, rows), self.device).unflatten(0, (STACK, -1))
        return torch.stack(screens.unbind(), -1).permute(0, 3, 1, 2)  # channels last, as convolutions want it

    # A checkpoint is `state.pt` and the files of screens that it lists. Screens never change, so each is written
    # once. Replacing `state.pt` is the one step that commits a save: until then the previous one is whole.

    def save(self, folder: Path, run_id: str, trainer: dict[str, Any]) -> None:
        """Save the buffer, and with it the trainer's own state, which `load` hands back."""
        folder.mkdir(exist_ok=True)
        chunks = [chunk for chunk in self.chunks if chunk[1] > self.oldest]
        for start in range(chunks[-1][1] if chunks else self.oldest, self.count, CHUNK):
            chunks.append((start, min(start + CHUNK, self.count)))
            rows = torch.arange(*chunks[-1], device=self.frames.device) % self.size
            with chunk_path(folder, chunks[-1]).open("wb") as file:
                np.savez(file, frames=self.frames.index_select(0, rows).cpu().numpy())
                file.flush()
                os.fsync(file.fileno())
        slots = torch.from_numpy(self.slots[: self.count].view(np.uint8)).clone()
        state = {"run_id": run_id, "trainer": trainer, "count": self.count, "chunks": chunks, "slots": slots}
        save_tensors(folder / "state.pt", state)
        self.chunks = chunks
        for path in set(folder.glob("frames-*.npz")) - {chunk_path(folder, chunk) for chunk in chunks}:
            path.unlink()

    def load(self, folder: Path, run_id: str) -> dict[str, Any] | None:
        """Restore the last save, if there is one. Call `start` next: the games in progress are gone."""
        if not (folder / "state.pt").exists():
            return None
        state = load_tensors(folder / "state.pt")
        if state.get("run_id") != run_id:
            raise InputError(f"the checkpoint in {folder} belongs to another run")
        self.count, self.chunks = state["count"], state["chunks"]
        self.slots[: self.count].view(np.uint8)[:] = state["slots"].numpy()
        for start, end in self.chunks:
            path = chunk_path(folder, (start, end))
            try:
                with path.open("rb") as file:
                    frames = torch.from_numpy(np.load(file)["frames"])  # checks the archive's CRC
            except DAMAGE as error:
                raise InputError(f"{path} is missing or damaged") from error
            rows = torch.arange(max(start, self.oldest), end, device=self.frames.device) % self.size
            self.frames.index_copy_(0, rows, frames[-len(rows) :].to(self.frames.device))
        return state["trainer"]

    def check_disk(self, folder: Path, other_bytes: int) -> None:
        """Refuse a disk that checkpoints could fill. During a save it holds two, at worst with nothing shared."""
        screens = min(self.most, 2 * self.size + CHUNK)
        need = screens * SCREEN * SCREEN + 2 * (self.slots.nbytes + other_bytes)
        need -= sum(path.stat().st_size for path in folder.glob("*"))
        free = shutil.disk_usage(next(p for p in folder.absolute().parents if p.exists())).free
        if need > free:
            raise InputError(
                f"checkpoints need {need / 1e9:.2f} GB of disk and {folder.parent} has {free / 1e9:.2f} GB free: "
                "make room, or start the run with a smaller --buffer-size or another --run-dir"
            )


def most_screens(steps: int, num_envs: int) -> int:
    """Room for a whole run: a screen for each step, and one more for each game. Checkpoints rely on this figure."""
    return steps * 17 // 16 + 16 * num_envs


def move(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """To the device. A copy from pinned memory lets the host go on while the GPU is busy."""
    tensor = torch.as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" and tensor.is_cpu else tensor


def free_memory(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """Bytes that this process may still take, within the limit of any container or Slurm job around it."""
    free = [psutil.virtual_memory().available]
    for line in membership.read_text().splitlines() if membership.exists() else []:
        group = PurePosixPath(line.split(":", 2)[2].lstrip("/"))
        for level in group, *group.parents:
            for limit in cgroups / level / "memory.max", cgroups / "memory" / level / "memory.limit_in_bytes":
                if limit.exists() and (text := limit.read_text().strip()).isdigit():
                    free.append(int(text) - psutil.Process().memory_info().rss)
    return min(free)


DAMAGE = (FileNotFoundError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, pickle.PickleError)


def chunk_path(folder: Path, chunk: tuple[int, int]) -> Path:
    return folder / f"frames-{chunk[0]:010d}-{chunk[1]:010d}.npz"


def replace_file(path: Path, content: bytes) -> None:
    """Write a file so that a crash or a full disk leaves either the old content or the new."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def save_tensors(path: Path, state: dict[str, Any]) -> None:
    torch.save(state, buffer := io.BytesIO())
    replace_file(path, buffer.getvalue())


def load_tensors(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            if member := archive.testzip():  # torch.load does not check the CRCs
                raise zipfile.BadZipFile(member)
        return torch.load(path, map_location="cpu", weights_only=True)
    except DAMAGE as error:
        raise InputError(f"{path} is missing or damaged") from error
