"""Telemetry on an hourly grid, as arrays."""

from typing import Any, NamedTuple

import numpy as np

HOURS_PER_DAY = 24
HOURS_PER_WEEK = 168
_A_MONDAY = np.datetime64("1970-01-05T00", "h")


class Fleet(NamedTuple):
    """The sizes and usage of V VMs over T hours, as arrays.

    Every [V, T] value is 0 where the VM is not live or the value is unknown. An optional column that the data
    lacks may be a read-only `np.broadcast_to` view, which takes no memory.
    """

    cpu: np.ndarray  # [V, T] float32, the hour's peak as a share of the vCPUs, clipped to [0, 1]
    live: np.ndarray  # [V, T] bool, the hour has a row
    vcpus: np.ndarray  # [V, T] float32
    memory_gb: np.ndarray  # [V, T] float32, provisioned
    mem: np.ndarray  # [V, T] float32, peak share of the provisioned memory, clipped to [0, 1]
    net_kbps: np.ndarray  # [V, T] float32
    service: np.ndarray  # [V] int32, index into Trace.services; -1 for none
    cluster: np.ndarray  # [V] int32, index into Trace.clusters; 0 when the data names none
    first_hour_of_week: Any  # [] int32, of hour 0; Monday 00:00 UTC is 0
    # [V, T, N] float32 NumPy array, as `cpu` for each of the hour's N slots; its maximum is `cpu`. None at a
    # step of 60 minutes. A large one lies in a temporary file: `select` a cluster before computing on it.
    fine_cpu: Any = None

    @property
    def slots_an_hour(self) -> int:
        return 1 if self.fine_cpu is None else self.fine_cpu.shape[2]

    @property
    def samples(self) -> np.ndarray:
        """[V, T, N] the finest use that is known."""
        return self.cpu[..., None] if self.fine_cpu is None else self.fine_cpu

    def before(self, hour: int) -> "Fleet":
        """The fleet cut to hours 0 to `hour` - 1."""
        return Fleet._make(field[:, :hour] if np.ndim(field) >= 2 else field for field in self)

    def select(self, vms: np.ndarray) -> "Fleet":
        """The VMs at these indices."""
        return Fleet._make(field[vms] if np.ndim(field) else field for field in self)

    def hours_seen(self, hours: np.ndarray) -> np.ndarray:
        """[T, V] how many hours each VM was live before each of the [T] `hours`."""
        return np.pad(np.cumsum(self.live, axis=1, dtype=np.int32), ((0, 0), (1, 0)))[:, hours].T

    def observed_hours(self) -> np.ndarray:
        """Indices of the hours that have any row. The others count toward nothing."""
        return np.flatnonzero(np.asarray(self.live).any(axis=0))

    def without_gaps(self, hours: np.ndarray) -> tuple["Fleet", np.ndarray]:
        """The fleet with each gap in its data shortened by whole days, and where `hours` lie in that.

        A window of history then reaches back over an outage, and its hours keep their time of day.
        Only the original fleet tells the day of the week.
        """
        observed, kept = self.observed_hours(), np.ones(self.live.shape[1], bool)
        empty_days = (np.diff(observed) - 1) // HOURS_PER_DAY
        if not empty_days.any():
            return self, hours
        for last, days in zip(observed[:-1][empty_days > 0], empty_days[empty_days > 0], strict=True):
            kept[last + 1 : last + 1 + days * HOURS_PER_DAY] = False
        closed = Fleet._make(field[:, kept] if np.ndim(field) >= 2 else field for field in self)
        return closed, np.searchsorted(np.flatnonzero(kept), hours)


def hour_of_week(moment: np.datetime64) -> np.int32:
    """From 0, which is Monday 00:00 UTC, to 167."""
    return np.int32((moment.astype("datetime64[h]") - _A_MONDAY).astype(np.int64) % HOURS_PER_WEEK)


def last_live(live: np.ndarray) -> np.ndarray:
    """[V] each VM's last hour with a row, from [V, T] `live`."""
    return live.shape[1] - 1 - live[:, ::-1].argmax(axis=1)
