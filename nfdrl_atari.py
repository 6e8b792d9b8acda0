"""NFDRL for Atari: returns as a normalizing flow, trained with a geometry-aware Cramér loss.

Each action's return is Gaussian noise pushed through the CDF of a small Gaussian mixture and stretched over a
learned range. The flow is monotone and in closed form, so quantiles, the density and the mean need no solver, and
resolution costs samples, not parameters. The loss weights squared differences of mass by distance on the support.
Alami, Kaddah, Cani and Read, "Parameter-Efficient Distributional RL via Normalizing Flows and a Geometry-Aware
Cramér Surrogate", arXiv 2505.04310.

    python nfdrl_atari.py --env-id Phoenix

It departs from the paper by nested grids, a shift layer, a loss on the mean, weights by precision and a fence:
docs/nfdrl.md says why.
"""

import copy
import ctypes
import json
import math
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, fields, replace
from datetime import datetime
from importlib import metadata, util
from pathlib import Path
from typing import Annotated, Any, Literal

import filelock
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from utils import InputError, atari
from utils.replay import Batch, ReplayBuffer, move, replace_file, save_tensors

SCRIPT = Path(__file__)
FORMAT = 1  # of the run folder: docs/runs.md
FREE_ON_RESUME = "resume", "checkpoint_seconds", "threads", "cuda", "cuda_graphs", "bf16", "track", "capture_video"

Count = Annotated[int, ("1 or more", lambda x: x >= 1)]
Whole = Annotated[int, ("from 0 to 2**63", lambda x: 0 <= x < 2**63)]
Pixels = Annotated[int, ("from 0 to 42", lambda x: 0 <= x <= 42)]
Positive = Annotated[float, ("above 0", lambda x: 0 < x < math.inf)]
NonNegative = Annotated[float, ("0 or more", lambda x: 0 <= x < math.inf)]
Fraction = Annotated[float, ("from 0 to 1", lambda x: 0 <= x <= 1)]
Share = Annotated[float, ("above 0 and at most 1", lambda x: 0 < x <= 1)]


@dataclass
class Args:
    """Train an agent on an Atari game. Steps are agent steps of 4 frames, summed over the environments."""

    env_id: str = "Phoenix"  # the game: Phoenix, name_this_game, ALE/Pong-v5, PongNoFrameskip-v4...
    exp_name: str = SCRIPT.stem  # the experiment's name, in the run folder's name and in reports
    seed: Whole = 1  # the same seed, machine and threads give the same run on a CPU
    run_dir: str | None = None  # a new folder for the run, in place of runs/<game>__<exp-name>__<seed>__<time>
    resume: str | None = None  # the folder of a run to carry on; needs no other flag
    checkpoint_seconds: Positive = 300  # time between checkpoints
    threads: Whole = 0  # CPU threads for the network and the emulator; 0 takes one a core, up to 8
    cuda: bool = True  # use a GPU if there is one
    cuda_graphs: bool = True  # on a GPU, capture acting and the update as CUDA graphs
    bf16: bool = True  # run the encoder in bfloat16 if the hardware has it
    track: bool = False  # log to Weights & Biases too
    wandb_project_name: str = "nfdrl"  # the project there
    wandb_entity: str | None = None  # the team there
    capture_video: bool = False  # save the first evaluation game as video.mp4

    total_timesteps: Count = 10_000_000  # steps to train for, rounded up to a multiple of --num-envs
    encoder: Literal["compact", "nature"] = "compact"  # 142,880 or 1,684,128 parameters
    num_envs: Count = 16  # games played side by side
    buffer_size: Count = 1_000_000  # screens in the replay, at 7.1 kB each
    batch_size: Count = 64  # transitions an update
    learning_starts: Count = 8_000  # steps before the first update
    train_frequency: Count = 16  # steps between updates
    target_network_frequency: Count = 2_000  # steps between target network updates
    tau: Share = 1.0  # how far the target network then moves to the online one; 1 copies it
    learning_rate: Positive = 5e-4  # Adam's step size
    adam_eps: Positive = 1e-6  # Adam's epsilon
    max_grad_norm: NonNegative = 0.0  # clip the gradient to this norm; 0 does not clip
    screen_shift: Pixels = 1  # move each replayed screen at random by up to this many pixels; 0 does not
    average_steps: Whole = 16_000  # save the mean of the weights over this many last steps; 0 saves the last weights
    gamma: Fraction = 0.98  # the discount
    n_step: Count = 5  # steps of real reward before the bootstrap
    terminal_on_life_loss: bool = True  # a lost life ends the bootstrap, though not the game
    start_e: Fraction = 1.0  # ε, the chance of a random action, at the start
    end_e: Fraction = 0.01  # ε after its decay
    exploration_fraction: Fraction = 0.1  # the part of the run over which ε decays
    cvar_alpha: Share = 1.0  # act on the mean of this lowest part of the returns; 1 is the plain mean
    max_episode_frames: Count = atari.MAX_FRAMES  # the frame cap of a game
    eval_episodes: Whole = 10  # games of the final evaluation
    eval_epsilon: Fraction = 0.001  # ε in those games

    # ---- The algorithm: its settings, its mathematics and its agent
    loss: Literal["surrogate", "exact", "kde"] = "surrogate"  # Eq. 12 on nested grids, the Cramér distance, or Eq. 28
    n_components: Count = 4  # K, Gaussians in the mixture
    n_samples: Count = 32  # returns drawn from a flow for the loss and for CVaR
    shift: bool = True  # end the flow with a shift that makes its mean an output
    mean_weight: NonNegative = 1.0  # weight of the squared error on the mean
    flow_weight: NonNegative = 1.0  # weight of the distributional loss; 0 leaves a plain DQN
    precision_weights: bool = True  # weight each transition by the inverse of its predicted variance
    fence: NonNegative = 3.0  # push back the flow's raw outputs beyond this size; 0 does not
    terminal_std: NonNegative = 0.0  # the spread given to a terminal reward
    bandwidth: Positive = 0.05  # of the kernels of --loss kde


@dataclass
class Flow:
    """y = centre + G·(2F(z) − 1), with F(z) = Σ wᵢ Φ((z − μᵢ)/σᵢ) and z ~ N(0, 1)."""

    weights: Tensor  # w, (..., K)
    locations: Tensor  # μ, (..., K)
    scales: Tensor  # σ, (..., K)
    half_range: Tensor  # G, (..., 1)
    centre: Tensor  # (..., 1)

    def standardise(self, z: Tensor) -> Tensor:  # (..., N) -> (..., K, N)
        return (z[..., None, :] - self.locations[..., None]) / self.scales[..., None]

    def __call__(self, z: Tensor) -> Tensor:  # (..., N) -> (..., N); 2Φ(x) − 1 is erf(x/√2)
        return self.centre + self.half_range * (self.weights[..., None] * (self.standardise(z) / 2**0.5).erf()).sum(-2)

    def mean(self) -> Tensor:  # (..., 1), since E Φ((z − μ)/σ) = Φ(−μ/√(1 + σ²))
        means = (-self.locations / (2 + 2 * self.scales.square()).sqrt()).erf()
        return self.centre + self.half_range * (self.weights * means).sum(-1, keepdim=True)

    def quantile(self, levels: Tensor) -> Tensor:
        return self(torch.special.ndtri(levels.clamp(1e-6, 1 - 1e-6)))

    def grid(self) -> tuple[Tensor, Tensor]:
        """A centre and half-width around the range. Nodes that kept their place in it would make false minima."""
        half_range = self.half_range.detach()
        return self.centre.detach() + (torch.rand_like(half_range) - 0.5) * half_range, 2 * half_range + 0.1

    def inverse(self, y: Tensor) -> Tensor:
        z = torch.zeros_like(y)
        for halvings in range(32):  # bisection on ±8
            z = z + (y - self(z)).sign() * 4 / 2**halvings
        return z

    def log_density(self, z: Tensor) -> Tensor:
        """At the return that z maps to: log φ(z) − log F′(z) − log 2G. The two √(2π) cancel."""
        log_slope = ((self.weights / self.scales).log()[..., None] - self.standardise(z).square() / 2).logsumexp(-2)
        return -z.square() / 2 - log_slope - (2 * self.half_range).log()


def omega(support: Tensor) -> Tensor:  # Ωᵢ = Σⱼ |yᵢ − yⱼ|, (..., N) -> (..., N)
    return (support[..., :, None] - support[..., None, :]).abs().sum(-1)


def surrogate(support: Tensor, masses: Tensor, target_masses: Tensor) -> Tensor:  # D² of Eq. 12, (..., N) -> (...)
    return (omega(support) * (masses - target_masses).square()).sum(-1) / support.shape[-1] ** 2


def grid_masses(x: Tensor, points: int) -> Tensor:
    """Samples as masses on an even grid over ±1, by linear interpolation. (B, N) -> (B, points)"""
    position = (x.clamp(-1, 1) + 1) * ((points - 1) / 2)
    below = position.long().clamp(0, points - 2)
    share_above = position - below
    masses = x.new_zeros(len(x), points).scatter_add(1, below, 1 - share_above).scatter_add(1, below + 1, share_above)
    return masses / x.shape[1]


def nested_form(levels: int = 8) -> Tensor:
    """The matrix M with dᵀMd = the sum of D² over grids of 2, 3, 5... points, for masses d apart on the finest."""
    finest = torch.linspace(-1, 1, 2 ** (levels - 1) + 1)
    form = torch.zeros(len(finest), len(finest))
    for points in (2**level + 1 for level in range(levels)):
        coarsen = grid_masses(finest[:, None], points)  # (finest, points)
        form += coarsen * omega(torch.linspace(-1, 1, points)) @ coarsen.T / points**2
    return form


def nested_loss(returns: Tensor, targets: Tensor, centre: Tensor, half_width: Tensor, form: Tensor) -> Tensor:
    """D² summed over nested grids. `returns` is two independent draws, (B, 2N); `targets` is (B, N). -> (B,)

    The product of the two draws' errors is unbiased. One draw's square would also count its sampling noise, which
    a flow lowers by narrowing, and bootstrapping would compound that.
    """
    x = (torch.cat([returns, targets], 1) - centre) / half_width
    first, second, wanted = grid_masses(x.view(3 * len(x), -1), len(form)).view(len(x), 3, -1).unbind(1)
    return half_width[:, 0] * ((first - wanted) @ form * (second - wanted)).sum(1)


def energy_distance(x: Tensor, y: Tensor) -> Tensor:
    """Half the energy distance between two sample sets, which is the squared Cramér distance."""

    def gap(a: Tensor, b: Tensor) -> Tensor:  # (B, N), (B, M) -> (B,)
        return (a[:, :, None] - b[:, None, :]).abs().mean((1, 2))

    return gap(x, y) - (gap(x, x) + gap(y, y)) / 2


def kde_loss(x: Tensor, y: Tensor, bandwidth: float) -> Tensor:
    """Eq. 28: D on the predicted samples plus D on the target samples, with normalised Gaussian-KDE masses."""

    def masses(support: Tensor, samples: Tensor) -> Tensor:  # in logs, as distant kernels underflow
        return (((support[..., None] - samples[:, None]) / bandwidth).square() / -2).logsumexp(-1).softmax(-1)

    supports = torch.stack([x, y])
    return (surrogate(supports, masses(supports, x), masses(supports, y)) + 1e-12).sqrt().sum(0)


@torch.no_grad()
def precision(flow: Flow) -> Tensor:  # (B,), with a mean of 1
    """Each transition's weight. With equal weights, the noise of wide returns drowns small gaps between actions."""
    weights = 1 / (flow.quantile((torch.arange(32, device=flow.centre.device) + 0.5) / 32).var(1) + 0.1)
    return weights / weights.mean()


class Agent(nn.Module):
    form: Tensor

    def __init__(self, encoder: nn.Module, num_features: int, num_actions: int, args: Args) -> None:
        super().__init__()
        self.encoder, self.args, k = encoder, args, args.n_components
        self.sizes = [k, k, k, 1, int(args.shift)]  # w, μ, σ, G and the mean m
        self.head = nn.Linear(num_features, num_actions * sum(self.sizes))
        with torch.no_grad():  # start every flow alike, with its components spread over the noise
            self.head.weight.mul_(0.1)
            self.head.bias.zero_().view(num_actions, -1)[:, k : 2 * k] = torch.linspace(-1.5, 1.5, k)
        self.register_buffer("form", nested_form(), persistent=False)

    def outputs(self, features: Tensor) -> Tensor:  # (B, A, 3K + 2)
        return self.head(features).unflatten(1, (-1, sum(self.sizes)))

    def flow(self, outputs: Tensor) -> Flow:
        logits, locations, scales, half_range, mean = outputs.split(self.sizes, -1)
        scales, half_range = (1.5 * scales).clamp(-9, 9).exp(), half_range.clamp(-9, 9).exp()  # any size learns alike
        flow = Flow(logits.softmax(-1), locations, scales, half_range, torch.zeros_like(half_range))
        mean = mean.detach() if self.args.mean_weight else mean  # its own loss trains it best
        return replace(flow, centre=mean - flow.mean()) if self.args.shift else flow

    def mean_of(self, outputs: Tensor) -> Tensor:
        return outputs[..., -1] if self.args.shift else self.flow(outputs).mean()[..., 0]

    def quantiles(self, features: Tensor, n: int, up_to: float = 1.0) -> Tensor:  # (B, A, n), evenly spaced
        return self.flow(self.outputs(features)).quantile((torch.arange(n, device=features.device) + 0.5) * up_to / n)

    def preference(self, features: Tensor) -> Tensor:  # (B, A): the mean or CVaR, for play and bootstrap alike
        if self.args.cvar_alpha == 1:
            return self.mean_of(self.outputs(features))
        return self.quantiles(features, self.args.n_samples, self.args.cvar_alpha).mean(-1)

    def return_distribution(self, obs: Tensor) -> tuple[Tensor, Tensor]:  # values and weights, (B, A, 500)
        values = self.quantiles(self.encoder(obs), 500)
        return values, torch.full_like(values, 1 / 500)

    def loss(self, batch: Batch, target: "Agent") -> Tensor:
        args, rewards, discounts = self.args, batch.rewards[:, None], batch.discounts[:, None]
        jitter = torch.rand(len(rewards), 3, args.n_samples, device=rewards.device)
        levels = (torch.arange(args.n_samples, device=rewards.device) + jitter) / args.n_samples  # 3 stratified draws
        with torch.no_grad():
            features = target.encoder(batch.next_obs)
            next_outputs = pick(target.outputs(features), target.preference(features).argmax(1))
            target_mean = batch.rewards + batch.discounts * target.mean_of(next_outputs)
            targets = rewards + discounts * target.flow(next_outputs).quantile(levels[:, 2])
            if args.terminal_std:
                targets += (discounts == 0) * args.terminal_std * torch.randn_like(targets)
        outputs = pick(self.outputs(self.encoder(batch.obs)), batch.actions)
        flow, mean = self.flow(outputs), self.mean_of(outputs)
        if args.loss == "surrogate":
            distance = nested_loss(flow.quantile(levels[:, :2].flatten(1)), targets, *flow.grid(), self.form)
        elif args.loss == "exact":
            distance = energy_distance(flow.quantile(levels[:, 0]), targets)
        else:
            distance = kde_loss(flow.quantile(levels[:, 0]), targets, args.bandwidth)
        if args.fence:  # a component that leaves the range of the noise gets no gradient to bring it back
            distance = distance + (outputs[:, : sum(self.sizes[:4])].abs() - args.fence).relu().square().sum(1)
        loss = args.flow_weight * distance + args.mean_weight * (mean - target_mean).square()
        return (loss * precision(flow) if args.precision_weights and args.flow_weight else loss).mean()

    # ---- From here on, the three scripts are the same
    def q_values(self, obs: Tensor) -> Tensor:  # (B, A)
        return self.preference(self.encoder(obs))


def pick(outputs: Tensor, actions: Tensor) -> Tensor:  # one action's outputs: (B, A, ...), (B,) -> (B, ...)
    return outputs.take_along_dim(actions.view(-1, *[1] * (outputs.dim() - 1)), 1).squeeze(1)


class Encoder(nn.Module):
    """Screens to features: the network of Mnih et al. 2015, or one a twelfth of its size."""

    def __init__(self, kind: str, bf16: bool = False) -> None:
        super().__init__()
        first, second, third, self.num_features = {"nature": (32, 64, 64, 512), "compact": (16, 32, 16, 160)}[kind]
        self.compact, self.bf16, self.first = kind == "compact", bf16, nn.Conv2d(4, first, 8, stride=4)
        self.layers = nn.Sequential(
            nn.ReLU(inplace=True),
            *(nn.Conv2d(first, second, 4, stride=2), nn.ReLU(inplace=True)),
            *(nn.Conv2d(second, third, 3), nn.ReLU(inplace=True)),
            *(nn.Flatten(), nn.Linear(third * 7 * 7, self.num_features)),
        )
        self.norm = nn.LayerNorm(self.num_features) if self.compact else nn.Identity()
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, obs: Tensor) -> Tensor:  # (B, 4, 84, 84) uint8 -> (B, features) float32
        pixels = obs.to(torch.bfloat16 if self.bf16 else torch.float32, memory_format=torch.channels_last)
        with torch.autocast("cuda" if obs.is_cuda else "cpu", torch.bfloat16, self.bf16, cache_enabled=False):
            weight = self.first.weight / 255  # dividing the pixels instead would cost a pass over them
            if self.compact:  # filters that sum to zero are blind to flat background, which would drown small objects
                weight = 4 * (weight - weight.mean((1, 2, 3), keepdim=True))  # the gain makes up for the lost signal
            features = self.layers(nn.functional.conv2d(pixels, weight, self.first.bias, stride=4))
        return self.norm(features.float()).relu()


def has_bf16(device: torch.device) -> bool:  # natively: emulated, it is slower than float32
    return torch.cuda.is_bf16_supported(False) if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()


def shifted(obs: Tensor, pixels: int) -> Tensor:
    """Move each stack by up to `pixels` along each axis, at random, and repeat its edge. (B, 4, 84, 84) uint8"""
    packed = obs.permute(0, 2, 3, 1).contiguous().view(torch.int32)[..., 0]  # a pixel's 4 bytes as one number: faster
    crops = nn.functional.pad(packed, [pixels] * 4, "replicate").unfold(1, 84, 1).unfold(2, 84, 1)
    top, left = torch.randint(2 * pixels + 1, (2, len(obs)), device=obs.device)
    return crops[torch.arange(len(obs), device=obs.device), top, left][..., None].view(torch.uint8).permute(0, 3, 1, 2)


def follow(follower: nn.Module, leader: nn.Module, rate: float) -> None:
    for old, new in zip(follower.parameters(), leader.parameters(), strict=True):
        old.lerp_(new.detach(), rate)


def make_update(agent: Agent, target: Agent, optimizer: torch.optim.Optimizer) -> Callable[..., Tensor]:
    def update(*tensors: Tensor) -> Tensor:  # never waits for the GPU, so that it can be captured
        batch = Batch(*tensors)
        if pixels := agent.args.screen_shift:
            batch = batch._replace(obs=shifted(batch.obs, pixels), next_obs=shifted(batch.next_obs, pixels))
        optimizer.zero_grad()
        loss = agent.loss(batch, target)
        loss.backward()
        if agent.args.max_grad_norm:
            nn.utils.clip_grad_norm_(agent.parameters(), agent.args.max_grad_norm)
        optimizer.step()
        return loss.detach()

    return update


def cuda_graphed(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Replay a function as a CUDA graph. Its first three calls are the warm-up, so every call counts once."""
    graph, stream, calls, static = torch.cuda.CUDAGraph(), torch.cuda.Stream(), 0, list[Tensor]()

    def call(*inputs: Tensor) -> Tensor:
        nonlocal calls
        if (calls := calls + 1) <= 3:
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                output = function(*inputs)
            torch.cuda.synchronize()
            return output
        if not static:
            static.extend(x.clone() for x in inputs)
            with torch.cuda.graph(graph, stream=stream):
                static.append(function(*static))
        for captured, x in zip(static[:-1], inputs, strict=True):
            captured.copy_(x)
        graph.replay()
        return static[-1]

    return call


def epsilon_at(step: int, args: Args) -> float:
    progress = min(1.0, step / max(1.0, args.exploration_fraction * args.total_timesteps))
    return args.start_e + progress * (args.end_e - args.start_e)


def train(args: Args) -> Path:
    """Train, save and evaluate an agent, or carry on `args.resume`. Returns the run folder."""
    protocol = atari.resolve(args.env_id, args.max_episode_frames)
    name = f"{protocol.game}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
    folder = Path(args.resume or args.run_dir or f"runs/{name}").expanduser()
    check(args, folder)
    if (folder / "result.json").exists():
        print(f"{folder} is already complete")
        return folder

    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    gpu, threads = device.type == "cuda", args.threads or min(8, torch.get_num_threads())
    torch.set_num_threads(threads)
    torch.manual_seed(args.seed)
    rng = np.random.default_rng(args.seed)
    replay = ReplayBuffer(args.buffer_size, args.num_envs, args.n_step, args.gamma, device, args.total_timesteps)
    num_actions, encoder = len(atari.action_names(protocol)), Encoder(args.encoder, args.bf16 and has_bf16(device))
    agent = Agent(encoder, encoder.num_features, num_actions, args).to(device)
    target, average = (copy.deepcopy(agent).requires_grad_(False) for _ in range(2))
    networks = {"agent": agent, "target": target, "average": average}
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=args.adam_eps, fused=True, capturable=gpu)
    in_encoder, total = (sum(p.numel() for p in module.parameters()) for module in (encoder, agent))
    parameters = {"encoder": in_encoder, "head": total - in_encoder, "total": total}
    replay.check_disk(folder / "checkpoint", other_bytes=20 * total)
    about: dict[str, Any] = {"format": FORMAT, "script": SCRIPT.name, "args": asdict(args)}
    about |= {"protocol": asdict(protocol), "num_actions": num_actions, "parameters": parameters}

    with open_run(folder, about | provenance(gpu, encoder.bf16)) as (cleanup, stop):
        step, updates, seconds, games = 0, 0, 0.0, list[dict[str, Any]]()
        about["id"] = json.loads((folder / "config.json").read_bytes())["id"]
        if saved := replay.load(folder / "checkpoint", about["id"]):
            step, updates, seconds, games = (saved[key] for key in ("step", "updates", "seconds", "games"))
            for part, network in networks.items():
                network.load_state_dict(saved[part])
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["optimizer"]})
            rng.bit_generator.state = saved["numpy_rng"]
            torch.set_rng_state(saved["torch_rng"])
            torch.cuda.set_rng_state_all(saved["cuda_rng"] if gpu else [])
        replace_file(folder / "metrics.jsonl", "".join(json.dumps(game) + "\n" for game in games).encode())
        metrics = cleanup.enter_context((folder / "metrics.jsonl").open("a", buffering=1))
        if args.track:
            import wandb

            run = {"name": folder.name, "id": about["id"], "config": asdict(args), "sync_tensorboard": True}
            cleanup.enter_context(wandb.init(args.wandb_entity, args.wandb_project_name, resume="allow", **run))
        if any(folder.glob("events.*")):  # TensorBoard orders files by the second in their names: take a new one
            time.sleep(1.01 - time.time() % 1)
        writer = cleanup.enter_context(SummaryWriter(folder, purge_step=step + 1))  # hides what a kill took back
        print(f"{protocol}\nparameters: {', '.join(f'{part} {count:,}' for part, count in parameters.items())}")
        print(f"training on {device} from step {step:,} in {folder}", flush=True)
        bar = cleanup.enter_context(tqdm(total=args.total_timesteps, initial=step, unit="step", disable=None))

        greedy: Callable[..., Tensor] = torch.no_grad()(lambda obs: agent.q_values(obs).argmax(1))
        update = make_update(agent, target, optimizer)
        act, update = (cuda_graphed(f) if gpu and args.cuda_graphs else f for f in (greedy, update))
        envs = atari.Atari(protocol, atari.game_seeds((args.seed, 0, step), args.num_envs), threads)
        replay.start(envs.obs)
        losses, logged = torch.zeros((), device=device), updates  # their sum since the last log
        last_update = (args.total_timesteps - args.learning_starts) // args.train_frequency
        unaveraged = max(0, last_update - max(1, args.average_steps // args.train_frequency))
        origin, saved_at, shown_at, recent = time.monotonic() - seconds, seconds, seconds, ""

        while step < args.total_timesteps:
            # Act. The emulator then runs on its own threads while the network learns.
            epsilon = epsilon_at(step, args)
            actions, exploit = rng.integers(num_actions, size=args.num_envs), rng.random(args.num_envs) >= epsilon
            if exploit.any():
                actions = np.where(exploit, act(move(envs.obs, device)).cpu().numpy(), actions)
            envs.send(actions)
            step += args.num_envs

            # Update. Both rates are counted in steps, so neither depends on the number of environments.
            while (updates + 1) * args.train_frequency <= min(step, args.total_timesteps) - args.learning_starts:
                batch = replay.sample(args.batch_size, rng)
                losses += update(*batch)
                updates += 1
                if updates * args.train_frequency % args.target_network_frequency < args.train_frequency:
                    follow(target, agent, args.tau)
                if updates > unaveraged:  # a running mean: one snapshot's greedy policy is much noisier
                    follow(average, agent, 1 / (updates - unaveraged))

            # Store.
            outcome = envs.recv()
            terminals = outcome.terminated | (outcome.life_lost & args.terminal_on_life_loss)
            replay.add(actions, outcome.rewards, terminals, outcome.frames)
            replay.start(envs.obs, where=outcome.game_over)

            # Log.
            seconds, finished, stopping = time.monotonic() - origin, step >= args.total_timesteps, bool(stop)
            for env, score, length, truncated in outcome.games:
                at = step - args.num_envs + env + 1
                when = {"step": at, "frames": at * atari.FRAME_SKIP, "seconds": round(seconds, 2)}
                games.append(when | {"return": score, "length": length, "truncated": truncated})
                metrics.write(json.dumps(games[-1]) + "\n")
                writer.add_scalar("charts/episodic_return", score, at)
                writer.add_scalar("charts/episodic_length", length, at)
                bar.postfix = recent = f"score {np.mean([game['return'] for game in games[-20:]]):,.1f}"
            saving = finished or stopping or seconds - saved_at >= args.checkpoint_seconds
            if updates - logged >= (1 if saving else 100):
                if not (losses.isfinite() and all(p.isfinite().all() for p in agent.parameters())):
                    raise InputError(f"the loss stopped being finite by step {step:,}: try a lower --learning-rate")
                with torch.no_grad():
                    writer.add_scalar("losses/q_values", pick(agent.q_values(batch.obs), batch.actions).mean(), step)
                writer.add_scalar("losses/loss", losses / (updates - logged), step)
                writer.add_scalar("charts/epsilon", epsilon, step)
                writer.add_scalar("charts/SPS", step / seconds, step)
                losses, logged = torch.zeros_like(losses), updates
            bar.update(args.num_envs)
            if bar.disable and (finished or seconds - shown_at >= 30):  # not a terminal: plain lines
                print(tqdm.format_meter(step, bar.total, seconds, 0, unit="step", postfix=recent), flush=True)
                shown_at = seconds

            # Save.
            if saving:
                writer.flush()
                if finished:
                    replay.clear()
                state = {"step": step, "updates": updates, "seconds": seconds, "games": games}
                state |= {part: network.state_dict() for part, network in networks.items()}
                state |= {"optimizer": optimizer.state_dict()["state"], "numpy_rng": rng.bit_generator.state}
                state |= {"torch_rng": torch.get_rng_state(), "cuda_rng": [torch.cuda.get_rng_state()] if gpu else []}
                replay.save(folder / "checkpoint", about["id"], about | state)
                saved_at = time.monotonic() - origin
            if stopping:
                raise KeyboardInterrupt

        bar.close()
        agent.load_state_dict(average.state_dict())
        save_tensors(folder / "model.pt", about | {"weights": {k: v.cpu() for k, v in agent.state_dict().items()}})
        encoder.bf16 = False  # score the model as it will be loaded: rounding can flip a close choice of action
        played = evaluate(agent, protocol, folder, stop)
        for episode, game in enumerate(played):
            writer.add_scalar("eval/episodic_return", game.score, step + 1 + episode)
        writer.flush()
        late = [game["return"] for game in games if game["step"] > 0.9 * step]
        result = {"game": protocol.game, "seed": args.seed, "steps": step, "frames": step * atari.FRAME_SKIP}
        result |= {"updates": updates, "wall_seconds": seconds, "steps_per_second": step / seconds}
        result |= {"parameters": parameters, "train_return": sum(late) / len(late) if late else None}
        result |= {"eval_returns": [g.score for g in played], "eval_capped": [g.truncated for g in played]}
        result |= {"eval_truncated": sum(game.truncated for game in played)}
        replace_file(folder / "result.json", json.dumps(result, indent=2).encode())
    return folder


@torch.no_grad()
def evaluate(agent: Agent, protocol: atari.Protocol, folder: Path, stop: list[int]) -> list[atari.Playthrough]:
    def policy(obs: np.ndarray) -> np.ndarray:
        if stop:
            raise KeyboardInterrupt
        return agent.q_values(move(obs, next(agent.parameters()).device)).argmax(1).cpu().numpy()

    args = agent.args
    if played := atari.play(policy, protocol, args.eval_episodes, args.seed, args.eval_epsilon):
        mean, capped = np.mean([game.score for game in played]), sum(game.truncated for game in played)
        print(f"evaluation: mean score {mean:,.1f} over {len(played)} games, of which {capped} hit the frame cap")
    if args.capture_video:
        atari.write_video(folder / "video.mp4", atari.screens(protocol, played[0]))
    return played


def check_ranges(args: Args) -> None:
    for field in fields(args):
        for allowed, holds in getattr(field.type, "__metadata__", ()):
            if not holds(value := getattr(args, field.name)):
                raise InputError(f"--{field.name.replace('_', '-')} must be {allowed}, not {value}")


def check(args: Args, folder: Path) -> None:
    """Refuse what cannot work, before anything is written."""
    check_ranges(args)
    for broken, message in (
        (args.learning_starts < args.num_envs, "--learning-starts must be at least --num-envs"),
        (set(args.exp_name) & set("/\\"), "--exp-name cannot hold a slash: choose the folder with --run-dir"),
        (args.resume and args.run_dir, "--resume names the run folder: leave out --run-dir"),
        (args.track and not util.find_spec("wandb"), "--track needs Weights & Biases: pip install wandb"),
        (args.capture_video and not args.eval_episodes, "--capture-video needs --eval-episodes 1 or more"),
        (not args.resume and any(folder.glob("[!.]*")), f"{folder} is not empty: use another --run-dir, or --resume"),
    ):
        if broken:
            raise InputError(message)
    if args.capture_video:
        atari.check_video_encoder()
    for name, value in asdict(saved_args(args.resume)).items() if args.resume else ():
        same = atari.resolve(args.env_id) == atari.resolve(value) if name == "env_id" else getattr(args, name) == value
        if not same and name not in FREE_ON_RESUME and not name.startswith("wandb"):
            raise InputError(f"--{name.replace('_', '-')} would change the experiment: this run has {value}")


def saved_args(folder: str) -> Args:
    path = Path(folder).expanduser() / "config.json"
    try:
        config = json.loads(path.read_bytes())
        if config["format"] > FORMAT:
            raise InputError(f"{path} has format {config['format']}, newer than this script's {FORMAT}")
        if config["script"] != SCRIPT.name:
            raise InputError(f"{folder} is a run of {config['script']}, not of {SCRIPT.name}")
        return replace(Args(**config["args"]), run_dir=None, resume=folder)
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is missing or damaged") from error


def provenance(gpu: bool, bf16: bool) -> dict[str, Any]:
    git = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    commit = shutil.which("git") and subprocess.run(git, cwd=SCRIPT.parent, capture_output=True, text=True).stdout
    versions = {package: metadata.version(package) for package in ("torch", "numpy", "ale-py", "gymnasium")}
    hardware = {"system": platform.platform(), "cpu": torch.cpu.get_capabilities().get("cpu_name"), "bf16": bf16}
    hardware |= {"threads": torch.get_num_threads(), "gpu": torch.cuda.get_device_name() if gpu else None}
    code = {"commit": (commit or "").strip() or None, "versions": {"python": platform.python_version()} | versions}
    return {"id": os.urandom(8).hex(), **code, "hardware": hardware}


@contextmanager
def open_run(folder: Path, config: dict[str, Any]) -> Iterator[tuple[ExitStack, list[int]]]:
    """Hold the run folder. Ctrl-C and SIGTERM only join the `stop` list, so that the loop can save first."""
    with ExitStack() as cleanup:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            cleanup.enter_context(filelock.FileLock(folder / ".lock", blocking=False))
        except filelock.Timeout:
            raise InputError(f"another process is training in {folder}") from None
        stop: list[int] = []
        for number in signal.SIGINT, signal.SIGTERM:
            cleanup.callback(signal.signal, number, signal.signal(number, lambda number, _: stop.append(number)))
        if not config["args"]["resume"]:
            replace_file(folder / "config.json", json.dumps(config, indent=2).encode())
        if (source := SCRIPT.read_bytes()) not in [path.read_bytes() for path in folder.glob("*.py")]:
            edited = (folder / "checkpoint" / "state.pt").exists()  # other code trained a part: keep both versions
            replace_file(folder / (f"{SCRIPT.stem}.{int(time.time())}.py" if edited else SCRIPT.name), source)
        try:
            yield cleanup, stop
        except (KeyboardInterrupt, OSError):
            command = ["python"] * sys.argv[0].endswith(".py") + [sys.argv[0], "--resume", str(folder)]
            print(f"\nstopped; to carry on: {shlex.join(command)}", flush=True)
            raise


def main() -> None:
    torch.set_flush_denormal(True)  # Adam's averages for idle units decay into numbers that a CPU is slow on
    if platform.libc_ver()[0] == "glibc":  # keep freed blocks: fresh pages for every batch are slow
        for option in -1, -3:  # M_TRIM_THRESHOLD, M_MMAP_THRESHOLD
            ctypes.CDLL(None).mallopt(option, 1 << 28)
    try:
        args = tyro.cli(Args)
        train(tyro.cli(Args, default=saved_args(args.resume)) if args.resume else args)
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
