import imageio_ffmpeg
import numpy as np
import pytest
from helpers import refusal, tiny, tool
from PIL import Image, ImageSequence

import c51_atari
from tools import watch


def assert_real_speed_and_colour(path, seconds):
    frames = imageio_ffmpeg.read_frames(str(path))
    about = next(frames)
    last = np.frombuffer(list(frames)[-1], np.uint8).reshape(*about["size"][::-1], 3)
    assert about["duration"] == pytest.approx(seconds, abs=0.07)
    assert (np.ptp(last[:, :160], axis=-1) > 60).sum() > 50


def test_a_film_of_each_agent(run, tmp_path):
    tool("watch", run, "--output", tmp_path / "a film.mp4")
    assert_real_speed_and_colour(tmp_path / "a film.mp4", 200 / 60)


def test_a_gif_keeps_time_too(c51_run, tmp_path):
    tool("watch", c51_run, "--output", tmp_path / "clip.gif", "--skip", 1, "--seconds", 2)
    with Image.open(tmp_path / "clip.gif") as gif:
        assert sum(frame.info["duration"] for frame in ImageSequence.Iterator(gif)) == pytest.approx(2000, abs=20)
    assert "less than --skip" in refusal("watch", c51_run, "--skip", 9)


def test_capture_video_films_the_plain_game(tmp_path):
    c51_atari.train(tiny(c51_atari, tmp_path, capture_video=True, total_timesteps=100))
    assert_real_speed_and_colour(tmp_path / "video.mp4", 200 / 60)


def test_the_chosen_actions_mass_and_mean_are_drawn_where_they_lie():
    densities = np.zeros((2, watch.BINS))
    densities[0, 20:30] = densities[1, 200:210] = 1
    belief = watch.Belief(densities, means=np.array([25, 100]), chosen=1)
    image = watch.picture(np.zeros((210, 160, 3), np.uint8), belief, ["NOOP", "FIRE"], [0, watch.BINS], "")
    row = image[watch.BOTTOM - 50, watch.LEFT : watch.RIGHT]
    assert np.flatnonzero(row[:, 0] == 255).mean() == pytest.approx(205, abs=1)
    assert np.flatnonzero(row[:, 2] > 240).mean() == pytest.approx(100, abs=1)
