import ale_py
import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv, WarpFrame

from utils import InputError, atari
from utils.atari import Atari, Protocol


def step(envs, *actions):
    envs.send(np.array(actions))
    return envs.recv()


@pytest.mark.parametrize(
    ("name", "game", "sticky"),
    [
        ("Phoenix", "Phoenix", 0.25),
        (" phoenix\n", "Phoenix", 0.25),
        ("ALE/Phoenix-v5", "Phoenix", 0.25),
        ("ale_py:ALE/Phoenix-v5", "Phoenix", 0.25),
        ("PhoenixNoFrameskip-v4", "Phoenix", 0),
        ("PhoenixNoFrameskip-v0", "Phoenix", 0.25),
        ("PhoenixDeterministic-v4", "Phoenix", 0),
        ("Phoenix-v4", "Phoenix", 0),
        ("name_this_game", "NameThisGame", 0.25),
        ("Name This Game", "NameThisGame", 0.25),
        ("Q*bert", "Qbert", 0.25),
        ("Ms. Pac-Man", "MsPacman", 0.25),
        ("Montezuma’s Revenge", "MontezumaRevenge", 0.25),
        ("Yar's Revenge", "YarsRevenge", 0.25),
        ("Yars' Revenge", "YarsRevenge", 0.25),
        ("Up'n Down", "UpNDown", 0.25),
    ],
)
def test_a_name_gives_its_game_and_protocol(name, game, sticky):
    assert atari.resolve(name) == Protocol(game, sticky, noop_max=0 if sticky else 30)


@pytest.mark.parametrize("name", ["ALE/Phoenix-v5", "PhoenixNoFrameskip-v4"])
def test_a_step_is_four_frames(name):
    envs = Atari(atari.resolve(name), np.array([0]))
    before = envs.info["episode_frame_number"][0]
    for _ in range(5):
        step(envs, 0)
    assert envs.info["episode_frame_number"][0] - before == 20


def test_a_game_on_a_used_emulator_is_the_one_that_a_new_emulator_plays():
    protocol = Protocol("Phoenix", noop_max=30, max_frames=400)
    for game in atari.play(lambda obs: obs.sum((1, 2, 3)) % 8, protocol, 19, 0, 0.5, keep=100)[16:]:
        fresh = Atari(protocol, np.array([game.seed]))
        for t, action in enumerate(game.actions):
            assert np.array_equal(fresh.obs[0], game.seen[t])
            fresh.send(np.array([action]))
            fresh.recv()


def test_every_single_player_id_of_gymnasium_resolves_to_its_rom():
    specs = [spec for spec in gymnasium.registry.values() if "game" in spec.kwargs]
    specs = [spec for spec in specs if spec.kwargs["game"] not in atari.TWO_PLAYER_ROMS]
    assert len(specs) > 100
    for spec in specs:
        protocol = atari.resolve(spec.id)
        assert atari.ROMS[protocol.game] == spec.kwargs["game"]
        assert protocol.sticky_actions == spec.kwargs["repeat_action_probability"]


def test_a_typo_gets_a_suggestion():
    with pytest.raises(InputError, match="did you mean Phoenix"):
        atari.resolve("Pheonix")


@given(st.text())
def test_any_text_is_a_game_or_a_one_line_refusal(text):
    try:
        assert atari.resolve(text).game in atari.ROMS
    except InputError as error:
        assert "\n" not in str(error)


def test_a_whole_game_matches_the_wrappers_of_stable_baselines3():
    """Screens, lives, the end, and the score over all lives."""
    ours, rng = Atari(Protocol("Qbert", sticky_actions=0), np.array([0])), np.random.default_rng(0)
    theirs = WarpFrame(MaxAndSkipEnv(gymnasium.make("QbertNoFrameskip-v4"), 4))
    theirs.reset(seed=0)
    score, lives, lost, length, over = 0, 4, 0, 0, False
    while not over:
        action = int(rng.integers(6))
        frame, reward, over, _, info = theirs.step(action)
        outcome = step(ours, action)
        assert (outcome.rewards[0], outcome.terminated[0]) == (reward, over)
        assert outcome.life_lost[0] == (info["lives"] < lives and not over)
        if not over:  # their last screen is stale when a game ends inside the skip
            assert (np.abs(outcome.frames[0].astype(int) - frame[..., 0]) > 1).mean() < 0.005
        score, lives, lost, length = score + reward, info["lives"], lost + outcome.life_lost[0], length + 1
    assert lost >= 3 and score >= 50
    assert outcome.games == [(0, score, length, False)]


def test_the_frame_cap_gives_the_last_screen_and_then_a_fresh_game():
    capped, free = (Atari(Protocol("Phoenix", max_frames=cap), np.array([3])) for cap in (400, 4000))
    for _ in range(100):
        outcome, twin = step(capped, 2), step(free, 2)
    assert outcome.game_over[0] and not outcome.terminated[0] and outcome.games[0].truncated
    # The emulator pools a game's last screen with an earlier frame of that game, so it is near the twin's, not equal.
    assert 2 * (outcome.frames != twin.frames).sum() < (outcome.frames != capped.obs[:, -1]).sum()
    assert not capped.obs[0, :3].any()


def test_a_game_that_ends_one_step_after_a_lost_life():
    envs, steps = Atari(Protocol("Qbert"), np.array([0])), 1
    while not step(envs, 3).life_lost[0]:
        steps += 1
    envs = Atari(Protocol("Qbert", max_frames=4 * (steps + 1)), np.array([0]))
    *_, lost, last, fresh = (step(envs, 3) for _ in range(steps + 2))
    assert lost.life_lost[0] and not lost.game_over[0]
    assert last.game_over[0] and not last.life_lost[0]
    assert not fresh.life_lost[0] and envs.lengths[0] == 1 and envs.info["episode_frame_number"][0] == 4


def test_a_policy_that_never_fires_ends_at_the_cap_and_says_so():
    games = atari.play(lambda obs: np.zeros(len(obs)), Protocol("Breakout", max_frames=600), 2, seed=0, epsilon=0)
    assert [(game.truncated, game.score, len(game.actions)) for game in games] == [(True, 0, 150)] * 2


def test_playing_more_games_at_once_leaves_each_game_as_it_was():
    def lengths(episodes):
        games = atari.play(lambda obs: np.full(len(obs), 3), Protocol("Qbert"), episodes, seed=0, epsilon=0.5)
        return [len(game.actions) for game in games]

    two = lengths(2)
    assert lengths(3)[:2] == two and two[0] != two[1]


def test_the_colour_twin_repeats_the_game():
    seen = []

    def policy(obs):
        seen.append(obs[0, -1])
        return np.array([1])

    protocol = Protocol("Phoenix", max_frames=800)
    (game,) = atari.play(policy, protocol, 1, seed=0, epsilon=0.8)
    warp = WarpFrame(gymnasium.make("PhoenixNoFrameskip-v4"))
    for colour, grey in zip(atari.screens(protocol, game), seen, strict=True):
        assert (np.abs(warp.observation(colour)[..., 0].astype(int) - grey) > 8).mean() < 0.002


def test_neighbouring_seeds_share_no_game():
    assert not set(atari.game_seeds((1, 0, 0), 64)) & set(atari.game_seeds((2, 0, 0), 64))


def test_calls_that_would_hang_the_emulator_raise():
    envs = Atari(Protocol("Qbert"), np.array([0]))
    with pytest.raises(RuntimeError):
        envs.recv()
    with pytest.raises(ValueError, match="from 0 to 5"):
        envs.send(np.array([6]))
    envs.send(np.array([0]))
    with pytest.raises(RuntimeError):
        envs.send(np.array([0]))
    with pytest.raises(InputError):
        Atari(Protocol("Qbert"), np.array([], dtype=int))


def test_a_score_that_passes_a_million_goes_on(monkeypatch):
    console = ale_py.ALEInterface()
    console.loadROM(ale_py.roms.get_rom_path("asterix"))
    paid = []
    for digits in (0x99, 0x99, 0x50), (0, 0, 0):  # its counter, at 999,950 and after 50 more points
        for address, pair in zip((0xDE, 0xDF, 0xE0), digits, strict=True):
            console.setRAM(address - 0x80, pair)
        paid.append(console.act(0))
    assert paid == [999_950, -999_950]

    envs = Atari(Protocol("Asterix", max_frames=8), np.array([0]))  # the vector emulator's memory cannot be set
    recv = envs.env.recv
    monkeypatch.setattr(envs.env, "recv", lambda: ((real := recv())[0], np.int32([paid.pop(0)]), *real[2:]))
    _, last = step(envs, 0), step(envs, 0)
    assert last.rewards[0] == 50 and last.games[0].score == 1_000_000


def test_true_losses_are_no_rollover():
    rewards = np.int32([-99_990, -10_000, -1, 0, 7, -9_999_900])
    assert atari.without_rollover(rewards).tolist() == [10, -10_000, -1, 0, 7, 100]


def test_a_game_keeps_evenly_spaced_states():
    seen = []
    protocol = Protocol("Phoenix", max_frames=400)
    (game,) = atari.play(lambda obs: seen.append(obs[0]) or np.array([1]), protocol, 1, seed=0, epsilon=0.5, keep=10)
    assert list(game.seen) == list(range(0, 100, 16)) and all((obs == seen[t]).all() for t, obs in game.seen.items())
    assert game.outcomes.rewards.sum() == game.score
