"""What the telemetry says of each VM's memory, and whether hosts would have had enough."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from protorail_jax.core.fleet import HOURS_PER_DAY
from protorail_jax.core.notices import Notice
from protorail_jax.planner.consolidation.cluster import Cluster
from protorail_jax.planner.consolidation.records import MemoryUse
from protorail_jax.planner.consolidation.usage import WINDOW_HOURS, window
from protorail_jax.telemetry.trace import Trace

LEAST_DAYS = 6  # with a measured use, below which a VM counts at its size
ACTIVE_SHARE = 0.5  # of the RAM, that active memory may fill where a tier or swap holds the rest


def _sizes_then(trace: Trace, vms: pd.DataFrame, end: int, hours: int) -> np.ndarray:
    sizes = window(trace.fleet.memory_gb, vms["row"].to_numpy(), end, hours)
    return np.where(sizes > 0, sizes, vms["memory_gb"].to_numpy()[:, None])


def measured_gb(
    trace: Trace, shares: np.ndarray, vms: pd.DataFrame, end: int, hours: int = WINDOW_HOURS
) -> np.ndarray:
    """[V, hours] GiB before the hour `end`, from the trace's [any, T] `shares`; 0 where unknown."""
    return window(shares, vms["row"].to_numpy(), end, hours) * _sizes_then(trace, vms, end, hours)


def hourly_gb(
    trace: Trace, shares: np.ndarray, vms: pd.DataFrame, end: int, hours: int = WINDOW_HOURS
) -> np.ndarray:
    """As `measured_gb`, for today's sizes.

    As with CPU, a VM that was shrunk keeps what it used, up to its new size. An enlarged one keeps its share.
    """
    size = vms["memory_gb"].to_numpy()[:, None]
    largest = np.maximum(_sizes_then(trace, vms, end, hours), size)
    return np.minimum(window(shares, vms["row"].to_numpy(), end, hours) * largest, size)


def held_gb(trace: Trace, vms: pd.DataFrame, in_doubt: np.ndarray, end: int) -> np.ndarray:
    """[V] the memory that cannot be overcommitted: the most that a VM used, or else its reservation.

    Where others have a measured use, a VM that has none, or is [V] `in_doubt`, holds all of its size.
    """
    used = np.minimum(measured_gb(trace, trace.fleet.mem, vms, end).max(axis=1), vms["memory_gb"])
    unmeasured = trace.fleet.mem.any() & ((used == 0) | in_doubt)
    return np.maximum(np.where(unmeasured, vms["memory_gb"], used), vms["reserved_memory_gb"].to_numpy())


def _daily_gb(hourly: np.ndarray, vms: pd.DataFrame, in_doubt: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The [V] guaranteed GiB, and the [V, D] GiB of each day, which are never less.

    A VM is guaranteed its usual day's peak, or its reservation if that is more. What it touched on one day,
    it still holds on the next. On a day with no figure, it holds the most that it ever did.
    """
    peaks, size = (
        hourly.reshape(-1, WINDOW_HOURS // HOURS_PER_DAY, HOURS_PER_DAY).max(axis=2),
        vms["memory_gb"].to_numpy(),
    )
    known = ((peaks > 0).sum(axis=1) >= LEAST_DAYS) & ~in_doubt
    peaks = peaks[:, min((peaks > 0).any(axis=0).argmax(), peaks.shape[1] - 2) :]
    peaks = np.where(peaks > 0, peaks, peaks.max(axis=1, keepdims=True))
    guaranteed = np.where(known, np.maximum(np.median(peaks, axis=1), vms["reserved_memory_gb"]), size)
    return guaranteed, np.maximum(np.maximum(peaks[:, 1:], peaks[:, :-1]), guaranteed[:, None])


def _held_and_in_ram(trace: Trace, vms: pd.DataFrame, end: int) -> tuple[np.ndarray, np.ndarray]:
    """[V, W] GiB each. A VM whose only figure is its active memory holds all of its size."""
    held = hourly_gb(trace, trace.fleet.mem, vms, end)
    if trace.mem_active is None:
        return held, held
    active = hourly_gb(trace, trace.mem_active, vms, end)
    held = np.where((held == 0) & (active > 0), vms["memory_gb"].to_numpy()[:, None], held)
    return held, np.where(active > 0, np.minimum(active / ACTIVE_SHARE, held), held)


def use_of(trace: Trace, vms: pd.DataFrame, in_doubt: np.ndarray, end: int) -> MemoryUse | None:
    """None if every VM would count at its size."""
    use = MemoryUse(*(_daily_gb(each, vms, in_doubt)[1] for each in _held_and_in_ram(trace, vms, end)))
    return use if (use.in_ram_gb < vms["memory_gb"].to_numpy()[:, None]).any() else None


def guaranteed_gb(trace: Trace, vms: pd.DataFrame, has_tier: np.ndarray, end: int) -> np.ndarray:
    """[V] of RAM, for VMs whose hosts have a tier or swap where [V] `has_tier`."""
    held, in_ram = _held_and_in_ram(trace, vms, end)
    return _daily_gb(np.where(has_tier[:, None], in_ram, held), vms, np.zeros(len(vms), bool))[0]


def facts_of(trace: Trace, vms: pd.DataFrame, cluster: Cluster, end: int) -> dict[str, Any]:
    """Of a cluster's `vms`: what they have, and the most that they used together, where that is measured."""
    used = measured_gb(trace, trace.fleet.mem, vms, end)
    return {
        "by_use": cluster.limits.by_use,
        "provisioned_gb": float(cluster.vms.memory_gb.sum()),
        "peak_used_gb": float(used.sum(axis=0).max()) if used.any() else None,
        "vms_unmeasured": int((~used.any(axis=1) & cluster.vms.runs).sum()),
    }


def notices_of(trace: Trace, clusters: Sequence[Cluster]) -> Iterator[Notice]:
    """For a plan that was asked to go by use."""
    if not any(cluster.limits.by_use for cluster in clusters):
        if trace.mem_active is not None and not trace.fleet.mem.any():
            cause = "active memory counts only on hosts with a memory_tier_gb"
        elif all(cluster.memory_use is None for cluster in clusters):
            cause = f"no VM has {LEAST_DAYS} days of mem_peak below its size"
        else:
            cause = "by use there would be no more room"
        yield Notice(f"Memory is planned by size, since {cause}.")
        return
    yield Notice(
        "Memory is planned by use. That is safe only if mem_peak is what each guest holds of its host, and "
        "the platform lets memory be overcommitted. Reserve each VM's guaranteed_gb of sizes.csv."
    )
    if trace.mem_active is None and any(cluster.hosts.tier_gb.any() for cluster in clusters):
        yield Notice("memory_tier_gb is not used, since the telemetry has no mem_active.")


def held_for_a_day(trace: Trace, vms: pd.DataFrame, end: int, hours: int) -> np.ndarray:
    """[V, hours] GiB before the hour `end`, if what a VM touches comes back only a day later."""
    hourly = measured_gb(trace, trace.fleet.mem, vms, end, hours + HOURS_PER_DAY - 1)
    return sliding_window_view(hourly, HOURS_PER_DAY, axis=1).max(axis=2)
