"""What a run shows as it goes: TensorBoard, Weights & Biases and the progress bar."""

import sys
import time
from contextlib import ExitStack
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from . import flags
from .command import Forgiving, say

LINE_SECONDS = 30  # between lines of progress, where the output is no terminal
TOTALS = ContextVar[dict[str, tuple[Tensor, Tensor]] | None]("totals", default=None)  # of this thread's run


def log(name: str, values: Tensor) -> None:
    """Show the mean of these values in TensorBoard, as `losses/<name>`. Outside a run it does nothing.

    It adds in place, where the values are, so it never waits for a GPU and works inside a CUDA graph.
    """
    if (totals := TOTALS.get()) is None:
        return
    if name not in totals:
        totals[name] = torch.zeros((), device=values.device), torch.zeros((), device=values.device)
    total, count = totals[name]
    total += values.detach().mean(dtype=torch.float32)
    count += 1


class Logs(ExitStack):
    def __init__(self, folder: Path, args: Any, run_id: str, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow to import, and only training needs it

        super().__init__()
        if args.track:
            self.track(folder, args, run_id)
        if any(folder.glob("events.*")):  # TensorBoard orders files by the second in their names: take a new one
            time.sleep(1.01 - time.time() % 1)
        self.writer = self.enter_context(SummaryWriter(folder, purge_step=step + 1))  # hides what a kill took back
        bar = tqdm(total=args.total_timesteps, initial=step, unit="step", disable=None, file=Forgiving(sys.stderr))
        self.bar = self.enter_context(bar)
        self.shown_at = time.monotonic()
        self.totals: dict[str, tuple[Tensor, Tensor]] = {}
        self.callback(TOTALS.reset, TOTALS.set(self.totals))

    def track(self, folder: Path, args: Any, run_id: str) -> None:
        import wandb

        run = wandb.init(
            entity=args.wandb_entity,
            project=args.wandb_project_name,
            name=folder.name,
            id=run_id,
            resume="allow",
            config=flags.as_stored(args),
            allow_val_change=True,
            sync_tensorboard=True,
        )
        self.push(lambda kind, *_: run.finish(exit_code=0 if kind in (None, KeyboardInterrupt) else 1))

    def take_means(self) -> dict[str, float]:
        """Of what `log` was given since the last call."""
        means = {name: (total / count).item() for name, (total, count) in self.totals.items() if count}
        for total, count in self.totals.values():
            total.zero_()
            count.zero_()
        return means

    def show(self, step: int, seconds: float, recent: str, last: bool) -> None:
        if not self.bar.disable:
            self.bar.postfix = recent
            self.bar.update(step - self.bar.n)
        elif last or time.monotonic() - self.shown_at >= LINE_SECONDS:
            say(tqdm.format_meter(step, self.bar.total, seconds, 0, unit="step", postfix=recent))
            self.shown_at = time.monotonic()

    def say(self, text: str) -> None:
        self.bar.clear()
        say(text)
