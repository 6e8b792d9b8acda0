"""C51 for Atari: the baseline, on the same loop and recipe as the two flow agents.

Each action's return is a softmax over fixed atoms. The target moves the next state's atoms by the reward, shrinks
them by the discount and projects their mass back onto the atoms. The loss is the cross-entropy against it.
Bellemare, Dabney and Munos 2017, "A Distributional Perspective on Reinforcement Learning", arXiv 1707.06887.

    python c51_atari.py --env-id Phoenix

The head and loss are the paper's. The recipe around them is made to learn early: docs/cleanrl.md compares the two.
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
    n_atoms: Count = 51  # atoms of the return distribution
    v_min: float = -10.0  # the lowest atom
    v_max: float = 10.0  # the highest atom


def project(values: Tensor, masses: Tensor, atoms: Tensor) -> Tensor:
    """Share each value's mass between the two atoms around it (Eq. 7). (B, N), (B, N), (M,) -> (B, M)"""
    last = len(atoms) - 1
    position = ((values - atoms[0]) / (atoms[-1] - atoms[0]) * last).clamp(0, last)
    below = position.long().clamp(0, last - 1)
    share_above = position - below
    projected = masses.new_zeros(len(masses), len(atoms))
    return projected.scatter_add(1, below, masses * (1 - share_above)).scatter_add(1, below + 1, masses * share_above)


class Agent(nn.Module):
    atoms: Tensor

    def __init__(self, encoder: nn.Module, num_features: int, num_actions: int, args: Args) -> None:
        super().__init__()
        if args.n_atoms < 2 or not -math.inf < args.v_min < args.v_max < math.inf:
            raise InputError("--n-atoms must be 2 or more, and --v-min must be below --v-max")
        self.encoder, self.args = encoder, args
        self.head = nn.Linear(num_features, num_actions * args.n_atoms)
        self.register_buffer("atoms", torch.linspace(args.v_min, args.v_max, args.n_atoms), persistent=False)

    def logits(self, features: Tensor) -> Tensor:  # (B, A, atoms)
        return self.head(features).unflatten(1, (-1, self.args.n_atoms))

    def preference(self, features: Tensor) -> Tensor:  # (B, A): the mean or CVaR, for play and bootstrap alike
        masses, alpha = self.logits(features).softmax(-1), self.args.cvar_alpha
        if alpha < 1:  # keep the mass that lies in the lowest alpha
            masses = (alpha - (masses.cumsum(-1) - masses)).clamp(min=0).minimum(masses) / alpha
        return masses @ self.atoms

    def return_distribution(self, obs: Tensor) -> tuple[Tensor, Tensor]:  # values and weights, (B, A, atoms)
        masses = self.logits(self.encoder(obs)).softmax(-1)
        return self.atoms.expand_as(masses), masses

    def loss(self, batch: Batch, target: "Agent") -> Tensor:
        with torch.no_grad():
            features = target.encoder(batch.next_obs)
            next_masses = pick(target.logits(features), target.preference(features).argmax(1)).softmax(-1)
            returns = batch.rewards[:, None] + batch.discounts[:, None] * self.atoms
            target_masses = project(returns, next_masses, self.atoms)
        logits = pick(self.logits(self.encoder(batch.obs)), batch.actions)
        return -(target_masses * logits.log_softmax(-1)).sum(-1).mean()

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
