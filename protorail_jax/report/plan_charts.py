"""The drawings of a plan's page, as the paths of SVG elements that stretch to any width."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from protorail_jax.core.fleet import hour_of_week
from protorail_jax.core.text import counted, hours_of_week

HEIGHT = 100  # of each drawing, in its own units
MOST_SHARE = 1.25  # of a host's capacity, at the top of its drawing
_SHORT_NAME, _SHORT_TIMES = 12, 60  # letters


def labels(names: Sequence[str]) -> list[str]:
    """Long names without the whole words that all of them start or end with, so that they still differ."""
    if len(names) < 2 or max(map(len, names)) <= _SHORT_NAME:
        return list(names)
    words = [re.findall(r"[\W_]*[^\W_]+|[\W_]+", name) for name in names]
    most = min(map(len, words)) - 1
    start = next((at for at in range(most) if len({each[at] for each in words}) > 1), most)
    end = next((at for at in range(most - start) if len({each[-1 - at] for each in words}) > 1), most - start)
    return ["…" * bool(start) + "".join(each[start : len(each) - end]) + "…" * bool(end) for each in words]


def _steps(heights: np.ndarray) -> str:
    """A filled path with a step of width 1 for each of the `heights`, which are shares of the drawing's."""
    rises = -np.diff(np.round(HEIGHT * heights.clip(0, 1)).astype(int), prepend=0, append=0)
    turns = np.flatnonzero(rises)
    return f"M0 {HEIGHT}" + "".join(map("h{}v{}".format, np.diff(turns, prepend=0), rises[turns])) + "z"


def _load(shares: np.ndarray, times: pd.DatetimeIndex, hot_threshold: float) -> dict[str, str]:
    hot = shares > hot_threshold
    when = f"Never hot; busiest on {times[shares.argmax()]:%a %d %b, %H:%M}"
    if hot.any():
        pattern = hours_of_week(np.unique(hour_of_week(times[hot].tz_localize(None).to_numpy())).tolist())
        when = f"Hot in {counted(hot.sum(), 'hour')}, the last on {times[hot][-1]:%a %d %b, %H:%M}"
        if hot.sum() > 1 and len(pattern) < _SHORT_TIMES:
            when += f": {pattern}"
    return {"all": _steps(shares / MOST_SHARE), "hot": _steps(hot * shares / MOST_SHARE), "when": when}


def loads(load: pd.DataFrame, hot_threshold: float) -> dict[str, Any]:
    """From the rows of load.csv: the `hours` drawn, their `first` and `last` day, and each host's paths."""
    times = pd.date_range(load["timestamp"].min(), load["timestamp"].max(), freq="h")
    grids = {
        when: load.pivot(index="host", columns="timestamp", values=when).reindex(columns=times).fillna(0)
        for when in ("before", "after")
    }
    mondays = np.flatnonzero((times.day_of_week == 0) & (times.hour == 0))
    return {
        "hours": len(times),
        "first": f"{times[0]:%a %d %b}",
        "last": f"{times[-1]:%a %d %b %Y}",
        "mondays": "".join(f"M{hour} 0v{HEIGHT}" for hour in mondays),
        "line": HEIGHT * (1 - hot_threshold / MOST_SHARE),
        **{
            when: {
                host: _load(row, times, hot_threshold)
                for host, row in zip(grid.index, grid.to_numpy(), strict=True)
            }
            for when, grid in grids.items()
        },
    }


def progress(moves: pd.DataFrame, risk_today: float, freed_before: int, budget: float) -> dict[str, Any]:
    """A cluster's risk and freed hosts, from today to its last step. `moves` has its rows of moves.csv."""
    freed = np.append(0, moves["hosts_freed"] - freed_before)
    risks = np.append(risk_today, moves["risk_after"])
    most_risk = max(risks.max(), 1.25 * budget)
    stops = np.flatnonzero(moves["good_stop"] == "yes") + 1
    return {
        "width": len(risks),
        "risk": _steps(risks / most_risk),
        "over": _steps((risks > budget) * risks / most_risk),
        "most_risk": most_risk,
        "budget": HEIGHT * (1 - budget / most_risk),
        "freed": _steps(freed / max(freed.max(), 1)),
        "most_freed": int(freed.max()),
        "stops": "".join(f"M{stop + 0.5} 0v{HEIGHT}" for stop in stops),
    }
