"""A sweep on this machine: as many runs at once as its cores, its memory and its cards allow."""

import os
import subprocess
import time
from collections.abc import Generator
from typing import NamedTuple

import torch

from tools.lib.jobs import PROCESS_BYTES, STOP_SIGNAL, Job
from utils import hardware
from utils.replay import fits_on_gpu

GPU_PROCESS_BYTES = 1_000_000_000  # what a run takes on its card beside the replay: CUDA's own, networks and batches


class Slot(NamedTuple):
    card: int | None
    replay_on_card: bool


def card_memory() -> list[int]:
    return [torch.cuda.get_device_properties(card).total_memory for card in range(hardware.usable_gpus())]


def slots_for(most: int, replay_bytes: int, host_bytes: int, cards: list[int]) -> list[Slot]:
    """As many as fit, up to `most`. Each replay is charged once: to its card while that has room, else to the host."""
    for count in range(most, 0, -1):
        on = [slot % len(cards) if cards else None for slot in range(count)]
        free = [total - GPU_PROCESS_BYTES * on.count(card) for card, total in enumerate(cards)]
        slots, host_free = [], host_bytes - count * PROCESS_BYTES
        for card in on:
            if card is not None and fits_on_gpu(replay_bytes, free[card]):
                free[card] -= replay_bytes
                slots.append(Slot(card, replay_on_card=True))
            else:
                host_free -= replay_bytes
                slots.append(Slot(card, replay_on_card=False))
        if min([host_free, *free]) >= 0:
            break
    return slots  # if not even one fits, its script says why


def run(jobs: list[Job], most: int | None) -> Generator[list[Job], None, None]:
    """Keep yielding the jobs that have just ended."""
    cards = card_memory() if any(job.cuda for job in jobs) else []
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(cards))))).split(",")
    most = min(most or hardware.cores(), len(jobs))
    host_bytes = hardware.free_memory()
    slots = slots_for(most, max(job.replay_bytes for job in jobs), host_bytes, cards)
    if on_cpu := [job.replay_bytes for job in jobs if not job.cuda]:
        slots = slots[: len(slots_for(most, max(on_cpu), host_bytes, []))]
    threads = max(1, hardware.cores() // len(slots))

    def start(job: Job, slot: Slot) -> subprocess.Popen[bytes]:
        if slot.card is None:
            return job.start([f"--threads={min(threads, hardware.TORCH_THREADS)}"], {})
        home = "--gpu-replay" if slot.replay_on_card else "--no-gpu-replay"  # runs that start together would all fit
        return job.start([f"--threads={threads}", home], {"CUDA_VISIBLE_DEVICES": names[slot.card]})

    waiting = list(jobs)
    running: dict[int, tuple[Job, subprocess.Popen[bytes]]] = {}
    try:
        while waiting or running:
            for number, slot in enumerate(slots):
                if waiting and number not in running:
                    job = waiting.pop(0)
                    running[number] = job, start(job, slot)
            time.sleep(0.5)
            ended = [number for number, (_, process) in running.items() if process.poll() is not None]
            yield [running.pop(number)[0] for number in ended]
    finally:
        for _, process in running.values():
            process.send_signal(STOP_SIGNAL)  # each saves a checkpoint first
        for _, process in running.values():
            process.wait()
