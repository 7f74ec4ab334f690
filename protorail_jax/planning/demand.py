"""What each VM counts as, and what it needs of a host."""

import numpy as np
import pandas as pd

from protorail_jax.core import names as spelling
from protorail_jax.core.fleet import HOURS_PER_DAY
from protorail_jax.planner.consolidation.usage import WINDOW_HOURS, window
from protorail_jax.telemetry.trace import Trace

LEAST_UNKNOWN_SHARE = 0.5  # of its vCPUs, that a VM without a history to go by is taken to use
CAUTIOUS = ("silent", "short_history", "new")
NO_ROOM = ("stopped", "template", "placeholder")


def bases(trace: Trace, vms: pd.DataFrame, end: int, reserve_stopped: bool) -> pd.Series:
    """By VM, what it counts as before the hour `end`: its "history", or one of CAUTIOUS or NO_ROOM."""
    rows = vms["row"].to_numpy()
    live, busy = window(trace.fleet.live, rows, end), window(trace.fleet.cpu, rows, end).any(axis=1)
    recent, hours = live[:, -HOURS_PER_DAY:].any(axis=1), live.sum(axis=1)
    off = vms["stopped"] | vms["role"].isin(NO_ROOM)
    cases = {
        "template": (vms["role"] == "template") & ~(recent & busy),
        "history": off & busy,
        "new": off & reserve_stopped | ~off & (rows < 0) & (vms["host"] == ""),
        "placeholder": vms["role"] == "placeholder",
        "stopped": off,
        "silent": ~recent,
        "short_history": hours < HOURS_PER_DAY,
    }
    return pd.Series(np.select(list(cases.values()), list(cases), "history"), vms.index)


def unknown_share(trace: Trace, vms: pd.DataFrame, basis: pd.Series, end: int) -> float:
    """The cautious figure: half of a VM's vCPUs, or what the known VMs used in their busiest hour."""
    rows = vms["row"][basis == "history"].to_numpy()
    cpu, vcpus = (window(series, rows, end) for series in (trace.fleet.cpu, trace.fleet.vcpus))
    sizes = vcpus.sum(axis=0)
    usual = sizes >= sizes.max(initial=0) / 2  # an hour with a few VMs says nothing of the fleet
    busiest = ((cpu * vcpus).sum(axis=0) / sizes.clip(1e-6))[usual].max()
    return float(np.ceil(100 * max(LEAST_UNKNOWN_SHARE, busiest) - 1e-3) / 100)


def least_shares(
    trace: Trace, vms: pd.DataFrame, basis: pd.Series, end: int, unknown: float, borrows: np.ndarray
) -> np.ndarray:
    """[V] A VM with under a day of history also counts for at least the most that it used.

    One that [V] `borrows` the hours of others counts only for at least its own mean.
    """
    rows = vms["row"].to_numpy()
    cpu, hours = window(trace.fleet.cpu, rows, end), window(trace.fleet.live, rows, end).sum(axis=1)
    cautious = basis.isin(CAUTIOUS).to_numpy() * np.maximum(
        unknown, (hours < HOURS_PER_DAY) * cpu.max(axis=1)
    )
    return np.where(borrows, cpu.sum(axis=1) / hours.clip(1), cautious)


def speeds_of(trace: Trace, hosts: pd.DataFrame) -> pd.Series:
    """By host, the speed that a share measured on it is of."""
    speeds = hosts["relative_speed"]
    # Usage in MHz became shares of one speed, whatever the host.
    return (speeds * trace.core_mhz / hosts["core_mhz"]).fillna(speeds) if trace.core_mhz else speeds


def measured_speeds(
    trace: Trace, vms: pd.DataFrame, hosts: pd.DataFrame, end: int, hours: int = WINDOW_HOURS
) -> np.ndarray:
    """[V, hours] the speed of the host on which each hour before `end` was measured.

    Where the telemetry names no host of the table, that is today's. For a VM with none, it is the fastest.
    """
    speeds = speeds_of(trace, hosts)
    today = vms["host"].map(speeds).fillna(speeds.max()).to_numpy(np.float32)[:, None]
    if trace.measured_on is None or speeds.nunique() == 1:
        return np.broadcast_to(today, (len(vms), hours))
    named = pd.Series(trace.host_names).map(spelling.matched(trace.host_names, hosts.index)).map(speeds)
    then = np.array([np.nan, *named], np.float32)[
        window(trace.measured_on + 1, vms["row"].to_numpy(), end, hours)
    ]
    return np.where(np.isnan(then), today, then)
