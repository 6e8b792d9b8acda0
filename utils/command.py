"""What a command does around its work: flags in, one line for a refusal, and output that cannot stop it."""

import io
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from . import InputError, flags, hardware, settings

STOPPED = 130  # the exit status after Ctrl-C or its like


class Forgiving:
    """A stream whose failures are ignored: a closed pipe or terminal must not cost a run."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError, ValueError):
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError, ValueError):
            self.stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def say(text: str) -> None:
    print(text, file=Forgiving(sys.stdout), flush=True)


def forgive_output() -> None:
    """For the rest of the process, so that it covers a fork's own `print` and Python's last flush."""
    sys.stdout, sys.stderr = Forgiving(sys.stdout), Forgiving(sys.stderr)


@contextmanager
def on_stop(handler: Callable[[int, Any], Any]) -> Iterator[None]:
    """Handle Ctrl-C, SIGTERM, Windows's Ctrl-Break and, unless under nohup, a closed terminal."""
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    with ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():  # no other gets signals
            for number in numbers:
                cleanup.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def exit_status() -> Iterator[None]:
    """End with one line on what the user can put right, and with a traceback on a bug."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every console has ε
    try:
        yield
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if not hardware.is_out_of_memory(error):
            raise
        sys.exit(f"error: these settings need more memory than there is: {str(error).partition(chr(10))[0]}")
    except KeyboardInterrupt:
        sys.exit(STOPPED)


def main[T](train: Callable[[T], Any], kind: type[T], script: str) -> None:
    """Train with the flags of the command line."""
    with exit_status():
        forgive_output()
        words = sys.argv[1:]
        args: Any = flags.parse(kind, words, Path(sys.argv[0]).name)
        if args.resume:
            args = settings.resumed(args, flags.named_in(words), Path(script).name)
        hardware.tune_process()
        train(args)
