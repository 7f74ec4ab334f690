"""One cluster as the search sees it: VMs, hosts, the goal, and what follows from them."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from protorail_jax.core.text import listed
from protorail_jax.planner import cost
from protorail_jax.planner.consolidation import limits
from protorail_jax.planner.consolidation.limits import MEMORY, Limits
from protorail_jax.planner.consolidation.records import Goal, HostTable, MemoryUse, Vms
from protorail_jax.planner.consolidation.usage import TUNING, Usage


def groups_of(labels: Sequence[tuple[str, ...]] | np.ndarray) -> dict[str, list[int]]:
    """The VMs of each group that has several."""
    groups: dict[str, list[int]] = {}
    for vm, names in enumerate(labels):
        for name in names:
            groups.setdefault(name, []).append(vm)
    return {name: vms for name, vms in sorted(groups.items()) if len(vms) > 1}


def _padded(rows: Sequence[Sequence[int]], filler: int) -> np.ndarray:
    table = np.full((len(rows), max(1, *map(len, rows))), filler)
    for index, row in enumerate(rows):
        table[index, : len(row)] = row
    return table


@dataclasses.dataclass(frozen=True, eq=False)
class Cluster:
    """Change one with `dataclasses.replace`; what follows from its fields is worked out once."""

    name: str
    vms: Vms
    hosts: HostTable
    goal: Goal
    usage: Usage
    new_vm_use: tuple[float, float]  # the share of its vCPUs that a new VM is taken to use, and at what speed
    memory_use: MemoryUse | None = None  # None if none was measured

    @cached_property
    def unit_of(self) -> np.ndarray:
        """[V]"""
        label = np.arange(len(self.vms.name))
        for vms in groups_of(self.vms.affinity).values():
            label[np.isin(label, label[vms])] = label[vms].min()
        return np.unique(label, return_inverse=True)[1]

    @cached_property
    def members(self) -> list[np.ndarray]:
        """The VMs of each unit."""
        return np.split(np.argsort(self.unit_of, kind="stable"), np.cumsum(np.bincount(self.unit_of))[:-1])

    def by_unit(self, values: np.ndarray, combine: np.ufunc = np.add) -> np.ndarray:
        """[U, ...] from [V, ...]."""
        if len(self.members) == len(values):
            return values
        order = np.argsort(self.unit_of, kind="stable")
        return combine.reduceat(values[order], np.flatnonzero(np.diff(self.unit_of[order], prepend=-1)))

    @cached_property
    def limits(self) -> Limits:
        return limits.limits_of(self.vms, self.hosts, self.goal, self.memory_use)

    @property
    def vm_need(self) -> np.ndarray:
        """[V, R]"""
        return self.limits.vm_need

    @cached_property
    def need(self) -> np.ndarray:
        """[U, R]"""
        return self.by_unit(self.vm_need)

    @property
    def limit(self) -> np.ndarray:
        """[H, R]"""
        return self.limits.limit

    @property
    def limit_after_failure(self) -> np.ndarray:
        """[H, R]"""
        return self.limits.after_failure

    def bulk(self, amounts: np.ndarray) -> np.ndarray:
        """[..., R] amounts as shares of the largest host."""
        return amounts / self.limit.max(axis=0).clip(1)

    @cached_property
    def full(self) -> np.ndarray:
        """[H] the cores of today's load at which a host would be full after the growth."""
        return self.hosts.capacity / (1 + self.goal.growth)

    @cached_property
    def line(self) -> np.ndarray:
        """[H] and at which it would be hot."""
        return self.full * self.goal.hot_threshold

    @cached_property
    def apart_groups(self) -> dict[str, list[int]]:
        return groups_of(self.vms.anti_affinity)

    @cached_property
    def vm_groups(self) -> np.ndarray:
        """[V, M] each VM's anti-affinity groups, by index. Rows are filled up with G, which is no group."""
        rows: list[list[int]] = [[] for _ in self.unit_of]
        for group, vms in enumerate(self.apart_groups.values()):
            for vm in vms:
                rows[vm].append(group)
        return _padded(rows, len(self.apart_groups))

    @cached_property
    def groups(self) -> np.ndarray:
        """[U, M] likewise."""
        no_group = len(self.apart_groups)
        return _padded([sorted(set(self.vm_groups[vms].flat) - {no_group}) for vms in self.members], no_group)

    @cached_property
    def runs(self) -> np.ndarray:
        """[U]"""
        return self.by_unit(self.vms.runs, np.logical_or)

    @cached_property
    def pinned(self) -> np.ndarray:
        """[V] may not leave its host."""
        return ~self.vms.movable & (self.vms.host >= 0)

    @cached_property
    def movable(self) -> np.ndarray:
        """[U]"""
        return ~self.by_unit(self.pinned, np.logical_or)

    @cached_property
    def weight(self) -> np.ndarray:
        """[U] the migrations that a unit's move takes. A VM with no host yet is only started."""
        return self.by_unit(1 * (self.vms.host >= 0))

    @cached_property
    def permitted(self) -> np.ndarray:
        """[U, H] by `allowed_hosts`."""
        names = self.hosts.name
        masks = {own: np.isin(names, names if own is None else own) for own in set(self.vms.allowed_hosts)}
        return self.by_unit(np.stack([masks[own] for own in self.vms.allowed_hosts]), np.logical_and)

    @cached_property
    def can_run(self) -> np.ndarray:
        """[U, H] the host is permitted and in service, and has as many threads as each VM has vCPUs."""
        large_enough = self.by_unit(self.vms.vcpus, np.maximum)[:, None] <= self.hosts.cpus
        return self.hosts.usable & self.permitted & large_enough

    @cached_property
    def allowed(self) -> np.ndarray:
        """[U, H] as `can_run`, and only its own host for an unmovable VM. One that is off may rest there."""
        elsewhere = self.vms.host[:, None] != np.arange(len(self.line))
        barred = self.by_unit(self.pinned[:, None] & elsewhere, np.logical_or)
        return (self.can_run | (~self.runs & ~self.movable)[:, None]) & ~barred

    @cached_property
    def cores(self) -> np.ndarray:
        """[U, N, W]"""
        return self.by_unit(self.usage.cores)

    @cached_property
    def peaks(self) -> np.ndarray:
        """[U, W]"""
        return self.cores.max(axis=1)

    @cached_property
    def highest(self) -> np.ndarray:
        """[U]"""
        return self.peaks.max(axis=1)

    @cached_property
    def theta(self) -> float:
        return float(cost.theta_of(self.line, TUNING))

    @cached_property
    def pressure(self) -> np.ndarray:
        """[V, K]"""
        return self.usage.pressure(self.theta)

    @cached_property
    def lift(self) -> np.ndarray:
        """[U, K] the factor by which a unit multiplies its host's cost."""
        return np.exp(self.by_unit(self.pressure).clip(max=200))

    @cached_property
    def empty_log_cost(self) -> np.ndarray:
        """[H, K]"""
        room = self.line[:, None] - self.usage.as_scenarios(self.hosts.own_cores)
        return np.asarray(cost.empty_log_cost(self.usage.weights(), self.theta, room))

    @cached_property
    def size(self) -> np.ndarray:
        """[U] roughly the share of a host that a unit takes, by CPU or by a hard limit."""
        pressure = np.log(self.lift)
        by_cpu = (pressure @ self.usage.weights() + pressure.max(axis=1)) / (2 * TUNING.sharpness)
        return np.maximum(by_cpu, self.bulk(self.need).max(axis=1))

    @cached_property
    def hot_alone(self) -> np.ndarray:
        """[U] a unit's odds alone on the largest host that it may use, if over the budget; else 0."""
        odds = self.usage.odds(self.peaks, (self.allowed * self.line).max(axis=1).clip(1e-3))
        return np.where(odds > self.goal.risk, odds, 0)

    @cached_property
    def pooled_peaks(self) -> np.ndarray:
        """[W] of all VMs together, none counting for more than a host."""
        return np.minimum(self.usage.cores, np.float32(self.line.max())).sum(axis=0).max(axis=0)

    @cached_property
    def strength(self) -> np.ndarray:
        """[H] capacity, with CPU and memory each counted by how much of it the VMs need."""
        cpu = self.line / max(self.pooled_peaks.max(), 1e-6)
        memory = self.limit[:, MEMORY] / max(self.need[:, MEMORY].sum(), 1e-6)
        return 1 / (1 / cpu + 1 / memory.clip(1e-9))

    @cached_property
    def worth(self) -> np.ndarray:
        """[H] the log of that for its cost, rounded so that hosts that are nearly alike tie."""
        return np.round(np.log(self.strength / self.hosts.cost.clip(1e-6)), 2)

    @cached_property
    def kind(self) -> np.ndarray:
        """[H] the same number for hosts of the same size and cost."""
        hosts = self.hosts
        sizes = np.stack(
            [hosts.cpus, hosts.capacity, (hosts.memory_gb + hosts.tier_gb).round(), hosts.cost], 1
        )
        return np.unique(sizes, axis=0, return_inverse=True)[1].ravel()

    @cached_property
    def must_keep(self) -> np.ndarray:
        """[H] in service, and may not be freed or has a VM that may not leave."""
        has_pinned = np.isin(np.arange(len(self.line)), self.vms.host[self.pinned])
        return self.hosts.usable & (self.hosts.stays | has_pinned)

    @property
    def is_priced(self) -> bool:
        return self.goal.frees and len(set(self.hosts.cost[self.hosts.usable])) > 1

    def with_hosts(self, **changes: np.ndarray) -> "Cluster":
        return dataclasses.replace(self, hosts=self.hosts._replace(**changes))

    def with_goal(self, **changes: Any) -> "Cluster":
        return dataclasses.replace(self, goal=self.goal._replace(**changes))

    def starting_at(self, host: np.ndarray) -> "Cluster":
        """With the VMs on the [V] `host` today."""
        return dataclasses.replace(self, vms=self.vms._replace(host=host))

    def names(self, unit: int) -> str:
        return listed(self.vms.name[self.members[unit]])
