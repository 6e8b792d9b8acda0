"""python -m results.study PART: trains the runs that a published table lacks, and adds each as it ends."""

import argparse
import signal
import sys
from contextlib import closing
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from tools import cli, compare, runs, scores, sweep, tables
from tools.jobs import Job
from utils import InputError
from utils.replay import replace_file

RESULTS = Path(__file__).parent
STEPS, GAMES = 500_000, list(scores.ATARI5)
AGENTS = {
    "nfdrl": "nfdrl_atari.py",
    "vf": "vf_atari.py",
    "c51": "c51_atari.py",
    "nfdrl-exact": "nfdrl_atari.py --loss exact",
    "nfdrl-as-written": "nfdrl_atari.py --loss kde --no-shift --mean-weight 0 --fence 0 --terminal-std 0.05 "
    "--no-precision-weights",
    "nfdrl-mean-only": "nfdrl_atari.py --flow-weight 0",
    "ivf": "vf_atari.py --variant ivf",
    "c51-14-atoms": "c51_atari.py --n-atoms 14",
}
MAIN, ABLATED = list(AGENTS)[:3], list(AGENTS)[3:]


class Trial(NamedTuple):
    agent: str
    encoder: str
    game: str
    seed: int


def trials(agents: list[str], encoder: str, games: list[str], seeds: list[int]) -> list[Trial]:
    """In the order that makes an unfinished table most useful: whole seeds, and within them whole agents."""
    return [Trial(agent, encoder, game, seed) for seed, agent, game in product(seeds, agents, games)]


PARTS = {
    "atari5": trials(MAIN, "compact", GAMES, [1, 2, 3]) + trials(["nfdrl", "c51"], "nature", GAMES, [1]),
    "ablations": trials(ABLATED, "compact", ["Phoenix", "Qbert"], [1, 2]),
    "validation": trials(MAIN, "compact", sweep.GAME_SETS["atari5-val"], [1]),
}


def job_for(trial: Trial, output: Path) -> Job:
    flags = [f"--encoder={trial.encoder}", f"--total-timesteps={STEPS}", f"--exp-name={trial.agent}"]
    flags.append("--threads=1")  # rounding depends on the threads, and a row must not depend on the free cores
    grid = {"scripts": [AGENTS[trial.agent]], "games": [trial.game], "seeds": [trial.seed], "vary": []}
    return sweep.plan(argparse.Namespace(**grid, flags=flags, output=output))[0]


def row(run: runs.Run) -> dict[str, Any]:
    result, game, reported = run.result, run.protocol.game, compare.row(run)
    returns, capped = result["eval_returns"], result["eval_capped"]
    last_million = [played["return"] for played in run.games if played["frames"] > result["frames"] - 10**6]
    return {
        **{key: reported[key] for key in ("frames", "parameters", "train_return")},
        "train_return_last_million": pd.Series(last_million, dtype=float).mean(),  # Dopamine's measure
        "eval_return": reported["score"],
        "eval_return_capped_as_random": compare.as_random(game, returns, capped).mean(),
        "eval_episodes": reported["episodes"],
        "eval_truncated": reported["capped"],
        "wall_seconds": round(result["wall_seconds"]),
        "commit": reported["commit"],
    }


def read(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, dtype={"commit": str}) if path.exists() else pd.DataFrame(columns=Trial._fields)


def record(trial: Trial, folder: Path, table: Path) -> None:
    """The curve goes in first, since the row marks a run as done."""
    run, curves = runs.read_run(folder), table.with_stem(f"{table.stem}-curves")
    for path, rows in (curves, compare.curve(run).round(1).to_dict("records")), (table, [row(run)]):
        others = [old for old in read(path).to_dict("records") if tuple(old[key] for key in Trial._fields) != trial]
        whole = pd.DataFrame(others + [trial._asdict() | new for new in rows])
        replace_file(path, tables.csv(whole.sort_values(list(Trial._fields), kind="stable")).encode())


def missing(part: str, folder: Path) -> list[Trial]:
    done = set(read(folder / f"{part}.csv")[list(Trial._fields)].itertuples(index=False))
    return [trial for trial in PARTS[part] if trial not in done]


def carry_on(options: argparse.Namespace) -> None:
    todo, planned = missing(options.part, options.tables), PARTS[options.part]
    print(f"{options.part}: {len(planned) - len(todo)} of {len(planned)} runs are in the table", flush=True)
    if not (jobs := {trial: job_for(trial, options.output) for trial in todo[: options.runs]}):
        return
    if old := next(filter(sweep.trained_by_other_code, jobs.values()), None):
        raise InputError(f"{old.folder} was trained by another {old.script.name}: use a new --output")
    options.tables.mkdir(parents=True, exist_ok=True)
    (options.output / "logs").mkdir(parents=True, exist_ok=True)
    with closing(sweep.run_here(list(jobs.values()), options)) as news:
        for ended in news:
            for trial in [trial for trial, job in jobs.items() if job in ended and job.state == "complete"]:
                record(trial, jobs.pop(trial).folder, options.tables / f"{options.part}.csv")
                print("recorded", *trial, flush=True)
    if failed := list(jobs.values()):
        raise InputError(f"{len(failed)} runs failed; {failed[0].log} ends with: {failed[0].last_words()}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m results.study", description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--tables", type=cli.path, default=RESULTS, help="for the CSV files (default: results)")
    parser.add_argument("--output", type=cli.path, default="runs/study", help="for run folders (default: runs/study)")
    parser.add_argument("--jobs", type=cli.count, help="runs at once, at most (default: one a core)")
    parser.add_argument("--runs", type=cli.count, help="stop after this many")
    try:
        carry_on(parser.parse_args(argv))
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the runs save
    main()
