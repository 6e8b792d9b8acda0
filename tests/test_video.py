import numpy as np
import pytest

from utils import InputError, video


@pytest.mark.parametrize("name", ["film.mp4", "film.gif"])
def test_a_video_that_cannot_be_written_whole_is_an_error_and_leaves_the_old_one(tmp_path, monkeypatch, name):
    limited = tmp_path / "ffmpeg"
    limited.write_text(f'#!/bin/sh\nulimit -f 40\nexec "{video.ffmpeg()}" "$@"\n')  # 20 kB
    limited.chmod(0o755)
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(limited))
    (tmp_path / name).write_text("the old one")
    with pytest.raises(InputError, match=f"could not write .*{name}"):
        video.write(tmp_path / name, np.random.default_rng(0).integers(256, size=(20, 64, 64, 3), dtype=np.uint8))
    assert (tmp_path / name).read_text() == "the old one" and len(list(tmp_path.iterdir())) == 2
