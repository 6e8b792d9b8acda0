import os

import pytest
import torch

from utils import InputError, hardware

GB = 10**9


@pytest.fixture
def group(tmp_path, monkeypatch):
    """Puts this process in a group with these files, on a machine with 100 GB and 64 cores."""
    monkeypatch.setattr(hardware, "CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(hardware.psutil, "virtual_memory", lambda: type("Memory", (), {"available": 100 * GB}))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)

    def write(membership, folder, files):
        (tmp_path / "membership").write_text(membership + "\n")
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (tmp_path / folder / name).write_text(f"{content}\n")

    return write


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "usage", "cache"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", "inactive_file"),
        ("0::/", "", "memory.max", "memory.current", "active_file"),
        ("4:memory:/job", "memory/job", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ],
)
def test_a_groups_limit_and_usage_count_but_not_its_cached_files(group, membership, folder, limit, usage, cache):
    group(membership, folder, {limit: "max", usage: 11 * GB})
    assert hardware.free_memory() == 100 * GB
    group(membership, folder, {limit: 12 * GB})
    assert hardware.free_memory() == 1 * GB
    group(membership, folder, {"memory.stat": f"anon 5\n{cache} {4 * GB}"})
    assert hardware.free_memory() == 5 * GB


@pytest.mark.parametrize(
    ("membership", "folder", "files", "cores"),
    [
        ("0::/job/step", "job", {"cpu.max": "250000 100000"}, 3),
        ("0::/", "", {"cpu.max": "max 100000"}, 64),
        ("3:cpu,cpuacct:/job", "cpu/job", {"cpu.cfs_quota_us": 400000, "cpu.cfs_period_us": 100000}, 4),
        ("3:cpu,cpuacct:/job", "cpu/job", {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_a_groups_cpu_quota_counts(group, membership, folder, files, cores):
    group(membership, folder, files)
    assert hardware.cores() == cores


@pytest.fixture
def card(tmp_path, monkeypatch):
    """A driver that lists this card, and a torch built for CUDA 13."""

    def install(name, capability, driver):
        known = f"echo {capability}" if driver >= 510 else "echo not a valid field; exit 2"
        answers = f"*name) echo {name};; *compute_cap) {known};; *driver_version) echo {driver}.65.06;;"
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\ncase $1 in {answers} esac\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: driver >= 580)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: tuple(map(int, capability.split("."))))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_86", "sm_90", "sm_120"])

    return install


@pytest.mark.parametrize(
    ("name", "capability", "driver", "remedy"),
    [
        ("NVIDIA A100", "8.0", 535, "whl/cu126"),
        ("Tesla V100", "7.0", 580, "whl/cu126"),
        ("RTX 5090", "12.0", 570, "driver to 580"),
        ("Tesla T4", "7.5", 470, "driver to 525"),
    ],
)
def test_a_card_that_torch_cannot_use_is_named_with_its_remedy(card, monkeypatch, name, capability, driver, remedy):
    card(name, capability, driver)
    with pytest.raises(InputError, match=f"{name}: .*{remedy}.*--no-cuda"):
        hardware.prepare(cuda=True, threads=1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("the GPU was touched"))
    assert hardware.prepare(cuda=False, threads=1).type == "cpu"


def test_a_card_that_works_is_used_and_a_hidden_one_is_ignored(card, monkeypatch):
    card("RTX 4090", "8.9", 580)
    assert hardware.prepare(cuda=True, threads=1).type == "cuda"
    card("RTX 4090", "8.9", 535)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware.prepare(cuda=True, threads=1).type == "cpu"
