"""python -m tools COMMAND. Each command is a file here with `add_arguments` and `run`."""

import argparse
import importlib
import sys
from typing import NoReturn

from utils import InputError

COMMANDS = {
    "eval": "play whole games with a trained agent",
    "watch": "film a game beside the agent's return distributions",
    "params": "count parameters, bytes and multiply-adds",
    "toy": "check a script's head and loss against known return distributions",
    "sweep": "train scripts x games x seeds x flag values, here or on Slurm",
    "report": "turn runs into tables and figures",
    "bench": "measure speed and memory beside Stable-Baselines3",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    program = "python -m tools" if __package__ == "tools" else "nfdrl-tools"
    listing = "commands:\n" + "\n".join(f"  {name:8}{summary}" for name, summary in COMMANDS.items())
    parser = Parser(program, epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below; each has --help")
    name = parser.parse_args(argv[:1] or ["--help"]).command
    command = importlib.import_module(f"{__package__}.{name}")  # only this one: some are slow to import
    parser = Parser(f"{program} {name}", None, command.__doc__, None, [], parser.formatter_class, allow_abbrev=False)
    command.add_arguments(parser)
    options, rest = parser.parse_known_args(argv[1:])
    if rest and "flags" not in options:
        parser.error(f"unrecognised arguments: {' '.join(rest)}")
    options.flags = [word for word in rest if word != "--"]  # for the scripts
    try:
        command.run(options)
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
