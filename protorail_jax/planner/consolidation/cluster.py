"""One cluster as the search sees it: VMs, hosts, the goal, and what follows from them."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from protorail_jax.core.text import listed
from protorail_jax.planner import cost
from protorail_jax.planner.consolidation.usage import TUNING, Usage

MIB_PER_GIB = 1024
MEMORY = 0  # the first of the R hard limits
LIMIT_NAMES = ("memory", "memory in use or reserved", "reserved CPU")


class Vms(NamedTuple):
    """[V] each."""

    name: np.ndarray
    vcpus: np.ndarray
    memory_gb: np.ndarray
    held_gb: np.ndarray  # the most that it was seen to use, or its reservation if that is more
    reserved_cores: np.ndarray
    host: np.ndarray  # today's; -1 for none
    runs: np.ndarray  # false for a VM that takes no room, such as a template
    movable: np.ndarray
    anti_affinity: np.ndarray  # a tuple of group names for each
    affinity: np.ndarray
    allowed_hosts: np.ndarray  # a tuple of host names for each, or None for any host


class HostTable(NamedTuple):
    """[H] each. Cores, here and in the VMs' use, are those of a host of speed 1."""

    name: np.ndarray
    cpus: np.ndarray  # its threads, and so the most vCPUs that one VM may have
    speed: np.ndarray
    capacity: np.ndarray  # cores, with what second threads add
    reservable: np.ndarray  # cores, without them
    memory_gb: np.ndarray
    usable: np.ndarray  # in service
    stays: np.ndarray  # is not to be freed, since more may be on it than is known
    cost: np.ndarray  # of keeping it; 1 where costs are not known
    own_memory_gb: np.ndarray  # that the host itself and its agents take
    own_cores: np.ndarray  # [H, N, W] likewise

    def take(self, rows: np.ndarray) -> "HostTable":
        return HostTable._make(field[rows] for field in self)


class Goal(NamedTuple):
    risk: float
    hot_threshold: float
    memory_headroom: float
    spare_hosts: int
    failover_risk: float
    growth: float = 0.0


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
    """Hard limits are in whole MiB and thousandths of a core, so that a fit is exact."""

    name: str
    vms: Vms
    hosts: HostTable
    goal: Goal
    usage: Usage
    unknown_share: float  # of its vCPUs, that a new VM is taken to use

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
    def limits_in_force(self) -> np.ndarray:
        """[R] indices into LIMIT_NAMES. Memory in use can pass a host's only where it is overcommitted."""
        return np.flatnonzero([True, self.goal.memory_headroom < 0, bool(self.vms.reserved_cores.any())])

    def _amounts(self, memory_gb: np.ndarray, held_gb: np.ndarray, cores: np.ndarray) -> np.ndarray:
        amounts = np.stack([MIB_PER_GIB * memory_gb, MIB_PER_GIB * held_gb, 1000 * cores], axis=-1)
        return amounts[..., self.limits_in_force]

    def need_of(self, memory_gb: np.ndarray, held_gb: np.ndarray, reserved_cores: np.ndarray) -> np.ndarray:
        """[..., R] what VMs of these sizes take of the hard limits."""
        return np.ceil(self._amounts(memory_gb, held_gb, reserved_cores) - 1e-3).astype(np.int64)

    def _limit(self, headroom: float) -> np.ndarray:
        hosts = self.hosts
        offered, physical = (hosts.memory_gb * share - hosts.own_memory_gb for share in (1 - headroom, 1))
        return (self._amounts(offered, physical, hosts.reservable) + 1e-6).astype(np.int64).clip(0)

    @cached_property
    def vm_need(self) -> np.ndarray:
        """[V, R]"""
        vms = self.vms
        return self.need_of(vms.memory_gb, vms.held_gb, vms.reserved_cores) * vms.runs[:, None]

    @cached_property
    def need(self) -> np.ndarray:
        """[U, R]"""
        return self.by_unit(self.vm_need)

    @cached_property
    def limit(self) -> np.ndarray:
        """[H, R]"""
        return self._limit(self.goal.memory_headroom)

    @cached_property
    def limit_after_failure(self) -> np.ndarray:
        """[H, R] with the headroom in use."""
        return self._limit(min(self.goal.memory_headroom, 0))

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
    def worth(self) -> np.ndarray:
        """[H] capacity for its cost, with CPU and memory each counted by how much of it the VMs need."""
        cpu = self.line / max(self.pooled_peaks.max(), 1e-6)
        memory = self.limit[:, MEMORY] / max(self.need[:, MEMORY].sum(), 1e-6)
        return np.round(np.log(1 / (1 / cpu + 1 / memory.clip(1e-9)) / self.hosts.cost.clip(1e-6)), 2)

    def names(self, unit: int) -> str:
        return listed(self.vms.name[self.members[unit]])
