"""What the machine offers: cores, memory, and a GPU that works."""

import ctypes
import math
import os
import platform
import re
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil

from . import InputError

if TYPE_CHECKING:  # functions import it themselves, so that commands which need none start sooner
    import torch

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
TORCH_THREADS = 8  # by default, at most: more do not help a network this small


def groups(controller: str) -> Iterator[Path]:
    """The folders of the containers and Slurm jobs around this process, in both versions of cgroups."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(name.lstrip("/"))
            for level in group, *group.parents:
                yield CGROUPS / (controller if controllers else "") / level


def words_in(*paths: Path) -> list[str]:
    return [word for path in paths if path.exists() for word in path.read_text().split()]


def free_memory() -> int:
    """Bytes that this process may still take, within the limit of any group around it."""
    free = [psutil.virtual_memory().available]
    for group in groups("memory"):
        limit = words_in(group / "memory.max", group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            usage = words_in(group / "memory.current", group / "memory.usage_in_bytes")
            used = int(usage[0]) if usage else psutil.Process().memory_info().rss
            words = words_in(group / "memory.stat")
            stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            cache = sum(stat.get(f"total_{kind}", stat.get(kind, 0)) for kind in ("inactive_file", "active_file"))
            free.append(int(limit[0]) - used + cache)  # the kernel gives cached files up
    return min(free)


def cores() -> int:
    """Those that this process may run on, within the quota of any group around it."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in groups("cpu"):
        quota = words_in(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if quota and quota[0].isdigit():
            counts.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(counts)


class Card(NamedTuple):
    name: str
    capability: float
    driver: int  # the major version


def first_card() -> Card | None:
    """As NVIDIA's driver lists it, whether or not this torch can use it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles") or not shutil.which("nvidia-smi"):
        return None
    # A driver before 510 cannot tell the capability, and needs an update whatever that is.
    capabilities = [*ask_driver("compute_cap", r"\d+\.\d+"), "7.0"]
    drivers = ask_driver("driver_version", r"\d+")
    names = ask_driver("name", ".+")
    return Card(names[0], float(capabilities[0]), int(drivers[0])) if names and drivers else None


def ask_driver(field: str, pattern: str) -> list[str]:
    answer = subprocess.run(
        ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"], capture_output=True, text=True
    )
    return [] if answer.returncode else re.findall(f"(?m)^{pattern}", answer.stdout)


def remedy(card: Card, version: str) -> str:
    """From PyTorch's support matrix: CUDA 13 needs Turing and driver 580, and 12.6 runs on Maxwell to Hopper."""
    if card.capability < 5:
        return "it is too old for torch"
    if card.driver < (needed := 580 if card.capability >= 10 else 525):
        return f"update its driver to {needed} or later"
    build = "cu130" if card.capability >= 7.5 and card.driver >= 580 else "cu126"
    return f"run `pip install --force-reinstall torch=={version} --index-url https://download.pytorch.org/whl/{build}`"


def usable_gpus() -> int:
    """How many there are. A card that torch cannot use is refused: a run would take days on the CPU beside it."""
    import torch

    with warnings.catch_warnings(action="ignore"):  # the refusal says it shorter
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if count and has_kernels(torch.cuda.get_device_capability(), torch.cuda.get_arch_list()):
            return count
    if card := first_card():
        advice = remedy(card, torch.__version__.split("+")[0])
        raise InputError(f"torch {torch.__version__} cannot use this {card.name}: {advice}, or add --no-cuda")
    return count


def has_kernels(capability: tuple[int, int], built_for: list[str]) -> bool:
    """`sm_86` serves its own major version from 8.6 up, and `compute_86` every later card."""
    card = 10 * capability[0] + capability[1]
    for kind, _, number in (arch.partition("_") for arch in built_for):
        if kind not in ("sm", "compute"):  # ROCm
            return True
        lowest = int(number.rstrip("af"))
        if lowest <= card and (kind == "compute" or lowest // 10 == capability[0]):
            return True
    return False


def prepare(cuda: bool, threads: int) -> "torch.device":
    """Set torch up, and choose the device."""
    import torch

    torch.set_num_threads(threads or min(TORCH_THREADS, torch.get_num_threads(), cores()))
    torch.backends.cudnn.benchmark = True  # shapes never change, so it pays to time each way to convolve
    return torch.device("cuda" if cuda and usable_gpus() else "cpu")


def has_bf16(device: "torch.device") -> bool:
    """Natively: emulated, it is slower than float32."""
    import torch

    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(key) for key in ("avx512_bf16", "amx_bf16", "bf16"))


def tune_process() -> None:
    import torch

    torch.set_flush_denormal(True)  # Adam's averages for idle units decay into numbers that a CPU is slow on
    if platform.libc_ver()[0] == "glibc":  # keep freed blocks: fresh pages for every batch are slow
        for option in -1, -3:  # M_TRIM_THRESHOLD, M_MMAP_THRESHOLD
            ctypes.CDLL(None).mallopt(option, 1 << 28)


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch raises a plain RuntimeError."""
    signs = "can't allocate memory", "not enough memory", "out of memory", "size calculation overflowed"
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def describe(device: "torch.device", bf16: bool) -> dict[str, Any]:
    import torch

    return {
        "system": platform.platform(),
        "cpu": torch.cpu.get_capabilities().get("cpu_name"),
        "bf16": bf16,
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
    }
