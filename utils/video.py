"""Images as an MP4 or a GIF."""

import itertools
import shutil
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import imageio_ffmpeg
import numpy as np

from . import InputError
from .atari import STEPS_PER_SECOND

GIF = "-f", "gif", "-vf", "split[a][b];[a]palettegen[p];[b][p]paletteuse=dither=none"
MP4 = "-f", "mp4", "-vcodec", "libx264", "-pix_fmt", "yuv420p", "-crf", "10"


def ffmpeg() -> str:
    with suppress(RuntimeError):
        if program := shutil.which(imageio_ffmpeg.get_ffmpeg_exe()):
            return program
    raise InputError("video needs ffmpeg, which was not found: install it, or name it in IMAGEIO_FFMPEG_EXE")


def write(path: Path, images: Iterable[np.ndarray]) -> None:
    """One RGB image an agent step, which plays at the game's real speed. A failure leaves `path` as it was."""
    images = iter(images)
    first = next(images)
    height, width, _ = first.shape
    partial = path.absolute().with_name(f".{path.name}.partial")
    source = "-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{width}x{height}", "-r", str(STEPS_PER_SECOND), "-i", "-"
    command = [ffmpeg(), "-y", "-v", "error", *source, *(GIF if path.suffix.lower() == ".gif" else MP4), str(partial)]
    try:
        # imageio_ffmpeg's own writer ignores the exit status.
        with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            assert process.stdin
            with suppress(BrokenPipeError):
                for image in itertools.chain([first], images):
                    process.stdin.write(image.tobytes())
            complaint = process.communicate()[1].decode(errors="replace").strip()
        if process.returncode or complaint:  # on a full disk, some versions only complain
            cause = complaint.splitlines()[0] if complaint else f"exit status {process.returncode}"
            raise InputError(f"ffmpeg could not write {path}: {cause}")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
