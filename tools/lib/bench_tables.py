"""The benchmark's turns as tables."""

from typing import Any

import pandas as pd

SECTIONS = "peers", "heads", "options", "replay"
CHECKPOINT_SECONDS = 300  # the scripts' default


def spread(values: pd.Series, digits: int = 0) -> str:
    return f"{values.median():,.{digits}f} ({values.min():,.{digits}f} to {values.max():,.{digits}f})"


def summary(turns: list[dict[str, Any]]) -> pd.DataFrame:
    frame, rows = pd.DataFrame(turns).set_index("turn"), []
    first = frame.loc[frame["contender"] == turns[0]["contender"], "steps_per_second"]
    for name, own in frame.groupby("contender", sort=False):
        row = {"contender": name, "steps/s": spread(own["steps_per_second"])}
        row |= {"ratio to the first": spread(own["steps_per_second"] / first, 2)}
        row |= {"peak GB": f"{own['peak_memory'].max() / 1e9:.2f}"}
        row |= {"GPU GB": f"{own['gpu_memory'].max() / 1e9:.2f}"} if own["gpu_memory"].any() else {}
        for part in "emulator", "acting", "sampling", "update":
            if pd.notna(share := own.get(f"share_{part}", pd.Series(dtype=float)).median()):
                row[part] = f"{share:.0%}"
        rows.append(row)
    return pd.DataFrame(rows).fillna("-")


def head_table(turns: list[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(
        {"head alone, 18 actions": name, "update, ms": spread(own["update_ms"], 1), "kept for backward, MB": megabytes}
        for name, own in pd.DataFrame(turns).groupby("script", sort=False)
        for megabytes in [f"{own['saved_bytes'].max() / 1e6:.2f}"]
    )


def save_table(saves: dict[str, Any]) -> pd.DataFrame:
    seconds = pd.Series(saves["seconds"])
    row = {"new screens in a checkpoint": f"{saves['steps']:,}", "seconds to save": spread(seconds, 2)}
    return pd.DataFrame([row | {"% of the run's time": spread(100 * seconds / CHECKPOINT_SECONDS, 2)}])
