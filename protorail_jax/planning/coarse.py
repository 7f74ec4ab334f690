"""The allowance for history that holds only long means, which hide the peaks that make a host hot."""

import numpy as np

from protorail_jax.core.fleet import HOURS_PER_WEEK
from protorail_jax.core.notices import Notice
from protorail_jax.planner.consolidation.usage import WINDOW_HOURS
from protorail_jax.telemetry.hourly import Hourly
from protorail_jax.telemetry.samples import FINE_MINUTES

# A mean's minutes, and the least factor on it that did for every public trace (experiments/hidden_peaks.py).
ALLOWANCE = {FINE_MINUTES: 1.0, 30: 1.15, 120: 1.3, 1440: 1.75}
_MOST_COARSE = 0.1  # of an hour's VMs, for that hour to count as fine


def allow_for_means(hourly: Hourly, notices: list[Notice]) -> list[Notice]:
    """Raises the hours of long means, in place. Gives the `notices` with one that says so.

    A week of fine samples shows the peaks of every weekday, so the older means are then no longer a cause.
    """
    if (minutes := hourly.measures.get("mean_minutes")) is None:
        return notices
    factor = np.interp(np.log(minutes.clip(1), dtype=float), np.log([*ALLOWANCE]), [*ALLOWANCE.values()])
    hourly.measures["cpu_peak"] *= np.where(hourly.live, factor, 1).astype(np.float32)
    factor, live = factor[:, -WINDOW_HOURS:], hourly.live[:, -WINDOW_HOURS:]
    coarse = live & (factor > 1)
    others = [notice for notice in notices if notice.cause != "coarse_samples"]
    if not coarse.any():  # any long means lie before the weeks that the plan reads
        return others if (minutes > FINE_MINUTES).any() else notices
    fine_hours = int((coarse.sum(axis=0) < _MOST_COARSE * live.sum(axis=0)).sum())
    least, most = (f"{each - 1:.0%}" for each in (factor[coarse].min(), factor[coarse].max()))
    text = (
        f"{coarse.sum() / live.sum():.0%} of the VM-hours have only long averages, which hide peaks. "
        f"They count {least if least == most else f'{least} to {most}'} higher, as public traces needed."
    )
    if fine_hours >= HOURS_PER_WEEK or others == notices:
        return [*others, Notice(text)]
    text += (
        f" A safe plan needs a week of samples of {FINE_MINUTES} minutes or less, and {fine_hours} hours "
        "have them. Run `protorail collect` daily, or export finer samples."
    )
    return [*others, Notice(text, "coarse_samples")]
