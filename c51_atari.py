"""C51 for Atari: the baseline, on the same loop and recipe as the two flow agents.

Each action's return is a softmax over fixed atoms. The target moves the next state's atoms by the reward, shrinks
them by the discount and projects their mass back onto the atoms. The loss is the cross-entropy against it.
Bellemare, Dabney and Munos 2017, "A Distributional Perspective on Reinforcement Learning", arXiv 1707.06887.

    python c51_atari.py --env-id Phoenix

The head and loss are the paper's. The recipe around them is made to learn early: docs/cleanrl.md compares the two.
"""

import copy
import math
from bisect import bisect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from utils import InputError, atari, command, hardware, models, settings
from utils.flags import (
    BatchSize,
    Budget,
    Count,
    Few,
    Fraction,
    Games,
    NonNegative,
    Pixels,
    Positive,
    Share,
    Threads,
    Whole,
)
from utils.graphs import compiled, graphed, side_by_side
from utils.logs import log
from utils.monitor import Monitor
from utils.replay import Batch, ReplayBuffer


@dataclass
class Args:
    """Train an agent on an Atari game. Steps are agent steps of 4 frames, summed over the environments."""

    # ---- Everyday
    env_id: str = "Phoenix"  # the game: Phoenix, name_this_game, ALE/Pong-v5, PongNoFrameskip-v4...
    total_timesteps: Count = 10_000_000  # steps to train for, rounded up to a multiple of --num-envs
    seed: Whole = 1  # the same seed, machine and threads give the same run on a CPU
    parameters: Budget | None = None  # size the encoder so that the whole agent comes just under this: 12k, 40k, 1.5M
    encoder: Literal["pooled", "compact", "nature"] = "pooled"  # only pooled can be sized; nature is the usual CNN
    exp_name: str = Path(__file__).stem  # the experiment's name, in the run folder's name and in reports
    run_dir: str | None = None  # a new folder for the run, in place of runs/<game>__<exp-name>__<seed>__<time>
    resume: str | None = None  # the folder of a run to carry on, or to extend with a larger --total-timesteps
    init_from: str | None = None  # a model or a run folder whose weights a new run starts from

    # ---- Learning
    num_envs: Few = 16  # games played side by side
    buffer_size: Count = 1_000_000  # screens in the replay, at 7.1 kB each
    batch_size: BatchSize = 64  # transitions an update
    learning_starts: Count = 8_000  # steps before the first update
    train_frequency: Count = 16  # steps between updates
    target_network_frequency: Count | None = None  # steps between its moves; None: every update, and it also plays
    tau: Share | None = None  # how far the target then moves to the online network; None: 0.02, or 1 given a frequency
    learning_rate: Positive = 5e-4  # the step size at the start
    anneal_to: Share | None = None  # the part of it that is left in the end; None: 0.2 for the pooled encoder, else 1
    anneal_steps: Count = 500_000  # steps of learning over which it falls, geometrically
    muon: bool = True  # train the pooled encoder's matrices with Muon; all else has Adam
    weight_decay: NonNegative = 0.1  # of Muon's matrices, times the learning rate
    adam_eps: Positive = 1e-6  # Adam's epsilon
    max_grad_norm: NonNegative = 0.0  # clip the gradient to this norm; 0 does not clip
    screen_shift: Pixels = 1  # move each replayed screen at random by up to this many pixels; 0 does not
    average_steps: Whole = 16_000  # save the mean of the weights over this many last steps; 0 saves the last weights
    gamma: Fraction = 0.99  # the discount
    n_step: Few = 5  # steps of real reward before the bootstrap
    clip_rewards: bool = True  # learn from the sign of each reward, not from the game's own points
    terminal_on_life_loss: bool = True  # a lost life ends the bootstrap, though not the game
    start_e: Fraction = 1.0  # ε, the chance of a random action, at the start
    end_e: Fraction = 0.01  # ε after its decay
    exploration_steps: Whole = 50_000  # steps over which ε decays
    exploration_fraction: Fraction | None = None  # or this part of the run, in their place
    patience: Whole | None = None  # steps without a reward before ε is 1; None: 500, or 0 (never) given a fraction
    cvar_alpha: Share = 1.0  # act on the mean of this lowest part of the returns; 1 is the plain mean

    # ---- Protocol
    full_action_space: bool = False  # all 18 actions, not only those that the game uses
    max_episode_frames: Count = atari.MAX_FRAMES  # the frame cap of a game
    eval_episodes: Games = 10  # games in each evaluation
    eval_epsilon: Fraction = 0.001  # ε in those games
    eval_frames: tuple[Count, ...] = atari.USUAL_BUDGETS  # evaluate after so many frames, as well as at the end

    # ---- Recording
    checkpoint_seconds: Positive = 300  # time between checkpoints
    keep_replay: bool = True  # keep the replay on disk when the run ends, so that it can be extended
    capture_video: bool = False  # save the first game of the last evaluation as video.mp4
    track: bool = False  # log to Weights & Biases too
    wandb_project_name: str = "nfdrl"  # the project there
    wandb_entity: str | None = None  # the team there

    # ---- Hardware
    threads: Threads = 0  # for the network and for the emulator; 0 takes one a core, up to 8 for the network
    cuda: bool = True  # use a GPU if there is one
    cuda_graphs: bool = True  # on a GPU, capture acting, sampling and learning as CUDA graphs
    gpu_replay: bool = True  # keep the replay on the GPU if it takes under half of the free memory there
    compile: bool = False  # use torch.compile, which takes about a minute to start
    bf16: bool = True  # run the encoder in bfloat16 if the hardware has it

    # ---- The algorithm: its settings, its mathematics and its agent
    n_atoms: Few = 51  # atoms of the return distribution
    v_min: float = -10.0  # the lowest atom
    v_max: float = 10.0  # the highest atom


def project(values: Tensor, masses: Tensor, atoms: Tensor) -> Tensor:
    """Share each value's mass between the two atoms around it (Eq. 7). (B, N), (B, N), (M,) -> (B, M)"""
    last = len(atoms) - 1
    position = ((values - atoms[0]) / (atoms[-1] - atoms[0]) * last).clamp(0, last)
    below = position.long().clamp(0, last - 1)
    share_above = position - below
    projected = masses.new_zeros(len(masses), len(atoms))
    projected = projected.scatter_add(1, below, masses * (1 - share_above))
    return projected.scatter_add(1, below + 1, masses * share_above)


class Agent(nn.Module):
    atoms: Tensor

    def __init__(self, encoder: nn.Module, num_features: int, num_actions: int, args: Args) -> None:
        super().__init__()
        if args.n_atoms < 2 or not -math.inf < args.v_min < args.v_max < math.inf:
            raise InputError("--n-atoms must be 2 or more, and --v-min must be below --v-max")
        self.encoder = encoder
        self.args = args
        self.head = nn.Linear(num_features, num_actions * args.n_atoms)
        self.register_buffer("atoms", torch.linspace(args.v_min, args.v_max, args.n_atoms), persistent=False)

    def logits(self, features: Tensor) -> Tensor:  # (B, A, atoms)
        return self.head(features).unflatten(1, (-1, self.args.n_atoms))

    def preference(self, features: Tensor) -> Tensor:  # (B, A): the mean or CVaR, for play and bootstrap alike
        masses = self.logits(features).softmax(-1)
        if (alpha := self.args.cvar_alpha) < 1:  # keep the mass that lies in the lowest alpha
            mass_below = masses.cumsum(-1) - masses
            masses = (alpha - mass_below).clamp(min=0).minimum(masses) / alpha
        return masses @ self.atoms

    def return_distribution(self, obs: Tensor) -> tuple[Tensor, Tensor]:  # values and weights, (B, A, atoms)
        masses = self.logits(self.encoder(obs)).softmax(-1)
        return self.atoms.expand_as(masses), masses

    def loss(self, batch: Batch, target: "Agent") -> Tensor:  # (B,)
        with torch.no_grad():
            features = target.encoder(batch.next_obs)
            next_actions = target.preference(features).argmax(1)
            next_masses = pick(target.logits(features), next_actions).softmax(-1)
            returns = batch.rewards[:, None] + batch.discounts[:, None] * self.atoms
            target_masses = project(returns, next_masses, self.atoms)
        logits = pick(self.logits(self.encoder(batch.obs)), batch.actions)
        return -(target_masses * logits.log_softmax(-1)).sum(-1)

    # ---- From here on, the three scripts are the same
    def q_values(self, obs: Tensor) -> Tensor:  # (B, A)
        return self.preference(self.encoder(obs))


class FirstLayer(nn.Conv2d):
    """8×8 filters of stride 4, on pixels from 0 to 255. To 20×20."""

    def __init__(self, channels: int, zero_sum: bool) -> None:
        super().__init__(4, channels, 8, stride=4)
        self.zero_sum = zero_sum

    def forward(self, pixels: Tensor) -> Tensor:
        weight = self.weight / 255  # dividing the pixels instead would cost a pass over them
        if self.zero_sum:  # such filters are blind to flat background, which would drown small objects
            weight = 4 * (weight - weight.mean((1, 2, 3), keepdim=True))  # the gain makes up for the lost signal
        return nn.functional.conv2d(pixels, weight, self.bias, self.stride)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Encoder(nn.Module):
    """Screens to features. The three sizes are those of the pooled network."""

    bf16 = False  # `train` turns it on

    def __init__(self, args: Args, channels: int = 32, features: int = 144, inner: int = 32) -> None:
        super().__init__()
        if args.encoder == "pooled":
            filters = min(channels, 16 if channels < 64 else 32)
            self.first = FirstLayer(filters, zero_sum=True)
            self.layers = nn.Sequential(
                nn.MaxPool2d(2),  # to 10×10
                nn.ReLU(inplace=True),
                nn.Conv2d(filters, channels, 3, padding=1),
                nn.MaxPool2d(2),  # to 5×5
                Residual(
                    nn.ReLU(),
                    nn.Conv2d(channels, inner, 3, padding=1),
                    nn.ReLU(inplace=True),
                    nn.Conv2d(inner, channels, 3, padding=1),
                ),
                nn.ReLU(inplace=True),
                nn.Flatten(),
                nn.Linear(channels * 5 * 5, features),
            )
        else:  # the network of Mnih et al. 2015, or one a twelfth of its size
            filters, second, third, features = (32, 64, 64, 512) if args.encoder == "nature" else (16, 32, 16, 160)
            self.first = FirstLayer(filters, zero_sum=args.encoder == "compact")
            self.layers = nn.Sequential(
                nn.ReLU(inplace=True),
                nn.Conv2d(filters, second, 4, stride=2),  # to 9×9
                nn.ReLU(inplace=True),
                nn.Conv2d(second, third, 3),  # to 7×7
                nn.ReLU(inplace=True),
                nn.Flatten(),
                nn.Linear(third * 7 * 7, features),
            )
        self.norm = nn.Identity() if args.encoder == "nature" else nn.LayerNorm(features)
        self.num_features = features
        self.to(memory_format=torch.channels_last)

    def forward(self, obs: Tensor) -> Tensor:  # (B, 4, 84, 84) uint8 -> (B, features) float32
        dtype = torch.bfloat16 if self.bf16 else torch.float32
        pixels = obs.to(dtype, memory_format=torch.channels_last)
        with torch.autocast("cuda" if obs.is_cuda else "cpu", torch.bfloat16, self.bf16, cache_enabled=False):
            features = self.layers(self.first(pixels))
        return self.norm(features.float()).relu()


def sizes_within(budget: int, args: Args, num_actions: int) -> tuple[int, int, int]:
    """The encoder's sizes that bring the whole agent just under a budget. Each takes what the coarser ones left."""

    def total(*sizes: int) -> int:
        with torch.random.fork_rng(devices=[]):
            return models.sizes(make_agent(args, num_actions, Encoder(args, *sizes)))["total"]

    def largest(choices: range, total_with: Callable[[int], int]) -> int:
        return choices[max(0, bisect(choices, budget, key=total_with) - 1)]

    if budget < (smallest := total(8, 4, 8)):
        raise InputError(f"--parameters {budget} is too few for this head: the smallest that fits is {smallest}")
    channels = largest(range(8, 161, 8), lambda n: total(n, n * n // 12, n))
    features = largest(range(4, 4096), lambda n: total(channels, n, channels))
    inner = largest(range(channels, 1024), lambda n: total(channels, features, n))
    return channels, features, inner


def make_agent(args: Args, num_actions: int, encoder: Encoder | None = None) -> Agent:
    """For `train` and for every tool. The toy problems bring an encoder of their own."""
    if encoder is None:
        sizes = sizes_within(args.parameters, args, num_actions) if args.parameters else ()
        encoder = Encoder(args, *sizes)
    return Agent(encoder, encoder.num_features, num_actions, args)


def orthogonalised(x: Tensor) -> Tensor:
    """A matrix with its singular values brought near 1, by Newton-Schulz steps. Quickest on a wide one."""
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Adam):
    """Adam, except that the encoder's matrices follow their orthogonalised momentum (Jordan et al. 2024)."""

    def __init__(self, agent: Agent, args: Args) -> None:
        super().__init__(agent.parameters(), args.learning_rate, eps=args.adam_eps, fused=True)
        self.matrices = [weight for weight in agent.encoder.parameters() if weight.dim() > 1 and weight.requires_grad]
        self.decay = args.weight_decay
        self.bf16 = agent.encoder.bf16
        device = next(agent.parameters()).device
        self.directions = graphed(partial(side_by_side, self.direction, self.matrices), device, args.cuda_graphs)
        for matrix in self.matrices:  # Adam expects a step in every state
            self.state[matrix] = {"step": torch.zeros(()), "momentum": torch.zeros_like(matrix)}

    def direction(self, matrix: Tensor, gradient: Tensor) -> Tensor:
        momentum = self.state[matrix]["momentum"].lerp_(gradient, 0.05)
        ahead = gradient.lerp(momentum, 0.95).flatten(1)  # Nesterov's
        if self.bf16 and (ahead.is_cuda or ahead.numel() > 20_000):  # a CPU is quicker on smaller ones in float32
            ahead = ahead.bfloat16()
        size = 0.2 * max(ahead.shape) ** 0.5  # that of Adam's steps, so that one rate serves both
        return (self.decay * matrix).add_(orthogonalised(ahead).view(matrix.shape), alpha=size)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        gradients = [torch.zeros_like(matrix) if matrix.grad is None else matrix.grad for matrix in self.matrices]
        for matrix, direction in zip(self.matrices, self.directions(gradients), strict=True):
            matrix.sub_(direction, alpha=self.param_groups[0]["lr"])
            matrix.grad = None  # so that Adam passes it over
        super().step()
        for matrix, gradient in zip(self.matrices, gradients, strict=True):
            matrix.grad = gradient  # a CUDA graph writes the next one there


def make_optimizer(agent: Agent, args: Args) -> torch.optim.Optimizer:
    if args.muon and args.encoder == "pooled":
        return Muon(agent, args)
    return torch.optim.Adam(agent.parameters(), args.learning_rate, eps=args.adam_eps, fused=True)


def pick(outputs: Tensor, actions: Tensor) -> Tensor:  # one action's outputs: (B, A, ...), (B,) -> (B, ...)
    index = actions.view(-1, *[1] * (outputs.dim() - 1))
    return outputs.take_along_dim(index, 1).squeeze(1)


@contextmanager
def inference(network: nn.Module) -> Iterator[None]:
    """No gradient, and layers such as BatchNorm and dropout in the mode of play."""
    was_training = network.training
    network.eval()
    with torch.no_grad():
        yield
    network.train(was_training)


def follow(follower: nn.Module, leader: nn.Module, rate: float) -> None:
    """Move a copy this part of the way to its original, in weights and in buffers."""
    for old, new in zip(follower.state_dict().values(), leader.state_dict().values(), strict=True):
        if old.is_floating_point():
            old.lerp_(new, rate)
        else:
            old.copy_(new)


def shifted(obs: Tensor, pixels: int) -> Tensor:
    """Move each stack by up to `pixels` along each axis, at random, and repeat its edge. (B, 4, 84, 84) uint8"""
    packed = obs.permute(0, 2, 3, 1).contiguous().view(torch.int32)[..., 0]  # a pixel's 4 bytes as one number: faster
    padded = nn.functional.pad(packed, [pixels] * 4, "replicate")
    crops = padded.unfold(1, 84, 1).unfold(2, 84, 1)  # (B, tops, lefts, 84, 84)
    top, left = torch.randint(2 * pixels + 1, (2, len(obs)), device=obs.device)
    chosen = crops[torch.arange(len(obs), device=obs.device), top, left]
    return chosen.flatten().view(torch.uint8).view(-1, 84, 84, 4).permute(0, 3, 1, 2)


# On a GPU the next two functions become CUDA graphs, so they never read a tensor's value in Python.
def greedy_actions(agent: Agent, obs: Tensor) -> Tensor:  # (E,)
    with inference(agent):
        q_values, actions = agent.q_values(obs).max(1)
    log("q_values", q_values)
    return actions


def backward(agent: Agent, target: Agent, batch: Batch) -> Tensor:
    """Set the agent's gradient. Returns its loss: a value for each transition, or one for all."""
    if pixels := agent.args.screen_shift:
        batch = batch._replace(obs=shifted(batch.obs, pixels), next_obs=shifted(batch.next_obs, pixels))
    losses = agent.loss(batch, target)
    agent.zero_grad()
    losses.mean().backward()
    if agent.args.max_grad_norm:
        nn.utils.clip_grad_norm_(agent.parameters(), agent.args.max_grad_norm)
    log("loss", losses)
    return losses.detach()


def epsilon_at(step: int, args: Args) -> float:
    duration: float = args.exploration_steps
    if args.exploration_fraction is not None:
        duration = args.exploration_fraction * args.total_timesteps
    progress = min(1, step / max(1, duration))
    return args.start_e + progress * (args.end_e - args.start_e)


def stuck(droughts: np.ndarray, args: Args) -> np.ndarray:
    """The games to play at random until their next reward. An agent that expects none would hide and learn nothing."""
    patience = args.patience
    if patience is None:
        patience = 500 if args.exploration_fraction is None else 0
    return droughts >= (patience or math.inf)


def anneal(optimizer: torch.optim.Optimizer, updates: int, args: Args) -> None:
    """Lower the step size after an update. The noise of large steps hides the small gaps between actions."""
    end = args.anneal_to or (0.2 if args.encoder == "pooled" else 1.0)
    duration = math.ceil(args.anneal_steps / args.train_frequency)
    if updates <= duration:
        for group in optimizer.param_groups:
            group["lr"] *= end ** (1 / duration)  # a factor, so that a fork's own schedule adds to it


def updates_due(step: int, args: Args) -> int:
    """All that are made by this step. It counts every environment's steps, so their number changes no rate."""
    return (min(step, args.total_timesteps) - args.learning_starts) // args.train_frequency


def feedback(outcome: atari.Step, args: Args) -> tuple[np.ndarray, np.ndarray]:
    """The rewards that the agent learns from, and where its returns end."""
    rewards = np.sign(outcome.rewards) if args.clip_rewards else outcome.rewards
    terminals = outcome.terminated | (outcome.life_lost & args.terminal_on_life_loss)
    return rewards, terminals


def train(args: Args) -> Path:
    """Train, save and evaluate an agent, or carry on `args.resume`. Returns the run folder."""
    args = settings.settle(args, __file__)
    device = hardware.prepare(args.cuda, args.threads)
    torch.manual_seed(args.seed)
    rng = np.random.default_rng(args.seed)

    protocol = atari.protocol_for(args)
    num_actions = len(atari.action_names(protocol))
    agent = make_agent(args, num_actions).to(device)
    agent.encoder.bf16 = args.bf16 and hardware.has_bf16(device)  # type: ignore[assignment]
    if args.init_from:
        models.start_from(agent, args)
    target = copy.deepcopy(agent).requires_grad_(False).eval()
    average = copy.deepcopy(target)  # the saved model: one snapshot's greedy policy is much noisier
    optimizer = make_optimizer(agent, args)
    replay = ReplayBuffer(
        size=args.buffer_size,
        num_envs=args.num_envs,
        n_step=args.n_step,
        gamma=args.gamma,
        device=device,
        total_steps=args.total_timesteps,
        allow_gpu=args.gpu_replay,
    )
    if args.target_network_frequency:
        player = agent
        tau = args.tau or 1.0
    else:  # a target that keeps close behind is a steadier player than the online network
        player = target
        tau = args.tau or 0.02
    target_period = args.target_network_frequency or args.train_frequency
    look = graphed(replay.newest_obs, replay.home, args.cuda_graphs)
    act = graphed(partial(greedy_actions, player), device, args.cuda_graphs)
    sample = graphed(partial(replay.sample, args.batch_size), replay.home, args.cuda_graphs)
    learn = graphed(compiled(partial(backward, agent, target), device, args.compile), device, args.cuda_graphs)
    move_target = graphed(partial(follow, target, agent, tau), device, args.cuda_graphs)
    averaged_updates = max(1, args.average_steps // args.train_frequency)
    droughts = np.zeros(args.num_envs)  # each game's steps since its last reward

    # Whatever is named here survives a kill. Add your own.
    state = {
        "agent": agent,
        "target": target,
        "average": average,
        "optimizer": optimizer,
        "replay": replay,
        "rng": rng,
    }
    with Monitor(args, state, feedback, __file__) as run:
        replay.start(run.obs)
        for step in run.steps():
            # Act. The emulator then runs on its own threads while the network learns.
            run.epsilon = epsilon_at(step, args)
            actions = rng.integers(num_actions, size=args.num_envs)
            exploit = rng.random(args.num_envs) >= run.epsilon
            exploit &= ~stuck(droughts, args)
            if exploit.any():
                actions = np.where(exploit, act(look()).cpu().numpy(), actions)
            run.send(actions)

            # Learn.
            while run.updates < updates_due(run.step, args):
                batch = sample()
                learn(batch)
                optimizer.step()
                run.updates += 1
                anneal(optimizer, run.updates, args)
                steps_learned = run.updates * args.train_frequency
                if steps_learned % target_period < args.train_frequency:
                    move_target()
                unaveraged = max(0, updates_due(run.next_evaluation, args) - averaged_updates)
                if run.updates > unaveraged:  # a running mean, over the last updates before each evaluation
                    follow(average, agent, 1 / (run.updates - unaveraged))

            # Store. The monitor logs the games that end, and saves when it is time.
            outcome = run.recv()
            rewards, terminals = feedback(outcome, args)
            replay.add(actions, rewards, terminals, outcome.frames)
            replay.start(run.obs, where=outcome.game_over)
            droughts = np.where(outcome.game_over | (outcome.rewards != 0), 0, droughts + 1)
    return run.path


def main() -> None:
    command.main(train, Args, __file__)


if __name__ == "__main__":
    main()
