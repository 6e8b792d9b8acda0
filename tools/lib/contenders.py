"""What the benchmark times. Each contender trains without end in its own process, and stands still between turns."""

import contextlib
import copy
import io
import itertools
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import numpy as np
import psutil
import torch
from tqdm import tqdm

from tools.lib import scripts
from utils import InputError, atari, hardware
from utils.files import save_tensors
from utils.graphs import compiled
from utils.monitor import Monitor
from utils.replay import Batch, ReplayBuffer

EPSILON, WARM_UP_STEPS, BUFFER_SIZE = 0.01, 256, 20_000  # ε is at its floor, where acting costs the most
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SETTLING_STEPS = 384 if DEVICE.type == "cuda" else 128  # of learning before the first turn: graphs need five updates


class Meter:
    """Waits for a length of time, lets training run that long, and answers with what it measured."""

    def __init__(self, line: Connection) -> None:
        self.line, self.warm_up, self.spent = line, WARM_UP_STEPS + SETTLING_STEPS, Counter[str]()
        self.steps, self.began, self.length, self.peak = 0, 0.0, 0.0, 0

    def tick(self, steps: int) -> None:
        self.steps += steps
        self.warm_up -= steps
        if self.warm_up > 0 or time.perf_counter() - self.began < self.length:
            return
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        seconds, memory = time.perf_counter() - self.began, psutil.Process().memory_info().rss
        self.peak = max(self.peak, memory, peak_memory())
        found = {"steps_per_second": self.steps / seconds, "memory": memory, "peak_memory": self.peak}
        found |= {"gpu_memory": torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else 0}
        if DEVICE.type == "cpu":  # a GPU works while the stopwatches stand still
            found |= {f"share_{part}": spent / seconds for part, spent in self.spent.items()}
        self.line.send(found)
        self.length, self.steps = self.line.recv(), 0
        self.spent.clear()
        self.began = time.perf_counter()

    def timed(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self.spent[part] += time.perf_counter() - start  # type: ignore[assignment]
            return result

        return call


def peak_memory() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def add_screens(buffer: ReplayBuffer, obs: np.ndarray, count: int) -> None:
    for _ in range(count // len(obs)):
        buffer.add(np.zeros(len(obs), int), np.zeros(len(obs)), np.zeros(len(obs), bool), obs[:, -1].copy())


def script(meter: Meter, game: str, threads: int, folder: str, name: str, flags: list[str], fill: bool) -> None:
    """A script's own `train`, which is handed a monitor and a replay that hold stopwatches."""

    class TimedMonitor(Monitor):
        send = meter.timed("emulator", Monitor.send)

        def recv(self) -> atari.Step:
            outcome = meter.timed("emulator", super().recv)()
            meter.tick(len(self.obs))
            return outcome

        def __enter__(self) -> Self:
            optimizer = self.state["optimizer"]
            optimizer.step = meter.timed("update", optimizer.step)
            return super().__enter__()

    class TimedReplay(ReplayBuffer):
        sample = meter.timed("sampling", ReplayBuffer.sample)

        def start(self, obs: np.ndarray, where: np.ndarray | None = None) -> None:
            super().start(obs, where)
            if fill and self.count < self.size:
                add_screens(self, obs, self.size)

    module: Any = scripts.load(name)  # a copy of its own
    module.Monitor = TimedMonitor
    module.ReplayBuffer = TimedReplay
    module.greedy_actions = meter.timed("acting", module.greedy_actions)
    module.compiled = lambda *args: meter.timed("update", compiled(*args))
    common = {
        "env-id": game,
        "threads": threads,
        "run-dir": folder,
        "checkpoint-seconds": 1e9,
        "eval-episodes": 0,
        "learning-starts": WARM_UP_STEPS,
        "start-e": EPSILON,
        "end-e": EPSILON,
        "buffer-size": BUFFER_SIZE,
    }
    hardware.tune_process()
    module.train(scripts.parse_flags(module, [*(f"--{flag}={value}" for flag, value in common.items()), *flags]))


def emulator(meter: Meter, game: str, threads: int, folder: str) -> None:
    envs, rng = atari.Atari(atari.resolve(game), np.arange(16), threads), np.random.default_rng(0)
    while True:
        envs.send(rng.integers(envs.num_actions, size=16))
        envs.recv()
        meter.tick(16)


def wrapped_env(game: str) -> Any:
    """Stable-Baselines3's usual Atari stack, on an id that does not skip frames itself."""
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage

    return VecTransposeImage(VecFrameStack(make_atari_env(f"{game}NoFrameskip-v4", seed=0), 4))


def sb3_dqn(meter: Meter, game: str, threads: int, folder: str) -> None:
    from stable_baselines3 import DQN

    def on_step(*_: Any) -> bool:
        meter.tick(1)
        return True

    epsilon: dict[str, Any] = {"exploration_initial_eps": EPSILON, "exploration_final_eps": EPSILON}
    model = DQN("CnnPolicy", wrapped_env(game), 1e-4, BUFFER_SIZE, WARM_UP_STEPS, 32, train_freq=4, **epsilon)
    model.learn(10**9, on_step)


def plain_c51(meter: Meter, game: str, threads: int, folder: str) -> None:
    """Our C51 head and loss as single-file agents are usually run: eager float32, and Stable-Baselines3's parts."""
    from stable_baselines3.common.buffers import ReplayBuffer as PlainBuffer
    from stable_baselines3.common.torch_layers import NatureCNN

    class PlainEncoder(NatureCNN):
        num_features = 512

        def forward(self, obs: torch.Tensor) -> torch.Tensor:
            return super().forward(obs / 255.0)

    c51, env, rng = scripts.load("c51_atari.py"), wrapped_env(game), np.random.default_rng(0)
    agent = c51.make_agent(c51.Args(), int(env.action_space.n), PlainEncoder(env.observation_space)).to(DEVICE)
    target, optimizer = copy.deepcopy(agent), torch.optim.Adam(agent.parameters(), 2.5e-4, eps=0.01 / 32)
    buffer, obs = PlainBuffer(BUFFER_SIZE, env.observation_space, env.action_space, DEVICE), env.reset()
    for step in itertools.count():
        with torch.no_grad():
            greedy = agent.q_values(torch.as_tensor(obs, device=DEVICE)).argmax(1).cpu().numpy()
        actions = rng.integers(env.action_space.n, size=1) if rng.random() < EPSILON else greedy
        next_obs, rewards, dones, infos = env.step(actions)
        buffer.add(obs, next_obs, actions, rewards, dones, infos)
        obs = next_obs
        if step >= WARM_UP_STEPS and step % 4 == 0:
            data = buffer.sample(32)
            numbers = data.actions[:, 0], data.rewards[:, 0], 0.99 * (1 - data.dones[:, 0])
            optimizer.zero_grad()
            agent.loss(Batch(data.observations, *numbers, data.next_observations), target).mean().backward()
            optimizer.step()
        meter.tick(1)


def serve(line: Connection, contender: Callable[..., None], game: str, threads: int, *rest: Any) -> None:
    torch.set_num_threads(threads)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which would outlive this process
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            contender(Meter(line), game, threads, *rest)
    except (SystemExit, InputError) as refusal:
        line.send(str(refusal).removeprefix("error: "))


class NoEncoder(torch.nn.Identity):
    num_features = 512


def head_costs(name: str, num_actions: int) -> Iterator[dict[str, float]]:
    """Turn by turn, the time of an update with no encoder, and the memory of the tensors kept for its backward pass."""
    module = scripts.load(name)
    args = module.Args(screen_shift=0)  # features stand in for the screens
    agent = module.make_agent(args, num_actions, NoEncoder()).to(DEVICE)
    target = copy.deepcopy(agent).eval()
    optimizer = torch.optim.Adam(agent.parameters(), fused=True)
    features, numbers = torch.rand(args.batch_size, 512, device=DEVICE), torch.rand(args.batch_size, device=DEVICE)
    batch, kept = Batch(features.requires_grad_(), numbers.long(), numbers, numbers, features), {}

    def update() -> torch.Tensor:
        losses = module.backward(agent, target, batch)
        optimizer.step()
        return losses

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        update()
    while True:
        start = time.perf_counter()
        torch.stack([update() for _ in range(20)]).cpu()
        yield {"update_ms": 50 * (time.perf_counter() - start), "saved_bytes": sum(kept.values())}


def save_times(game: str, steps: int, repeats: int) -> list[float]:
    """Seconds for a checkpoint of a full replay of a million screens, `steps` after the last, with Nature's weights."""
    buffer = ReplayBuffer(10**6, 16, 1, 0.99, DEVICE)
    envs, rng = atari.Atari(atari.resolve(game), np.arange(16)), np.random.default_rng(0)
    played = []
    for _ in range(500):  # real screens, since the time to pack them depends on what they show
        envs.send(rng.integers(envs.num_actions, size=16))
        played.append(envs.recv().frames[:, None])
    buffer.start(envs.obs)
    add_screens(buffer, envs.obs, buffer.size)
    buffer.chunks, times = [(0, buffer.count, "")], []  # as if those were on disk already
    trainer = {part: torch.rand(1_900_000) for part in ("agent", "target", "average", "first moment", "second moment")}
    for _ in range(repeats):
        for obs in itertools.islice(itertools.cycle(played), steps // 16):
            add_screens(buffer, obs, 16)
        with tempfile.TemporaryDirectory(dir=".") as folder:  # where runs go: /tmp may be in memory
            start = time.perf_counter()
            save_tensors(Path(folder, "state.pt"), trainer | buffer.save(Path(folder), "replay"))
            times.append(time.perf_counter() - start)
    return times
