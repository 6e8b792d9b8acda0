"""A sweep as Slurm job arrays, through submitit."""

import argparse
import getpass
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

from tools.lib.jobs import PROCESS_BYTES, Job
from utils import InputError
from utils.command import STOPPED

try:
    import submitit
except ImportError:
    raise InputError("--slurm needs submitit: pip install submitit") from None

WARNING_SECONDS = 90  # Slurm signals a job this long before its time limit


class Task:
    """What a node runs. Before the time limit submitit calls `checkpoint`, and then requeues the job."""

    def __init__(self, job: Job, threads: int) -> None:
        self.job, self.threads = job, threads

    def __call__(self) -> None:
        # Slurm sends its warning to the script too, which would die of it unsaved.
        self.process = self.job.start(
            [f"--threads={self.threads}"], {}, preexec_fn=lambda: signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        )
        status = os.waitstatus_to_exitcode(os.waitpid(self.process.pid, 0)[1])  # Popen.wait would block `checkpoint`
        if status in (STOPPED, -signal.SIGTERM):  # pre-empted or cancelled: Slurm knows which, and does the rest
            os._exit(STOPPED)
        if status:
            raise RuntimeError(f"see {self.job.log}")

    def checkpoint(self) -> Any:
        if hasattr(self, "process"):
            self.process.terminate()
            self.process.wait()
        return submitit.helpers.DelayedSubmission(Task(self.job, self.threads))


def queued() -> set[str] | None:
    """The ids of this user's waiting and running jobs, or None if the controller does not answer."""
    command = ["squeue", "--noheader", "--array", "--format=%i", f"--user={getpass.getuser()}"]
    answer = subprocess.run(command, capture_output=True, text=True)
    return None if answer.returncode else set(answer.stdout.split())


def largest_array() -> int:
    config = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True).stdout
    limits = re.findall(r"(?:MaxArraySize\s*=|max_array_tasks=)\s*(\d+)", config)
    return max(1, min(map(int, limits), default=1001))


def id_note(job: Job) -> Path:
    return job.log.with_suffix(".slurm-id")


def submit(jobs: list[Job], options: argparse.Namespace) -> None:
    size = largest_array()
    arrays = [jobs[start : start + size] for start in range(0, len(jobs), size)]
    needed = (max(job.replay_bytes for job in jobs) + PROCESS_BYTES) // 2**20 + 2048
    jobs[0].log.parent.mkdir(parents=True, exist_ok=True)
    executor = submitit.SlurmExecutor(jobs[0].log.parent / "slurm", max_num_timeout=1000)
    executor.update_parameters(
        job_name="nfdrl",
        partition=options.partition,
        time=options.time,
        mem=f"{options.memory * 1024 if options.memory else needed}M",
        cpus_per_task=options.cpus,
        srun_args=[f"--cpus-per-task={options.cpus}"],  # Slurm 22.05 to 23.02 does not pass it on
        gres=f"gpu:{options.gpus}" if options.gpus else None,
        array_parallelism=max(1, (options.jobs or 256) // len(arrays)),
        signal_delay_s=WARNING_SECONDS,
        additional_parameters={"requeue": True},
    )
    for array in arrays:
        try:
            submitted = executor.submit_array([Task(job, options.cpus) for job in array])
        except submitit.core.utils.FailedJobError as error:
            raise InputError(f"Slurm refused the jobs: {' '.join(str(error).split())}") from error
        for job, handle in zip(array, submitted, strict=True):
            id_note(job).write_text(handle.job_id)


def run(jobs: list[Job], options: argparse.Namespace) -> Generator[list[Job], None, None]:
    """Submit the jobs that are not in the queue yet, and keep yielding those that have left it."""
    if not shutil.which("sbatch") or (active := queued()) is None:
        raise InputError("--slurm needs a Slurm cluster, and sbatch or squeue does not work here")
    if fresh := [job for job in jobs if not id_note(job).exists() or id_note(job).read_text() not in active]:
        submit(fresh, options)
    ids = {job.folder: id_note(job).read_text() for job in jobs}
    print("The jobs are in Slurm's queue, and go on if you press Ctrl-C. The same command watches them again.")
    started, left = time.monotonic(), jobs
    while left:
        time.sleep(min(60, 1 + (time.monotonic() - started) / 20))
        if (active := queued()) is not None:
            yield [job for job in left if ids[job.folder] not in active]
            left = [job for job in left if ids[job.folder] in active]
