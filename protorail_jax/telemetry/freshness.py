"""Whether the end of the data can stand for the present."""

import time

import numpy as np

from protorail_jax.core.fleet import HOURS_PER_DAY
from protorail_jax.core.notices import Notice
from protorail_jax.core.text import counted
from protorail_jax.telemetry.hourly import Hourly
from protorail_jax.telemetry.samples import UNKNOWN
from protorail_jax.telemetry.trace import Trace

STALE_HOURS = 3 * HOURS_PER_DAY
_FEW_VMS = 0.1  # of those that usually have a row


def staleness(trace: Trace, most_hours: int = STALE_HOURS) -> list[Notice]:
    """A notice if the data ended over `most_hours` ago, or ends in the future. Synthetic data has no age."""
    end = trace.timestamps(trace.fleet.live.shape[1])
    age_hours = (np.datetime64(int(time.time()), "s") - end) / np.timedelta64(1, "h")
    if trace.synthetic or -1 <= age_hours <= most_hours:
        return []
    if age_hours < 0:
        text = f"it ends at {end}Z, which is in the future. Check the clocks and --timezone."
    else:
        age = (
            (int(age_hours), "hour") if age_hours < STALE_HOURS else (int(age_hours // HOURS_PER_DAY), "day")
        )
        text = f"it ends at {end}Z, {counted(*age)} ago. Export it again."
    return [Notice(f"Stale data: {text}", "stale_data")]


def drop_stray_rows(hourly: Hourly) -> list[Notice]:
    """Removes, in place, a few rows that lie after the fleet's last hour and would pass for the present."""
    rows = hourly.live.sum(axis=0)
    later = rows[::-1].cumsum()[::-1] - rows

    def is_stray(last: int) -> bool:
        """Few rows; or up to a day of a few VMs, so late that the fleet would count as gone."""
        tail, usual = rows[last + 1 :], rows[: last + 1][-HOURS_PER_DAY:].max()
        thin = tail.max() <= _FEW_VMS * usual and np.count_nonzero(tail) <= HOURS_PER_DAY
        return bool(later[last] <= rows[last] / 2 or (thin and len(tail) >= HOURS_PER_DAY))

    before_gaps = np.flatnonzero((rows[:-1] > 0) & (rows[1:] == 0) & (later[:-1] > 0)).tolist()
    ends = list(filter(is_stray, before_gaps))
    if not len(ends):
        return []
    end = int(ends[0]) + 1
    hour, vm = np.argwhere(hourly.live[:, end:].T)[-1]
    last, stray = (np.datetime64(int(hourly.first_hour + each), "h") for each in (end - 1, end + hour))
    text = (
        f"Stray rows: the fleet's data ends at {last}:00Z, but {hourly.vm_ids[vm]!r} has a row at "
        f"{stray}:00Z. Left out: {counted(later[end - 1], 'VM-hour')}. Correct the time, or give --until."
    )
    hourly.measures["cpu_peak"][:, end:] = UNKNOWN
    hourly.trim()
    return [Notice(text, "stale_data")]
