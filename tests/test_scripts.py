"""What the three scripts have in common."""

import copy
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium
import hypothesis
import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    SCRIPTS,
    make_agent,
    random_batch,
    read_games,
    read_json,
    resume,
    saved,
    snapshot,
    stop_at,
    tiny,
    weights,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from stable_baselines3.common.torch_layers import NatureCNN
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import c51_atari
import nfdrl_atari
import vf_atari
from tools import toy
from tools.lib import problems
from utils import InputError, atari, hardware, logs

VARIANTS = [
    (c51_atari, {}),
    (nfdrl_atari, {"clip_rewards": False}),
    (vf_atari, {"clip_rewards": False}),
    (c51_atari, {"cvar_alpha": 0.25, "max_grad_norm": 3}),
    (nfdrl_atari, {}),
    (nfdrl_atari, {"loss": "exact", "cvar_alpha": 0.25}),
    (nfdrl_atari, {"loss": "kde", "shift": False, "mean_weight": 0, "terminal_std": 0.05}),
    (vf_atari, {}),
    (vf_atari, {"variant": "ivf", "cvar_alpha": 0.25}),
    (vf_atari, {"variant": "ivf", "split": False, "midpoint": False}),
]


def test_the_scripts_differ_only_in_the_algorithm():
    def common(name):
        text = (ROOT / f"{name}.py").read_text(encoding="utf-8")
        return text[text.index("\nimport ") : text.index("# ---- The algorithm")], text.split("# ---- From here on")[1]

    assert common(SCRIPTS[0]) == common(SCRIPTS[1]) == common(SCRIPTS[2])


def test_the_encoder_is_the_nature_cnn_of_stable_baselines3():
    ours, theirs = (
        c51_atari.Encoder(c51_atari.Args(encoder="nature")),
        NatureCNN(gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)),
    )
    theirs.load_state_dict(dict(zip(theirs.state_dict(), ours.state_dict().values(), strict=True)))
    obs = random_batch().obs
    torch.testing.assert_close(ours(obs), theirs(obs / 255))


def test_a_run_folder_is_whole(script, run):
    result, games = read_json(run / "result.json"), read_games(run)
    assert (result["steps"], result["frames"], result["updates"]) == (400, 1600, 20)
    assert [(game["step"], game["length"], game["truncated"]) for game in games] == [
        (step, 50, True) for step in (99, 100, 199, 200, 299, 300, 399, 400)
    ]
    assert result["train_return"] == (games[-1]["return"] + games[-2]["return"]) / 2
    assert (len(result["eval_returns"]), result["eval_truncated"]) == (2, 2)
    assert result["parameters"]["encoder"] == 142_880
    assert result["parameters"]["total"] == sum(tensor.numel() for tensor in weights(run).values())
    assert (run / f"{script.__name__}.py").read_bytes() == Path(script.__file__).read_bytes()
    assert sum(path.stat().st_size for path in run.glob("checkpoint/frames-*")) < 410 * 84 * 84 / 20
    tags = set(EventAccumulator(str(run)).Reload().Tags()["scalars"])
    assert {"charts/episodic_return", "charts/episodic_length", "charts/SPS", "losses/loss", "losses/q_values"} <= tags


def test_the_same_seed_gives_the_same_run_and_another_does_not(script, run, tmp_path):
    same, other = (script.train(tiny(script, tmp_path / str(seed), seed=seed, eval_episodes=0)) for seed in (1, 2))
    torch.testing.assert_close(weights(same), weights(run), rtol=0, atol=0)
    assert not any(map(torch.equal, weights(other).values(), weights(run).values()))


@pytest.mark.parametrize("num_envs", [1, 7])
def test_update_and_target_rates_do_not_depend_on_the_environments(tmp_path, monkeypatch, num_envs):
    """A period of 51 steps with an update every 4: the copy follows the first update at or after each multiple."""
    changed, last = [], []

    def backward(agent, target, batch):
        changed.append(bool(last) and target.head.bias[0].item() != last.pop())
        last.append(target.head.bias[0].item())
        agent.head.bias.data += 1

    monkeypatch.setattr(c51_atari, "backward", backward)
    settings = {"train_frequency": 4, "target_network_frequency": 51, "eval_episodes": 0}
    folder = c51_atari.train(tiny(c51_atari, tmp_path, num_envs=num_envs, **settings))
    assert read_json(folder / "result.json")["updates"] == len(changed) == 80
    assert np.flatnonzero(changed).tolist() == [13, 26, 39, 51, 64, 77]


@pytest.mark.parametrize(("frequency", "target_plays", "moved"), [(None, True, 1 - 0.98**20), (64, False, 1)])
def test_the_target_follows_and_plays_unless_given_a_frequency(tmp_path, monkeypatch, frequency, target_plays, moved):
    """Each of the 20 updates sets a weight to 1, which is 0 in the target before the first."""
    players, act = set(), c51_atari.greedy_actions

    def backward(agent, target, batch):
        if agent.head.bias[0] != 1:
            target.head.bias.zero_()
        agent.head.bias.data.fill_(1)

    monkeypatch.setattr(c51_atari, "backward", backward)
    monkeypatch.setattr(c51_atari, "greedy_actions", lambda net, obs: players.add(net) or act(net, obs))
    c51_atari.train(tiny(c51_atari, tmp_path, target_network_frequency=frequency, eval_episodes=0))
    assert saved(tmp_path)["parts"]["target"]["head.bias"].numpy() == pytest.approx(moved, rel=1e-5)
    assert [not player.head.bias.requires_grad for player in players] == [target_plays]


@pytest.mark.parametrize(
    ("settings", "left"),
    [
        ({"anneal_steps": 160}, 0.2),
        ({"anneal_steps": 640}, 0.2**0.5),
        ({"anneal_steps": 640, "encoder": "compact"}, 1),
        ({"anneal_steps": 640, "encoder": "compact", "anneal_to": 0.25}, 0.5),
    ],
)
def test_the_step_size_falls_geometrically_to_its_end(settings, left):
    """20 updates are 320 steps."""
    agent = make_agent(c51_atari, **settings)
    optimizer = c51_atari.make_optimizer(agent, agent.args)
    for updates in range(1, 21):
        c51_atari.anneal(optimizer, updates, agent.args)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(5e-4 * left)


def test_the_step_size_goes_on_falling_across_a_stop_and_ends_on_time(tmp_path):
    """It falls in 10 updates, and the run stops after the 7th."""
    stop_at(200, c51_atari, tiny(c51_atari, tmp_path, eval_episodes=0, anneal_steps=160))
    resume(c51_atari, tmp_path)
    assert saved(tmp_path)["parts"]["optimizer"]["param_groups"][0]["lr"] == pytest.approx(5e-4 * 0.2)


@pytest.mark.parametrize(
    ("settings", "patience"),
    [({"patience": 20}, 20), ({}, 500), ({"patience": 0}, None), ({"exploration_fraction": 0.1}, None)],
)
def test_a_game_long_without_a_reward_is_played_at_random_until_its_next(tmp_path, monkeypatch, settings, patience):
    """The agent only waits, which scores nothing in Breakout and never ends a game."""
    greedy, outcomes, recv = set(), [], atari.Atari.recv

    def wait(agent, obs):
        greedy.add(len(outcomes))
        return torch.zeros(1, dtype=torch.long)

    monkeypatch.setattr(c51_atari, "greedy_actions", wait)
    monkeypatch.setattr(atari.Atari, "recv", lambda self: outcomes.append(recv(self)) or outcomes[-1])
    game = {"env_id": "Breakout", "num_envs": 1, "max_episode_frames": 10_000, "start_e": 0, "end_e": 0}
    length = {"total_timesteps": 1000, "learning_starts": 980, "eval_episodes": 0}
    c51_atari.train(tiny(c51_atari, tmp_path, **game, **length, **settings))
    fresh = [0, *(step + 1 for step, outcome in enumerate(outcomes) if outcome.rewards[0] or outcome.game_over[0])]
    assert greedy == {step for step in range(1000) if any(0 <= step - at < (patience or 1000) for at in fresh)}
    assert (len(fresh) > 1) == bool(patience)


@pytest.mark.parametrize("num_actions", [6, 18])
@given(st.floats(np.log(12_000), np.log(2e6)).map(lambda x: round(np.exp(x))))
@hypothesis.example(12_000)
@hypothesis.example(2_000_000)
@hypothesis.settings(max_examples=4)
def test_an_agent_comes_just_under_its_budget(script, num_actions, budget):
    agent = make_agent(script, num_actions, parameters=budget)
    assert 0.95 * budget <= sum(p.numel() for p in agent.parameters()) <= budget


def test_a_budget_too_small_names_the_smallest_that_fits(script):
    with pytest.raises(InputError, match="the smallest that fits") as refusal:
        make_agent(script, 18, parameters=1000)
    smallest = int(str(refusal.value).split()[-1])
    assert sum(p.numel() for p in make_agent(script, 18, parameters=smallest).parameters()) == smallest
    with pytest.raises(InputError):
        make_agent(script, 18, parameters=smallest - 1)


@given(st.integers(2, 30), st.integers(40, 100), st.integers(-3, 3))
def test_an_orthogonalised_matrix_keeps_its_singular_vectors(rows, columns, exponent):
    matrix = torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows)) * 10.0**exponent
    left, _, right = np.linalg.svd(matrix.numpy(), full_matrices=False)
    core = left.T @ c51_atari.orthogonalised(matrix).numpy() @ right.T
    assert np.abs(core - np.eye(rows)).max() < 0.33 and np.abs(core - np.diag(core.diagonal())).max() < 1e-3


@pytest.mark.parametrize("bf16", [False, True])
def test_the_optimiser_is_torchs_muon_on_the_encoders_matrices_and_its_adam_on_the_rest(bf16):
    """torch's Muon takes two dimensions only, and computes in bfloat16."""
    agent = make_agent(c51_atari, bf16=bf16, learning_rate=1e-2, weight_decay=2.0)
    ours, own = c51_atari.make_optimizer(agent, agent.args), dict(agent.named_parameters())
    twins = {name: p.detach().clone() for name, p in own.items()}
    matrices = {name: twins[name].flatten(1) for name in own if name.startswith("encoder") and own[name].dim() > 1}
    rest = [twin for name, twin in twins.items() if name not in matrices]
    twins |= matrices
    start = copy.deepcopy(twins)
    muon = torch.optim.Muon(list(matrices.values()), 1e-2, weight_decay=2.0, adjust_lr_fn="match_rms_adamw")
    adam = torch.optim.Adam(rest, 1e-2, eps=1e-6)
    for _ in range(3):
        for name, p in own.items():
            p.grad = torch.randn_like(p)
            twins[name].grad = p.grad.reshape(twins[name].shape).clone()
        for optimizer in ours, muon, adam:
            optimizer.step()
            optimizer.param_groups[0]["lr"] /= 2
    assert len(matrices) == 5
    for name, twin in twins.items():
        assert (own[name].reshape(twin.shape) - twin).norm() < 0.03 * (twin - start[name]).norm(), name


@pytest.mark.parametrize(("average_steps", "mean"), [(0, 20), (64, 18.5), (10**6, 10.5)])
def test_the_model_is_the_mean_of_the_last_weights_also_across_a_resume(tmp_path, monkeypatch, average_steps, mean):
    """Update k of 20 sets a weight to k, and the run stops after the 18th."""
    counts = iter(range(1, 21))

    def backward(agent, target, batch):
        agent.head.bias.data.fill_(next(counts))

    monkeypatch.setattr(c51_atari, "backward", backward)
    stop_at(370, c51_atari, tiny(c51_atari, tmp_path, average_steps=average_steps, eval_episodes=0))
    resume(c51_atari, tmp_path)
    assert weights(tmp_path)["head.bias"].numpy() == pytest.approx(mean)


@pytest.mark.parametrize("pixels", [1, 3])
def test_shifts_move_whole_stacks_as_scipy_does_and_take_every_offset(pixels):
    stack, span = random_batch(1).obs, range(-pixels, pixels + 1)
    wanted = {ndimage.shift(stack[0], (0, y, x), order=0, mode="nearest").tobytes() for y in span for x in span}
    assert {moved.numpy().tobytes() for moved in c51_atari.shifted(stack.expand(600, -1, -1, -1), pixels)} == wanted


@pytest.mark.parametrize("pixels", [0, 2])
def test_the_loss_sees_shifted_screens_only_if_asked(monkeypatch, pixels):
    agent, batch, seen = make_agent(c51_atari, screen_shift=pixels), random_batch(), []
    monkeypatch.setattr(agent, "loss", lambda batch, target: seen.extend(batch) or agent.head.bias.sum())
    c51_atari.backward(agent, agent, batch)
    assert list(map(torch.equal, seen, batch)) == [not pixels, True, True, True, not pixels, True]


def test_a_folder_that_holds_a_run_is_left_alone(c51_run):
    before = snapshot(c51_run)
    with pytest.raises(InputError, match="not empty"):
        c51_atari.train(tiny(c51_atari, c51_run))
    assert snapshot(c51_run) == before


def test_a_loss_that_is_not_finite_ends_the_run_unsaved(script, tmp_path):
    with pytest.raises(InputError, match="finite"):
        script.train(tiny(script, tmp_path, learning_rate=1e30))
    assert not {"model.pt", "result.json", "state.pt"} & {path.name for path in tmp_path.rglob("*")}


def test_missing_extras_are_reported_before_training(tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(tmp_path / "absent"))
    monkeypatch.setitem(sys.modules, "wandb", None)
    for flag, named in ("capture_video", "ffmpeg"), ("track", "pip install wandb"):
        with pytest.raises(InputError, match=named):
            c51_atari.train(tiny(c51_atari, tmp_path / "run", **{flag: True}))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flag", [True, False])
def test_a_lost_life_ends_the_bootstrap_only_if_asked(tmp_path, monkeypatch, flag):
    lost, terminals, recv, add = [], [], atari.Atari.recv, c51_atari.ReplayBuffer.add
    monkeypatch.setattr(atari.Atari, "recv", lambda self: lost.append(recv(self)) or lost[-1])
    monkeypatch.setattr(
        c51_atari.ReplayBuffer, "add", lambda self, *step: terminals.append(step[2]) or add(self, *step)
    )
    settings = {"env_id": "Qbert", "max_episode_frames": 700, "exploration_fraction": 1, "eval_episodes": 0}
    c51_atari.train(tiny(c51_atari, tmp_path, terminal_on_life_loss=flag, **settings))
    assert np.any([step.life_lost for step in lost]) and np.any([step.game_over for step in lost])
    assert np.array_equal(terminals, [step.life_lost & flag for step in lost])


@pytest.mark.parametrize("alpha", [0.25, 1.0])
def test_cvar_is_the_mean_of_the_lower_tail(script, alpha):
    agent, obs = make_agent(script, cvar_alpha=alpha), random_batch(1).obs
    with torch.no_grad():
        if script is vf_atari:  # untrained, its flow need not keep the Q head's mean
            agent.mlp[-1].weight.zero_(), agent.mlp[-1].bias.zero_()
        values, masses = (x[0].numpy() for x in agent.return_distribution(obs))
        levels = (np.arange(2000) + 0.5) / 2000 * alpha
        tails = np.quantile(values, levels, 1, weights=masses, method="inverted_cdf").mean(0)
        assert agent.q_values(obs)[0].numpy() == pytest.approx(tails, abs=0.02)


@pytest.mark.parametrize(("module", "changes"), VARIANTS)
def test_acting_and_the_update_never_touch_the_host(module, changes, request):
    """Tensors on the meta device have no values, so a host sync or a stray CPU tensor raises."""
    agent = make_agent(module, **changes).to("meta")
    batch = random_batch(device="meta")
    request.addfinalizer(partial(logs.TOTALS.reset, logs.TOTALS.set(totals := {})))  # as in a run
    assert module.backward(agent, copy.deepcopy(agent), batch).shape == (8,)
    assert module.greedy_actions(agent, batch.obs).is_meta and totals.keys() == {"loss", "q_values"}
    assert all(p.grad is not None for p in agent.parameters())
    muon = module.Muon(agent, agent.args)
    assert all(direction.is_meta for direction in muon.directions([matrix.grad for matrix in muon.matrices]))
    module.follow(copy.deepcopy(agent), agent, 0.02)


@pytest.mark.parametrize(("bf16", "loss_tolerance", "gradient_tolerance"), [(False, 1e-5, 1e-3), (True, 0.01, 0.1)])
def test_the_fast_update_gives_the_plain_loss_and_gradient(script, bf16, loss_tolerance, gradient_tolerance):
    class PlainEncoder(NatureCNN):
        def forward(self, obs):
            return super().forward(obs / 255)

    fast, batch = make_agent(script, bf16=bf16, encoder="nature"), random_batch(16)
    plain = script.Agent(PlainEncoder(gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)), 512, 6, fast.args)
    plain.load_state_dict(dict(zip(plain.state_dict(), fast.state_dict().values(), strict=True)))
    results = []
    for agent in fast, plain:
        torch.manual_seed(1)
        loss = script.backward(agent, copy.deepcopy(agent), batch).mean()
        results.append((loss.item(), torch.cat([p.grad.flatten() for p in agent.encoder.parameters()])))
    (loss, gradient), (plain_loss, plain_gradient) = results
    assert loss == pytest.approx(plain_loss, rel=loss_tolerance)
    assert (gradient - plain_gradient).norm() < gradient_tolerance * plain_gradient.norm()


@pytest.mark.parametrize("name", ["pooled", "compact"])
def test_a_small_encoder_is_blind_to_brightness_and_sees_a_small_object(name):
    encoder, screens = (
        c51_atari.Encoder(c51_atari.Args(encoder=name)),
        torch.full((3, 4, 84, 84), 40, dtype=torch.uint8),
    )
    screens[1], screens[2, :, 40:42, 40:42] = 200, 200
    dark, bright, with_object = encoder(screens)
    assert (bright - dark).abs().max() < 1e-4 and (with_object - dark).abs().max() > 1e-3


def test_training_uses_bfloat16_and_the_final_evaluation_float32(tmp_path, monkeypatch):
    seen, forward = [], c51_atari.Encoder.forward
    monkeypatch.setattr(hardware, "has_bf16", lambda device: True)
    monkeypatch.setattr(c51_atari.Encoder, "forward", lambda self, obs: seen.append(self.bf16) or forward(self, obs))
    c51_atari.train(tiny(c51_atari, tmp_path, total_timesteps=100, end_e=0))
    assert sum(seen) > 30 and not any(seen[-50:])  # the games are capped at 50 steps


@pytest.mark.parametrize(("clip", "largest"), [(True, 1), (False, 25)])
def test_rewards_are_clipped_only_if_asked(tmp_path, monkeypatch, clip, largest):
    rewards, add = [], c51_atari.ReplayBuffer.add
    monkeypatch.setattr(c51_atari.ReplayBuffer, "add", lambda self, *step: rewards.append(step[1]) or add(self, *step))
    settings = {"env_id": "Qbert", "max_episode_frames": 700, "exploration_steps": 10**6, "eval_episodes": 0}
    c51_atari.train(tiny(c51_atari, tmp_path, clip_rewards=clip, **settings))
    assert np.unique(rewards).tolist() == [0, largest]


def test_epsilon_counts_steps_unless_it_is_given_a_fraction():
    for total in 500_000, 10**7:
        assert c51_atari.epsilon_at(25_000, c51_atari.Args(total_timesteps=total)) == pytest.approx(0.505)
        args = c51_atari.Args(total_timesteps=total, exploration_fraction=0.2)
        assert c51_atari.epsilon_at(total // 10, args) == pytest.approx(0.505)


def test_the_full_action_space_reaches_the_agent_and_the_protocol(tmp_path):
    c51_atari.train(tiny(c51_atari, tmp_path, full_action_space=True, total_timesteps=100, eval_episodes=1))
    assert len(weights(tmp_path)["head.bias"]) == 18 * 51
    assert read_json(tmp_path / "config.json")["protocol"]["full_action_space"]


@pytest.mark.parametrize("module", [nfdrl_atari, vf_atari])
@given(st.integers(-20, 20))
@hypothesis.settings(max_examples=6)
def test_a_flow_learns_the_same_from_rewards_of_any_size(module, exponent):
    """Powers of 2 round alike, so after training the two agents differ by exactly that factor."""
    lottery, state, beliefs = problems.built_in()["lottery"], torch.zeros(1, dtype=torch.long), []
    for factor in 1, 2.0**exponent:
        agent = toy.fit(module.__file__, [], replace(lottery, rewards=factor * lottery.rewards), 0, 20)
        beliefs.append([agent.q_values(state) / factor, agent.return_distribution(state)[0] / factor])
    torch.testing.assert_close(*beliefs)


@pytest.mark.parametrize("module", [nfdrl_atari, vf_atari])
@pytest.mark.parametrize(("rewards", "unit"), [([10, -30] * 50, 20), ([8] + [0] * 99, 2), ([0] * 100, 0.25)])
def test_the_unit_is_the_mean_reward_or_down_to_a_quarter_of_a_rare_one(module, rewards, unit):
    batch = random_batch(1)._replace(rewards=torch.tensor(rewards).float(), discounts=torch.full((100,), 0.9))
    for fixed in True, False:
        running = module.Unit(fixed)
        running.observe(batch)
        assert running() == (1 if fixed else pytest.approx(unit)) and bool(running.state_dict()) != fixed
