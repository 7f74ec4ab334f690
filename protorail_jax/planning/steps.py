"""The moves, one VM at a time, with the load after each."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from protorail_jax.core.fleet import HOURS_PER_WEEK
from protorail_jax.planner.consolidation import failover, rules
from protorail_jax.planner.consolidation.cluster import Cluster
from protorail_jax.planner.consolidation.layout import Layout
from protorail_jax.planner.consolidation.usage import WINDOW_HOURS

MOST_STOPS = 6  # that are checked in a cluster
_COLUMNS = {"vm_id": str, "from_host": str, "to_host": str, "reason": str}
_FIGURES = {"peak_after": float, "risk_after": float, "hosts_freed": int}


class Steps(NamedTuple):
    """Those of one cluster."""

    table: pd.DataFrame
    safe_hours: list[int]  # of the week, in which no step left a host over the hot line; 0 is Monday 00:00


def _waits_for_resize(unresized: Layout, vm: int, target: int, peak: float) -> bool:
    """Makes a step at today's sizes. Whether that breaks a limit, or heats a host past its resized `peak`."""
    cluster = unresized.cluster
    unresized.shift(vm, target)
    too_large = cluster.vms.vcpus[vm] > cluster.hosts.cpus[target]
    hotter = unresized.load[target].max() > max(cluster.line[target], peak * (1 + 1e-4))
    return bool(too_large or hotter or unresized.overfull[target])


def _good_stops(cluster: Cluster, keep: np.ndarray, stops: Sequence[tuple[int, np.ndarray]]) -> Iterator[int]:
    """Of steps with their [V] hosts, some after which the failure rule holds without the emptied hosts."""
    for index in np.unique(np.linspace(0, len(stops) - 1, min(len(stops), MOST_STOPS)).round().astype(int)):
        step, host = stops[index]
        if failover.survives(layout := Layout(cluster, host), keep | layout.used):
            yield step


def steps_of(
    after: Layout, keep: np.ndarray, next_hour_of_week: int, unresized: Cluster | None = None
) -> Steps:
    """Replays the moves on today's load.

    Args:
        keep: [H] the hosts that are not freed.
        next_hour_of_week: that of the hour after the data.
        unresized: the cluster at today's sizes, if the plan is for others.
    """
    cluster, now = after.cluster, Layout(after.cluster, after.cluster.vms.host)
    seen, capacity = np.isfinite(cluster.usage.age), cluster.hosts.capacity
    line, names = cluster.goal.hot_threshold * capacity, [*cluster.hosts.name, ""]
    peaks, to_free = now.load.max(axis=1), now.used & ~keep & cluster.hosts.usable
    odds, was_hot, rows = cluster.usage.odds(peaks, line), np.zeros(WINDOW_HOURS, bool), []
    as_today, waits = unresized and Layout(unresized, cluster.vms.host), []
    stops: dict[
        int, tuple[int, np.ndarray]
    ] = {}  # by hosts freed: the first step within the risk, and its hosts
    needs_moves = now.risk() > cluster.goal.risk or rules.broken(now)
    for move in after.moves:
        vms = cluster.members[move.unit]
        tied = f"; moves as one of {len(vms)} VMs with affinity" * bool(
            len(vms) > 1 and (move.origin != move.target).all()
        )
        for vm, origin in zip(
            vms[move.origin != move.target], move.origin[move.origin != move.target], strict=True
        ):
            now.shift(vm, move.target)
            changed = [host for host in (origin, move.target) if host >= 0]
            peaks[changed] = now.load[changed].max(axis=1)
            odds[changed] = cluster.usage.odds(peaks[changed], line[changed])
            shares = (peaks / capacity[:, None])[now.used].max(axis=0)
            was_hot |= shares > cluster.goal.hot_threshold
            risk = odds[now.running > 0].sum() / max(np.count_nonzero(now.running), 1)
            figures = shares[seen].max(), risk, (to_free & ~now.used).sum()
            if as_today:
                waits.append(_waits_for_resize(as_today, vm, move.target, peaks[move.target].max()))
            rows.append(
                (cluster.vms.name[vm], names[origin], names[move.target], move.reason + tied, *figures)
            )
        now.where[move.unit], freed = move.target, int((to_free & ~now.used).sum())
        gains = freed not in stops and (freed or needs_moves)
        if gains and now.risk() <= cluster.goal.risk and not rules.broken(now):
            stops[freed] = len(rows), now.host.copy()
    hour_of_week = (next_hour_of_week + np.arange(-WINDOW_HOURS, 0)) % HOURS_PER_WEEK
    safe = np.setdiff1d(hour_of_week[seen], hour_of_week[seen & was_hot])
    table = pd.DataFrame(rows, columns=[*_COLUMNS, *_FIGURES]).astype(_COLUMNS | _FIGURES)
    table["cluster"] = cluster.name
    good = list(_good_stops(cluster, keep, list(stops.values())))
    table["good_stop"] = np.where(np.isin(np.arange(1, len(table) + 1), good), "yes", "no")
    if as_today:
        table["needs_resize"] = np.where(waits, "yes", "no")
    return Steps(table, safe.tolist())


def moves_table(steps: Sequence[Steps]) -> pd.DataFrame:
    """The rows of moves.csv. Steps and freed hosts count on from one cluster to the next."""
    tables, freed = [], 0
    for table, _ in steps:
        tables.append(table.assign(hosts_freed=table["hosts_freed"] + freed))
        freed += table["hosts_freed"].iloc[-1] if len(table) else 0
    table = pd.concat(tables, ignore_index=True).round(6)
    table.insert(0, "step", np.arange(1, len(table) + 1))
    return table


def no_moves() -> pd.DataFrame:
    return pd.DataFrame(columns=["step", *_COLUMNS, *_FIGURES, "cluster", "good_stop"])
