"""Following a sweep's runs to their ends, wherever they train."""

import signal
from collections.abc import Generator, Iterator
from contextlib import closing

from tqdm import tqdm

from tools.lib.jobs import Job
from utils import InputError, command


def completed(jobs: list[Job], news: Generator[list[Job], None, None]) -> Iterator[Job]:
    """Each job as it completes. A stop lets every run save first, and a failure is raised when all have ended."""
    command.forgive_output()
    todo = [job for job in jobs if job.state != "complete"]
    ended = len(jobs) - len(todo)
    before = sum(job.steps for job in jobs) - sum(job.steps for job in todo)
    bar = tqdm(total=sum(job.steps for job in jobs), initial=sum(job.steps_done for job in jobs), disable=None)
    with command.on_stop(signal.default_int_handler), closing(news), bar:
        for just_ended in news:
            bar.update(before + sum(job.steps_done for job in todo) - bar.n)
            for job in just_ended:
                ended += 1
                outcome = "complete" if job.state == "complete" else f"failed: {job.last_words()}"
                bar.write(f"[{ended}/{len(jobs)}] {job.folder.name} {outcome}")
                if job.state == "complete":
                    yield job
    if failed := [job for job in todo if job.state != "complete"]:
        raise InputError(f"{len(failed)} of {len(jobs)} runs failed: their logs are in {failed[0].log.parent}")
