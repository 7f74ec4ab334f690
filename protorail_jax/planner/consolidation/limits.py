"""The hard limits of hosts, and what VMs take of them: memory, by size or by use, and reserved CPU.

By use, each past day is a limit of its own, so peaks that fell on different days do not add up. On a day to
come, a VM holds what it did on such a day. It may instead hold what it did on any other, or all of its size,
independently of the other VMs. Chernoff's bound turns that into needs that add up, log E[exp(θ × held)] / θ:
while the needs on a host leave a reserve free, its odds of running out are at most exp(−θ × reserve). A small
VM so counts near its history, and one that could fill the reserve counts near its size.
"""

from typing import NamedTuple

import numpy as np

from protorail_jax.planner.consolidation.records import Goal, HostTable, MemoryUse, Vms

MIB_PER_GIB, PARTS_PER_CORE = 1024, 1000
MEMORY = 0  # the first of the R hard limits
RESERVED_CPU = "reserved CPU"
RESERVE = 0.1  # of the RAM of the cluster's smallest host
DRIFT = 0.02  # of a host's RAM, that moves leave free, so that tomorrow's data does not undo them
SURPRISE = 0.01  # odds that a VM takes all of its size on a day
SHUFFLED = 0.2  # odds that it behaves as on some other day


class Limits(NamedTuple):
    """In whole MiB and thousandths of a core, so that a fit is exact."""

    names: tuple[str, ...]  # [R]
    vm_need: np.ndarray  # [V, R]
    limit: np.ndarray  # [H, R] up to which moves fill a host
    tolerance: np.ndarray  # [H, R] by which a host may have drifted past that
    after_failure: np.ndarray  # [H, R] with the headroom in use
    by_use: bool

    def of_new_vm(self, memory_gb: float) -> np.ndarray:
        """[R] it has no history and no reservation."""
        return (np.array(self.names) != RESERVED_CPU) * _rounded_up(MIB_PER_GIB * np.array(memory_gb))


class _Part(NamedTuple):
    """Limits that share their name and each host's room. In GiB, or in cores."""

    name: str
    need: np.ndarray  # [V, any]
    limit: np.ndarray  # [H]
    after_failure: np.ndarray  # [H]
    tolerance: np.ndarray | float = 0.0


def _rounded_up(amounts: np.ndarray) -> np.ndarray:
    return np.ceil(amounts - 1e-3).astype(np.int64)


def _joined(parts: list[_Part], vms: Vms, hosts: HostTable, by_use: bool) -> Limits:
    if vms.reserved_cores.any():
        parts = [*parts, _Part(RESERVED_CPU, vms.reserved_cores[:, None], hosts.reservable, hosts.reservable)]
    each = [part for part in parts for _ in range(part.need.shape[1])]
    scale = np.array([PARTS_PER_CORE if part.name == RESERVED_CPU else MIB_PER_GIB for part in each])

    def room(field: str) -> np.ndarray:
        amounts = np.stack([getattr(part, field) * np.ones(len(hosts.name)) for part in each], axis=1)
        return (scale * amounts + 1e-6).astype(np.int64).clip(0)

    need = _rounded_up(scale * np.hstack([part.need for part in parts])) * vms.runs[:, None]
    names = tuple(part.name for part in each)
    return Limits(names, need, room("limit"), room("tolerance"), room("after_failure"), by_use)


def _by_size(vms: Vms, hosts: HostTable, headroom: float) -> Limits:
    offered, physical = (hosts.memory_gb * share - hosts.own_memory_gb for share in (1 - headroom, 1))
    parts = [_Part("memory", vms.memory_gb[:, None], offered, np.maximum(offered, physical))]
    if headroom < 0:  # only then can the memory in use pass a host's
        parts.append(_Part("memory in use or reserved", vms.held_gb[:, None], physical, physical))
    return _joined(parts, vms, hosts, by_use=False)


def daily_needs(held_gb: np.ndarray, size_gb: np.ndarray, reserve_gb: float, risk: float) -> np.ndarray:
    """[V, D] GiB, from what each VM held up to its size.

    Args:
        held_gb: [V, D] what each VM held on D past days.
        size_gb: [V] what it may take.
        reserve_gb: what the needs will leave free on each host.
        risk: the odds that a host runs out on a day.
    """
    theta = -np.log(risk) / reserve_gb
    as_then = np.exp(theta * (held_gb - size_gb[:, None]).clip(max=0))
    mixed = (1 - SHUFFLED - SURPRISE) * as_then + SHUFFLED * as_then.mean(axis=1, keepdims=True) + SURPRISE
    return np.maximum(size_gb[:, None] + np.log(mixed) / theta, np.minimum(held_gb, size_gb[:, None]))


def _by_use(vms: Vms, hosts: HostTable, headroom: float, risk: float, use: MemoryUse) -> Limits:
    reserve, drift = RESERVE * hosts.memory_gb.min(), DRIFT * hosts.memory_gb
    physical = hosts.memory_gb - hosts.own_memory_gb
    offered = physical - np.maximum(headroom * hosts.memory_gb, reserve) - drift

    def part(name: str, held_gb: np.ndarray, more_gb: np.ndarray | float) -> _Part:
        needs = daily_needs(held_gb, vms.memory_gb, reserve, risk)
        # The mean comes first, to stand for all days where the search ranks VMs or hosts by memory.
        needs = np.hstack([needs.mean(axis=1, keepdims=True), needs])
        return _Part(name, needs, offered + more_gb, physical - reserve + more_gb, drift)

    if hosts.tier_gb.any() and (use.in_ram_gb < use.held_gb).any():
        parts = [part("memory in use", use.held_gb, hosts.tier_gb), part("active memory", use.in_ram_gb, 0)]
    else:
        parts = [part("memory in use", use.held_gb, 0)]
    return _joined(parts, vms, hosts, by_use=True)


def _strain(limits: Limits) -> tuple[bool, float]:
    """Whether a VM fits no host, and the share of all hosts' memory that the VMs take."""
    memory = np.array(limits.names) != RESERVED_CPU
    too_large = (limits.vm_need > limits.limit.max(axis=0)).any()
    return bool(too_large), (limits.vm_need.sum(axis=0) / limits.after_failure.sum(axis=0).clip(1))[
        memory
    ].max()


def limits_of(vms: Vms, hosts: HostTable, goal: Goal, use: MemoryUse | None) -> Limits:
    """By use if the goal asks for it and that leaves more room. By size, no host can run out at all."""
    by_size = _by_size(vms, hosts, goal.memory_headroom)
    if use is None or goal.memory_risk is None:
        return by_size
    return min(by_size, _by_use(vms, hosts, goal.memory_headroom, goal.memory_risk, use), key=_strain)
