import os
import re
from dataclasses import fields

import pytest
from helpers import command_line, python, tiny
from hypothesis import given
from hypothesis import strategies as st

import c51_atari
from utils import InputError, flags


def parse(*words):
    return flags.parse(c51_atari.Args, words, "c51_atari.py")


@pytest.mark.parametrize("text", ["1500000", "1_500_000", "1,500,000", "1.5e6", "1500k", "1.5M", " 1.5m", "1500000.0"])
def test_a_number_as_people_type_it(text):
    assert parse("--total-timesteps", text).total_timesteps == 1_500_000


@given(st.integers(0, 2**63))
def test_no_spelling_loses_a_digit(number):
    assert {flags.whole_number(text) for text in (f"{number}", f"{number:,}", f"{number:_}")} == {number}
    assert flags.whole_number(f"{number}k") == 1000 * number


@pytest.mark.parametrize("text", ["1.5", "1,5", "0,500", "1e-3", "k", "", "nan", "inf", "1e999999999", "10G", "1e3k"])
def test_what_is_no_whole_number_is_refused(text):
    with pytest.raises(ValueError, match="not a whole number"):
        flags.whole_number(text)


def test_switches_take_cleanrls_older_values():
    args = parse("--cuda", "False", "--track=True", "--capture_video", "true", "--seed", "3", "--no-bf16")
    assert (args.cuda, args.track, args.capture_video, args.seed, args.bf16) == (False, True, True, 3, False)
    with pytest.raises(InputError, match="--cuda takes true or false"):
        parse("--cuda", "gpu")


@pytest.mark.parametrize("flag", ["--save-model", "--no-torch-deterministic", "--upload_model", "--hf-entity=me"])
def test_a_flag_of_cleanrls_alone_says_what_to_do(flag):
    with pytest.raises(InputError, match="leave out CleanRL's"):
        parse(flag)


def test_help_has_every_flag_in_its_group_and_prints_on_any_console():
    done = python("nfdrl_atari.py", "--help", env=os.environ | {"PYTHONIOENCODING": "cp1252"}, encoding="cp1252")
    assert done.returncode == 0, done.stderr
    order = re.findall(r"\w+(?= options)|--env-id|--gamma|--threads|--fence", done.stdout.split("\n", 3)[3])
    assert (
        " ".join(order) == "everyday --env-id learning --gamma protocol recording hardware --threads algorithm --fence"
    )
    assert "the discount" in done.stdout


def test_every_number_has_a_range(script):
    unbounded = {field.name for field in fields(script.Args) if not flags.ranges_in(field.type)}
    numbers = {name for name, value in vars(script.Args()).items() if type(value) in (int, float, tuple)}
    assert unbounded & numbers <= {"v_min", "v_max"}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"num_envs": 0}, "--num-envs"),
        ({"num_envs": 10**5}, "--num-envs"),
        ({"seed": -1}, "--seed"),
        ({"gamma": 1.5}, "--gamma"),
        ({"learning_rate": float("nan")}, "--learning-rate"),
        ({"cvar_alpha": 0}, "--cvar-alpha"),
        ({"exploration_fraction": 2}, "--exploration-fraction"),
        ({"eval_frames": (400, 0)}, "--eval-frames"),
        ({"buffer_size": 5}, "--buffer-size"),
        ({"buffer_size": 10**12, "total_timesteps": 10**12}, "--buffer-size"),
        ({"batch_size": 10**6}, "--batch-size must be from 1 to 16,384"),
        ({"n_step": 10**7}, "--n-step"),
        ({"eval_episodes": 10**10}, "--eval-episodes"),
        ({"threads": 10**6}, "--threads"),
        ({"learning_starts": 1}, "--learning-starts"),
        ({"learning_starts": 385}, "before its first update, at step 401"),
        ({"exp_name": "../up"}, "--exp-name"),
        ({"max_episode_frames": 2**40}, "--max-episode-frames"),
        ({"init_from": "absent.pt"}, "absent.pt does not exist"),
        ({"wandb_entity": object()}, "cannot remember --wandb-entity"),
        ({"n_atoms": 1}, "--n-atoms"),
        ({"n_atoms": 10**7}, "--n-atoms"),
        ({"v_min": 20}, "--v-min"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(tmp_path, changes, named):
    with pytest.raises(InputError, match=named):
        c51_atari.train(tiny(c51_atari, tmp_path / "run", **changes))
    assert not list(tmp_path.iterdir())


def test_a_default_that_is_typed_out_still_counts_as_a_change_on_resume(stopped):
    with pytest.raises(SystemExit, match="--batch-size would change the experiment: this run has 8"):
        command_line(c51_atari, "--resume", stopped, "--batch_size=64")
