"""Other people's results, of unknown protocol: a CSV of scores, or a TensorBoard folder that CleanRL wrote."""

import csv
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pandas as pd

from tools.lib import runs
from utils import InputError, atari, flags
from utils.run_folder import Record, late_games

RULES = "outside runs of unknown protocol"
COLUMNS = "agent", "game", "seed", "frames", "score"


def read_csv(path: Path, budgets: Collection[int]) -> list[runs.Run]:
    """A run for each agent, size, game and seed. It has a row at its end, and at each of `budgets` that it lists."""
    points = pd.DataFrame(csv_rows(path))
    keys = ["agent", "game", "seed", "parameters"]
    if (repeats := points[points.duplicated([*keys, "frames"])]).size:
        raise InputError(f"{path}, line {repeats['line'].iloc[0]}: that agent, game, seed and frames came before")
    # A size differs a little between games, with their actions. Its rank among the agent's sizes does not.
    points["size"] = points.groupby(["agent", "game"])["parameters"].rank(method="dense").fillna(0)
    points["typical"] = points.groupby(["agent", "size"])["parameters"].transform("median")
    found = []
    for (agent, game, seed, parameters), own in points.sort_values("frames").groupby(keys, dropna=False):
        end, typical = own["frames"].max(), own["typical"].iloc[0]
        curve = own[["frames", "score"]].assign(seconds=math.nan)
        traits = {"parameters": None if math.isnan(typical) else int(typical)}
        run = runs.Run(f"{path}, line {own['line'].min()}", f"{agent} (outside)", game, seed, end, RULES, traits, curve)
        for frames, score in zip(own["frames"], own["score"], strict=True):
            if frames == end or frames in budgets:
                run.rows.append({"budget": frames, "frames": frames, "parameters": parameters, "score": score})
        found.append(run)
    return found


def csv_rows(path: Path) -> list[Record]:
    try:
        lines = path.read_text("utf-8-sig").splitlines(keepends=True)
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from error
    start, delimiter, header = find_header(lines, path)
    reader, rows = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True), []
    for cells in reader:
        line, cells = start + 1 + reader.line_num, [cell.strip() for cell in cells]
        if not any(cells) or [cell.lower() for cell in cells] == header:
            continue
        try:
            if any(cells[len(header) :]):
                raise ValueError("it has more cells than the header")
            rows.append({"line": line} | parsed(dict(zip(header, cells, strict=False)), delimiter))
        except (ValueError, InputError) as error:
            raise InputError(f"{path}, line {line}: {error}") from error
    if not rows:
        raise InputError(f"{path} has no scores under its header")
    return rows


def find_header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """Its line, its delimiter and its names. A title may stand above it."""
    for number, line in enumerate(lines[:20]):
        for delimiter in ",;\t":
            names = [
                name.strip().lower() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            ]
            if set(COLUMNS) <= set(names):
                if twice := [name for name in (*COLUMNS, "parameters") if names.count(name) > 1]:
                    raise InputError(f"{path} has two columns named {twice[0]}")
                return number, delimiter, names
    raise InputError(f"{path} has no header with the columns {', '.join(COLUMNS)}")


def parsed(cells: dict[str, str], delimiter: str) -> Record:
    if empty := [column for column in COLUMNS if not cells.get(column)]:
        raise ValueError(f"it has no {empty[0]}")
    parameters = cells.get("parameters", "")
    return {
        "agent": " ".join(cells["agent"].split()),
        "game": atari.resolve(cells["game"]).game,
        "seed": whole(cells["seed"]),
        "frames": whole(cells["frames"]),
        "score": decimal(cells["score"], delimiter),
        "parameters": math.nan if parameters.lower() in ("", "-", "na", "n/a", "nan") else whole(parameters),
    }


def whole(text: str) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}([.\s'’]\d{3})+", text):  # no whole number has three decimals
        text = re.sub(r"\D", "", text)
    if (number := flags.whole_number(text)) < 0:
        raise ValueError(f"{text} is below 0")
    return number


def decimal(text: str, delimiter: str) -> float:
    """Where commas do not part the cells, they may be decimal marks."""
    digits = re.sub(r"[\s'’]", "", text).replace("−", "-")
    doubtful = {";": r"-?[1-9]\d{0,2}[.,]\d{3}", "\t": r"-?[1-9]\d{0,2},\d{3}"}
    if delimiter in doubtful and re.fullmatch(doubtful[delimiter], digits):
        raise ValueError(f"the score {text} may mark thousands or decimals: write it with no mark, or with 2 decimals")
    if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", digits):
        digits = digits.replace(",", "")
    elif re.fullmatch(r"-?(\d+|\d{1,3}(\.\d{3})+),\d+", digits):
        digits = digits.replace(".", "").replace(",", ".")
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", digits):
        raise ValueError(f"the score {text!r} is not a number")
    return float(digits)


def read_cleanrl(folder: Path, budgets: Collection[int]) -> runs.Run:
    """Its score at a budget is the mean of the training games in the 10% before it."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator  # slow to import

    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    named = re.fullmatch(r"(.+?)__(.+)__(\d+)__\d+", folder.resolve().name)
    if not named or "charts/episodic_return" not in events.Tags()["scalars"]:
        raise InputError(f"{folder} has no config.json, and is no <game>__<name>__<seed>__<time> with CleanRL's scores")
    logged = events.Scalars("charts/episodic_return")
    games = [
        {"frames": game.step * atari.FRAME_SKIP, "seconds": game.wall_time - logged[0].wall_time, "return": game.value}
        for game in logged
    ]
    traits = cleanrl_flags(events)
    reached = max(game["frames"] for game in games)
    asked = int(traits.get("total_timesteps", 0)) * atari.FRAME_SKIP
    end = asked if 0.95 * asked <= reached <= asked else reached  # its last game ends a little before the run does
    game, name, seed = atari.resolve(named[1]).game, f"{named[2]} (outside)", int(named[3])
    run = runs.Run(str(folder), name, game, seed, end, RULES, traits, runs.curve(games, end, end))
    for frames in sorted({end, *(budget for budget in budgets if budget < end)}):
        if late := [played["return"] for played in late_games(games, frames)]:
            run.rows.append({"budget": frames, "frames": frames, "score": runs.mean(late), "episodes": len(late)})
    return run


def cleanrl_flags(events: Any) -> dict[str, str]:
    """CleanRL logs them as a Markdown table."""
    tag = "hyperparameters/text_summary"
    if tag not in events.Tags()["tensors"]:
        return {}
    table = events.Tensors(tag)[0].tensor_proto.string_val[0].decode()
    return dict(re.findall(r"(?m)^\|(\w+)\|(.*)\|$", table))
