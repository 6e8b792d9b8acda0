import itertools
import re
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from stable_baselines3.common import buffers
from torch.fx.experimental.proxy_tensor import make_fx

from utils import InputError, atari, hardware, replay
from utils.replay import Batch, ReplayBuffer

CPU, GAMMA = torch.device("cpu"), 0.9


def screens(numbers):
    """Screens that carry a number in their first two pixels."""
    frames = np.zeros((len(numbers), 84, 84), np.uint8)
    frames[:, 0, 0], frames[:, 0, 1] = np.divmod(numbers, 256)
    return frames


def numbers(obs):
    return [tuple(stack) for stack in (obs[:, :, 0, 0].int() * 256 + obs[:, :, 0, 1]).tolist()]


def everything(buffer):
    ids = torch.arange(buffer.oldest, buffer.count)
    return buffer.transitions(ids[buffer.usable(ids)])


def rows(batch):
    columns = numbers(batch.obs), *(x.tolist() for x in batch[1:4]), numbers(batch.next_obs)
    return {obs: (action, round(r, 3), round(g, 3), after) for obs, action, r, g, after in zip(*columns, strict=True)}


def feed(buffer, num_envs, events, reopen=lambda buffer: buffer):
    """Play events into a buffer, and into plain lists: one for each game, of (obs, action, reward, terminal, next)."""
    counter, games, current, stacks = itertools.count(1), [], [None] * num_envs, [None] * num_envs

    def start(where):
        first = [next(counter) if flag else 0 for flag in where]
        buffer.start(screens(first)[:, None], np.array(where))
        for i in np.flatnonzero(where):
            games.append([])
            current[i], stacks[i] = games[-1], (0, 0, 0, first[i])

    start([True] * num_envs)
    for t in range(len(events) // num_envs):
        kinds, new = events[t * num_envs : (t + 1) * num_envs], [next(counter) for _ in range(num_envs)]
        terminals = [kind in ("end", "life") for kind in kinds]
        buffer.add(np.array(new) % 6, np.array(new) % 3 - 1.0, np.array(terminals), screens(new))
        for i, number in enumerate(new):
            current[i].append((stacks[i], number % 6, number % 3 - 1, terminals[i], (*stacks[i][1:], number)))
            stacks[i] = current[i][-1][-1]
        start([kind in ("end", "cap") for kind in kinds])
        if "resume" in kinds:
            buffer = reopen(buffer)
            start([True] * num_envs)
    return buffer, games, next(counter)


@given(
    num_envs=st.integers(1, 3),
    n_step=st.integers(1, 5),
    extra=st.integers(0, 20),
    events=st.lists(st.sampled_from(["go"] * 12 + ["end", "life", "cap", "resume"]), min_size=40, max_size=150),
)
def test_the_ring_holds_what_plain_lists_do_through_saves_and_loads(num_envs, n_step, extra, events):
    size = 16 * num_envs + extra
    with tempfile.TemporaryDirectory() as folder:

        def reopen(old):
            new = ReplayBuffer(size, num_envs, n_step, GAMMA, CPU)
            new.load(Path(folder), old.save(Path(folder), "replay"))
            return new

        buffer, games, end = feed(ReplayBuffer(size, num_envs, n_step, GAMMA, CPU), num_envs, events, reopen)
    expected = {}
    for game in games:
        for t, (obs, action, *_) in enumerate(game):
            total, discount = 0.0, 1.0
            for _, _, reward, terminal, after in game[t : t + n_step]:  # noqa: B007
                total, discount = total + discount * reward, 0.0 if terminal else discount * GAMMA
                if terminal:
                    break
            if all(number == 0 or number >= end - size for number in obs):
                expected[obs] = action, round(total, 3), round(discount, 3), after
    assert rows(everything(buffer)) == expected


def test_sampling_is_uniform_over_the_usable_transitions():
    buffer, _, _ = feed(ReplayBuffer(40, 2, 3, GAMMA, CPU), 2, ["go"] * 61 + ["cap"] + ["go"] * 10)
    drawn = [obs for _ in range(20) for obs in numbers(buffer.sample(100).obs)]
    assert set(drawn) == set(rows(everything(buffer)))
    assert chisquare([drawn.count(obs) for obs in set(drawn)]).pvalue > 0.01


def test_a_ring_of_one_step_gives_only_that_step():
    buffer, _, _ = feed(ReplayBuffer(40, 2, 3, GAMMA, CPU), 2, ["cap", "end"])
    assert set(buffer.draw(500).tolist()) == {0, 1}


def test_sampling_never_touches_the_host_and_sees_later_steps_without_python():
    """As a CUDA graph needs. A trace, too, repeats the operations that it met, on the tensors that it met."""
    buffer = ReplayBuffer(40, 2, 3, GAMMA, CPU)
    feed(buffer, 2, ["go"] * 6)
    traced = make_fx(lambda: buffer.sample(300))()  # it refuses to read a tensor's value
    feed(buffer, 2, ["go"] * 70)
    assert rows(Batch(*traced())) == rows(everything(buffer))


def play_into(buffer, protocol, num_envs, steps):
    envs, rng = atari.Atari(protocol, np.arange(num_envs)), np.random.default_rng(0)
    buffer.start(envs.obs)
    for _ in range(steps):
        obs, actions = envs.obs.copy(), rng.integers(envs.num_actions, size=num_envs)
        envs.send(actions)
        outcome = envs.recv()
        buffer.add(actions, outcome.rewards, outcome.terminated, outcome.frames)
        ids = buffer.newest.copy()
        buffer.start(envs.obs, outcome.game_over)
        assert np.array_equal(buffer.newest_obs(), envs.obs)
        next_obs = envs.info["final_obs"] if outcome.game_over.all() else envs.obs
        yield obs, actions, outcome, next_obs, ids


def test_three_games_of_five_steps_are_fifteen_transitions():
    buffer = ReplayBuffer(100, 1, 3, GAMMA, CPU)
    played = list(play_into(buffer, atari.Protocol("Phoenix", max_frames=20), 1, 15))
    assert [game.length for _, _, outcome, _, _ in played for game in outcome.games] == [5, 5, 5]
    batch = everything(buffer)
    assert batch.discounts.tolist() == pytest.approx([GAMMA**n for n in (3, 3, 3, 2, 1)] * 3)
    for last in 4, 9, 14:  # the last three of each game bootstrap from its last screen
        assert (batch.next_obs[last - 2 : last + 1].numpy() == played[last][3]).all()


@pytest.mark.parametrize("n_step", [1, 3])
def test_real_play_matches_the_buffers_of_stable_baselines3(n_step):
    spaces = 1100, gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8), gymnasium.spaces.Discrete(6), "cpu"
    theirs = buffers.NStepReplayBuffer(*spaces, n_steps=3, gamma=GAMMA) if n_step > 1 else buffers.ReplayBuffer(*spaces)
    ours, games = ReplayBuffer(1100, 1, n_step, GAMMA, CPU), []
    for obs, actions, outcome, next_obs, _ in play_into(ours, atari.Protocol("Qbert", max_frames=1320), 1, 1000):
        info = {"TimeLimit.truncated": outcome.game_over[0] and not outcome.terminated[0]}
        theirs.add(obs, next_obs, actions, outcome.rewards, outcome.game_over, [info])
        games += outcome.games
    assert {game.truncated for game in games} == {True, False}
    got, wanted = everything(ours), theirs._get_samples(np.arange(1000))
    assert torch.equal(got.obs, wanted.observations) and torch.equal(got.next_obs, wanted.next_observations)
    assert torch.equal(got.actions, wanted.actions[:, 0]) and got.rewards.any()
    torch.testing.assert_close(got.rewards, wanted.rewards[:, 0])
    discounts = GAMMA if wanted.discounts is None else wanted.discounts
    torch.testing.assert_close(got.discounts, ((1 - wanted.dones) * discounts)[:, 0])


def test_a_million_transitions_take_under_7_2_gigabytes(monkeypatch):
    monkeypatch.setattr(hardware, "free_memory", lambda: 10**11)
    buffer = ReplayBuffer(1_000_000, 16, 3, GAMMA, torch.device("cpu"))  # its pages are never touched
    assert buffer.frames.nbytes + buffer.slots.nbytes <= 7.2e9


def test_a_replay_too_large_names_a_size_that_fits(monkeypatch):
    monkeypatch.setattr(hardware, "free_memory", lambda: 2 * 10**9)
    with pytest.raises(InputError, match="--buffer-size") as refusal:
        ReplayBuffer(1_000_000, 16, 3, GAMMA, CPU)
    size = int(re.search(r"--buffer-size (\d+)", str(refusal.value))[1])
    assert ReplayBuffer(size, 16, 3, GAMMA, CPU).size > 100_000


def test_a_save_writes_only_new_screens_and_drops_overwritten_ones(tmp_path):
    buffer = ReplayBuffer(32, 1, 1, GAMMA, CPU)
    on_disk = []
    for _ in range(4):
        feed(buffer, 1, ["go"] * 19)
        chunks = buffer.save(tmp_path, "a")["chunks"]
        on_disk.append({file: (tmp_path / file).stat().st_mtime_ns for _, _, file in chunks})
    assert on_disk[0].items() < on_disk[1].items()
    assert sorted(on_disk[3]) == ["frames-a-0000000040-0000000060.zst", "frames-a-0000000060-0000000080.zst"]


def test_a_larger_ring_takes_over_one_that_has_wrapped(tmp_path):
    small, _, _ = feed(ReplayBuffer(32, 2, 3, GAMMA, CPU), 2, ["go"] * 90)
    large, again = ReplayBuffer(200, 2, 3, GAMMA, CPU), ReplayBuffer(200, 2, 3, GAMMA, CPU)
    large.load(tmp_path, small.save(tmp_path, "replay"))
    again.load(tmp_path, large.save(tmp_path, "replay"))
    assert rows(everything(again)) == rows(everything(small)) != {}


def test_a_batch_says_which_transitions_it_holds():
    buffer, _, _ = feed(ReplayBuffer(40, 2, 3, GAMMA, CPU), 2, ["go"] * 70)
    batch = buffer.sample(30)
    assert [stack[-1] - 1 for stack in numbers(batch.obs)] == batch.ids.tolist()  # screens are numbered from 1


@given(st.integers(1, 5))
def test_channels_last_changes_the_layout_alone(size):
    obs = torch.randint(256, (size, 4, 84, 84), dtype=torch.uint8)
    laid_out = replay.channels_last(obs)
    assert torch.equal(laid_out, obs) and laid_out.is_contiguous(memory_format=torch.channels_last)
