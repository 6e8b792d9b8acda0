"""A sweep as a Slurm job array, through submitit."""

import argparse
import getpass
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Generator
from typing import Any

from tools.jobs import STOPPED, Job
from utils import InputError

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
            self.threads, {}, preexec_fn=lambda: signal.signal(signal.SIGUSR2, signal.SIG_IGN)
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


def run(jobs: list[Job], options: argparse.Namespace) -> Generator[list[Job], None, None]:
    """Submit the jobs that are not in the queue yet, and keep yielding those that have left it."""
    if not shutil.which("sbatch") or (active := queued()) is None:
        raise InputError("--slurm needs a Slurm cluster, and sbatch or squeue does not work here")
    notes = {job.folder: job.log.with_suffix(".slurm-id") for job in jobs}
    ids = {folder: note.read_text() for folder, note in notes.items() if note.exists()}
    if fresh := [job for job in jobs if ids.get(job.folder) not in active]:
        executor = submitit.SlurmExecutor(jobs[0].log.parent / "slurm", max_num_timeout=1000)
        memory = f"{options.memory * 1024 if options.memory else max(job.memory for job in fresh) / 2**20 + 2048:.0f}M"
        executor.update_parameters(
            job_name="nfdrl",
            partition=options.partition,
            time=options.time,
            mem=memory,
            cpus_per_task=options.cpus,
            gres=f"gpu:{options.gpus}" if options.gpus else None,
            array_parallelism=options.jobs or 256,
            signal_delay_s=WARNING_SECONDS,
            additional_parameters={"requeue": True},
        )
        try:
            submitted = executor.submit_array([Task(job, options.cpus) for job in fresh])
        except submitit.core.utils.FailedJobError as error:
            raise InputError(f"Slurm refused the jobs: {' '.join(str(error).split())}") from error
        for job, handle in zip(fresh, submitted, strict=True):
            ids[job.folder] = handle.job_id
            notes[job.folder].write_text(handle.job_id)
    print("The jobs are in Slurm's queue, and go on if you press Ctrl-C. The same command watches them again.")
    started, left = time.monotonic(), jobs
    while left:
        time.sleep(min(60, 1 + (time.monotonic() - started) / 20))
        if (active := queued()) is not None:
            yield [job for job in left if ids[job.folder] not in active]
            left = [job for job in left if ids[job.folder] in active]
