"""A placement that is being changed, with its hosts' running totals and the moves so far."""

from typing import NamedTuple

import numpy as np

from protorail_jax.planner.consolidation.cluster import Cluster
from protorail_jax.planner.consolidation.usage import totals

_MOST_LOG = 300.0  # a cost times a lift stays finite


class Move(NamedTuple):
    unit: int
    origin: np.ndarray  # the hosts of its VMs before
    target: int
    reason: str


def group_members(cluster: Cluster, host: np.ndarray) -> np.ndarray:
    """[G + 1, H] the VMs of each anti-affinity group on each host, with VMs at [V] `host`. Row G is 0."""
    members = np.zeros((len(cluster.apart_groups) + 1, len(cluster.line)), np.int32)
    np.add.at(members, (cluster.vm_groups[host >= 0], host[host >= 0, None]), 1)
    members[-1] = 0
    return members


class Layout:
    """`most` bounds the migrations."""

    def __init__(self, cluster: Cluster, host: np.ndarray, most: float = np.inf) -> None:
        hosts = len(cluster.line)
        self.cluster, self.host, self.left = cluster, host.copy(), most
        self.moves: list[Move] = []
        self.where = np.where(  # [U] -1 if a unit's VMs are not all on one host
            cluster.by_unit(host, np.minimum) == cluster.by_unit(host, np.maximum),
            cluster.by_unit(host, np.minimum),
            -1,
        )
        self.vms = np.bincount(host[host >= 0], minlength=hosts)
        self.running = np.bincount(host[(host >= 0) & cluster.vms.runs], minlength=hosts)
        self.free = cluster.limit - totals(cluster.vm_need, host, hosts)  # [H, R]
        self.groups = group_members(cluster, host)
        self.load = totals(cluster.usage.cores, host, hosts) + cluster.hosts.own_cores  # [H, N, W]
        self._log_cost = cluster.empty_log_cost + totals(cluster.pressure, host, hosts)
        self.cost = np.exp(self._log_cost.clip(max=_MOST_LOG))  # [H, K]
        self._odds = np.full(hosts, np.nan)  # NaN where it is out of date

    @property
    def used(self) -> np.ndarray:
        """[H] has a VM, if only one that is off."""
        return self.vms > 0

    @property
    def past_limits(self) -> np.ndarray:
        """[H, R]"""
        return self.free < -self.cluster.limits.tolerance

    @property
    def overfull(self) -> np.ndarray:
        """[H] is past a hard limit."""
        return np.asarray(self.past_limits.any(axis=1))

    def units_on(self, host: int) -> np.ndarray:
        return np.flatnonzero(self.where == host)

    def movable_on(self, host: int) -> np.ndarray:
        return np.flatnonzero((self.where == host) & self.cluster.movable)

    def shift(self, vm: int, target: int) -> None:
        """Moves one VM, off the record. Only `move` keeps `where` and `moves` up to date."""
        cluster = self.cluster
        for host, sign in ((self.host[vm], -1), (target, 1)):
            if host >= 0:
                self.vms[host] += sign
                self.running[host] += sign * cluster.vms.runs[vm]
                self.free[host] -= sign * cluster.vm_need[vm]
                self.groups[cluster.vm_groups[vm], host] += sign
                self.groups[-1, host] = 0
                self.load[host] += sign * cluster.usage.cores[vm]
                self._log_cost[host] += sign * cluster.pressure[vm]
                self.cost[host] = np.exp(np.minimum(self._log_cost[host], _MOST_LOG))
                self._odds[host] = np.nan
        self.host[vm] = target

    def _shift_unit(self, unit: int, targets: np.ndarray) -> None:
        for vm, target in zip(self.cluster.members[unit], targets, strict=True):
            self.shift(vm, target)
        self.where[unit] = targets[0] if (targets == targets[0]).all() else -1

    def _migrations(self, move: Move) -> int:
        has_host = self.cluster.vms.host[self.cluster.members[move.unit]] >= 0
        return int((has_host & (move.origin != move.target)).sum())

    def move(self, unit: int, target: int, reason: str) -> None:
        move = Move(int(unit), self.host[self.cluster.members[unit]], int(target), reason)
        self.moves.append(move)
        self.left -= self._migrations(move)
        self._shift_unit(unit, np.full(len(move.origin), target))

    def undo(self, kept: int = 0) -> None:
        """Takes back all but the first `kept` moves."""
        while len(self.moves) > kept:
            move = self.moves.pop()
            self.left += self._migrations(move)
            self._shift_unit(move.unit, move.origin)

    def has_rival(self, units: np.ndarray) -> np.ndarray:
        """[C, H] the host has a VM of an anti-affinity group of the unit, be it the unit's own."""
        return self.groups[self.cluster.groups[units]].any(axis=1)

    def obstacles(self, unit: int) -> tuple[np.ndarray, np.ndarray]:
        """The [H, R] room that each host lacks for a unit, and [H] whether it has a rival of that unit."""
        cluster = self.cluster
        lacking, rivals = cluster.need[unit] - self.free, self.groups[cluster.groups[unit]].sum(axis=0)
        for vm in cluster.members[unit]:
            if (host := self.host[vm]) >= 0:
                lacking[host] -= cluster.vm_need[vm]
                rivals[host] -= (cluster.vm_groups[vm] < len(cluster.apart_groups)).sum()
        return lacking, rivals > 0

    def fits(self, unit: int) -> np.ndarray:
        """[H] the other hosts that could take a unit now."""
        lacking, rivals = self.obstacles(unit)
        fits = self.cluster.allowed[unit] & (lacking <= 0).all(axis=1) & ~rivals
        return fits & (np.arange(len(fits)) != self.where[unit])

    def cheapest(self, unit: int, among: np.ndarray) -> int:
        """The host of `among` whose cost the unit raises least. A VM that is off joins the most VMs."""
        rise = self.cost @ (self.cluster.lift[unit] - 1) if self.cluster.runs[unit] else -self.running
        return int(np.argmin(np.where(among, rise, np.inf)))

    def odds(self) -> np.ndarray:
        """[H] each host's estimated share of hot hours."""
        if (stale := np.isnan(self._odds) & (self.running > 0)).any():
            peaks = self.load[stale].max(axis=1)
            self._odds[stale] = self.cluster.usage.odds(peaks, self.cluster.line[stale])
        return np.where(self.running > 0, self._odds, 0)

    def avoidable(self) -> np.ndarray:
        """[H] the odds, less those of a unit that has a host to itself and would be hot on any."""
        cluster, odds = self.cluster, self.odds()
        for unit in np.flatnonzero(cluster.hot_alone):
            own = cluster.vms.runs[cluster.members[unit]].sum()
            if (host := self.where[unit]) >= 0 and self.running[host] == own:
                odds[host] = max(odds[host] - cluster.hot_alone[unit], 0)
        return odds

    def risk(self) -> float:
        """What is held to the budget: the mean over the hosts that run VMs."""
        return float(self.avoidable().sum() / max(np.count_nonzero(self.running), 1))
