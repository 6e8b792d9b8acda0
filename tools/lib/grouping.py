"""Which runs are seeds of one agent, and which may stand in one table."""

import json
from collections import defaultdict
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.ticker import EngFormatter

from tools.lib import outside, scores
from tools.lib.runs import Run
from utils.settings import OPERATIONAL

NO_TRAIT = OPERATIONAL | {"seed", "env_id", "eval_episodes", "eval_frames"}
# These part runs only where a seed was run both ways.
ROUNDING = "bf16", "compile", "cuda", "cuda_graphs", "gpu_replay", "threads"
SIZE = "encoder", "parameters"  # an agent's sizes lie on one line


class Tables(NamedTuple):
    """Each has the columns `agent`, `line` (the agent without its size), `setting`, `game` and `seed`."""

    scores: pd.DataFrame
    curves: pd.DataFrame
    unfinished: pd.DataFrame
    left_out: list[str]


def tabulate(found: list[Run]) -> Tables:
    sections = defaultdict[tuple[int, str], list[Run]](list)
    for run in sorted(found, key=lambda run: (run.rules == outside.RULES, bool(run.unfinished))):  # the first counts
        for budget in sorted({run.budget, *(row["budget"] for row in run.rows)}):
            beside = [other for other in sections if other[0] == budget and run.rules == outside.RULES]
            for section in beside or [(budget, run.rules)]:
                sections[section].append(run)

    rows, curves, unfinished, left_out = [], [], [], []
    for (budget, rules), members in sorted(sections.items()):
        seen: dict[str, str] = {}
        for run, (agent, line) in zip(members, names(members), strict=True):
            setting = f"{budget:,} frames, {rules}"
            key = {"agent": agent, "line": line, "setting": setting, "game": run.game, "seed": run.seed}
            if (first := seen.setdefault(str(key), run.source)) != run.source:
                left_out.append(f"{run.source} repeats the seed and settings of {first}")
                continue
            rows += [key | row for row in run.rows if row["budget"] == budget]
            if budget == run.budget or run.rules == outside.RULES:
                curves.append(
                    run.curve[run.curve["frames"] <= budget].assign(**key)[[*key, "frames", "seconds", "score"]]
                )
            if budget == run.budget and run.unfinished:
                unfinished.append(key | run.unfinished | {"budget": budget})
    return Tables(
        scored(pd.DataFrame(rows)) if rows else pd.DataFrame(columns=["line", "setting"]),
        pd.concat(curves),
        pd.DataFrame(unfinished),
        list(dict.fromkeys(left_out)),
    )


def scored(rows: pd.DataFrame) -> pd.DataFrame:
    """With the `score` that counts, from a row's evaluation if it has one, and that score `normalised`."""

    def column(name: str) -> pd.Series:
        return rows.get(name, pd.Series(index=rows.index, dtype=float))

    stalling_pays = rows["game"].map(scores.stalling_pays)
    score = column("eval_return").mask(stalling_pays, column("eval_return_capped_as_random")).fillna(column("score"))
    return rows.assign(
        parameters=column("parameters"),
        score=score,
        episodes=column("eval_episodes").fillna(column("episodes")),
        capped=column("eval_truncated").fillna(column("capped")),
        normalised=list(map(scores.normalise, rows["game"], score)),
    )


def names(members: list[Run]) -> list[tuple[str, str]]:
    """Each run's agent and line: its name, then whatever differs between the runs of that name."""
    peers = defaultdict(list)
    for run in members:
        peers[run.name].append(run)
    differing = {name: differences(runs) for name, runs in peers.items()}

    def label(run: Run, keys: list[str]) -> str:
        return " ".join([run.name, *(shown(key, run.traits[key]) for key in keys if key in run.traits)])

    return [
        (label(run, differing[run.name]), label(run, [key for key in differing[run.name] if key not in SIZE]))
        for run in members
    ]


def differences(runs: list[Run]) -> list[str]:
    def varies(key: str, among: list[Run]) -> bool:
        return len({json.dumps(run.traits.get(key)) for run in among}) > 1

    keys = dict.fromkeys(key for run in runs for key in run.traits if key not in NO_TRAIT)
    traits = [key for key in keys if varies(key, runs)]
    twins = defaultdict(list)
    for run in runs:
        twins[json.dumps([run.game, int(run.seed), *map(run.traits.get, traits)])].append(run)
    return traits + [key for key in ROUNDING if any(varies(key, same) for same in twins.values())]


def shown(key: str, value: Any) -> str:
    if key == "parameters":
        value = EngFormatter(sep="")(value) if value else "default"
    return f"{key}={value}"
