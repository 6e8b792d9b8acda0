"""python -m tools COMMAND. Each command is a file here with `add_arguments` and `run`."""

import argparse
import importlib
import os
import re
import sys
from typing import Any, NoReturn

from utils.command import exit_status

COMMANDS = {
    "eval": "play whole games with a trained agent",
    "watch": "film a game beside the agent's return distributions",
    "params": "count parameters, bytes and multiply-adds",
    "toy": "check a script's head and loss against known return distributions",
    "sweep": "train scripts x games x seeds x flag values, here or on Slurm",
    "report": "turn runs into tables and figures",
    "bench": "measure speed and memory beside Stable-Baselines3",
    "study": "repeat the published study, or rebuild the manual's tables",
}


class Parser(argparse.ArgumentParser):
    def __init__(self, program: str, **options: Any) -> None:
        self.own_flags: set[str] = set()
        super().__init__(program, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **options)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        self.own_flags.update(name for name in names if name.startswith("-"))
        return super().add_argument(*names, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


def set_aside_unknown(words: list[str], known: set[str]) -> tuple[list[str], list[str]]:
    """The command's own words, and the other flags with their values, which argparse would take for scripts."""
    own, others = list[str](), list[str]()
    pile = own
    for word in words:
        if word.split("=")[0] in known or re.match(r"[^-].*\.py( --.*)?$", word):
            pile = own
        elif word.startswith("--"):
            pile = others
        pile.append(word)
    return own, [word for word in others if word != "--"]


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    os.environ.pop("MPLBACKEND", None)  # figures go to files, and a notebook's backend may not be installed here
    program = "python -m tools" if __package__ == "tools" else "nfdrl-tools"
    with exit_status():
        listing = "\n".join(f"  {name:8}{summary}" for name, summary in COMMANDS.items())
        parser = Parser(program, epilog=f"commands:\n{listing}")
        parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below; each has --help")
        name = parser.parse_args(argv[:1] or ["--help"]).command

        command = importlib.import_module(f"{__package__}.{name}")  # only this one: some are slow to import
        parser = Parser(f"{program} {name}", description=command.__doc__)
        command.add_arguments(parser)
        words, flags = argv[1:], list[str]()
        if parser.get_default("flags") is not None:  # the command hands other flags on to scripts
            words, flags = set_aside_unknown(words, parser.own_flags)
        command.run(parser.parse_args(words, argparse.Namespace(flags=flags)))


if __name__ == "__main__":
    main()
