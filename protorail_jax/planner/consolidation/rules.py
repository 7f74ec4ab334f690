"""The hard rules: requests that no placement meets, and the moves that mend what is broken today."""

import math
from collections.abc import Iterator

import numpy as np

from protorail_jax.core.text import counted, listed, percent
from protorail_jax.planner.consolidation import moving
from protorail_jax.planner.consolidation.cluster import Cluster
from protorail_jax.planner.consolidation.layout import Layout
from protorail_jax.planner.consolidation.limits import MEMORY, MIB_PER_GIB, PARTS_PER_CORE, RESERVED_CPU


def _gib(mib: float) -> str:
    return f"{mib / MIB_PER_GIB:,.1f}".removesuffix(".0") + " GiB"


def _amount(cluster: Cluster, limit: int, amount: float) -> str:
    """Of one of the R hard limits."""
    name = cluster.limits.names[limit]
    return f"{f'{amount / PARTS_PER_CORE:,.1f} cores' if name == RESERVED_CPU else _gib(amount)} of {name}"


def _headroom_remedy(cluster: Cluster, needed: float, hosts: np.ndarray) -> str:
    if cluster.limits.by_use:
        return ""
    needed_gb = needed / MIB_PER_GIB + cluster.hosts.own_memory_gb[hosts].sum()
    headroom = math.floor(100 * (1 - needed_gb / cluster.hosts.memory_gb[hosts].sum())) / 100
    return f", or set --memory_headroom={headroom:g} or less" + ", which overcommits memory" * (headroom < 0)


def _group_faults(cluster: Cluster) -> Iterator[str]:
    vms, hosts, pinned = cluster.vms, cluster.hosts, cluster.pinned
    for vm in np.flatnonzero(pinned & cluster.runs[cluster.unit_of] & ~hosts.usable[vms.host]):
        yield (
            f"{vms.name[vm]!r} is not movable, but its host {hosts.name[vms.host[vm]]!r} is out of service. "
            "Make it movable, or put the host back in service."
        )
    for members in cluster.members:
        if len(set(vms.host[fixed := members[pinned[members]]])) > 1:
            yield (
                f"Affinity {listed(vms.affinity[fixed[0]])} ties {listed(vms.name[fixed])} together, but "
                f"they are on different hosts and not movable. Make them movable, or take them out of the "
                f"group."
            )
    for name, group in cluster.apart_groups.items():
        members = np.array(group)
        units = cluster.unit_of[members]
        if len(tied := members[units == np.bincount(units).argmax()]) > 1:
            yield (
                f"Anti-affinity {name!r} keeps {listed(vms.name[tied])} apart, but affinity "
                f"{listed(vms.affinity[tied[0]])} ties them together. Take them out of one of the groups."
            )
        fixed = members[~cluster.movable[units]]
        homes = cluster.allowed[cluster.unit_of[fixed]]
        if len(stuck := fixed[homes[:, homes.sum(axis=0).argmax()]]) > 1:
            yield (
                f"Anti-affinity {name!r} keeps {listed(vms.name[stuck])} apart, but they are held on one "
                f"host by VMs that are not movable. Make one movable, or take it out of the group."
            )
        if len(members) > hosts.usable.sum():
            yield (
                f"Anti-affinity {name!r} needs a host for each of {listed(vms.name[members])}, but there "
                f"are only {hosts.usable.sum()} in service. Add "
                f"{counted(len(members) - hosts.usable.sum(), 'host')}, or split the group."
            )


def _unit_fault(cluster: Cluster, unit: int) -> str:
    """Why a unit fits no host, even an empty one."""
    hosts, members, need = cluster.hosts, cluster.members[unit], cluster.need[unit]
    who = cluster.names(unit) + ", tied by affinity," * (len(members) > 1)
    which = "the largest host open to it" if cluster.movable[unit] else "the host that it may not leave"
    own = np.isin(np.arange(len(hosts.name)), cluster.vms.host[members[cluster.pinned[members]]])
    if not (open := hosts.usable & cluster.permitted[unit] & (own | cluster.movable[unit])).any():
        where = "no host in service" if cluster.movable[unit] else f"not {which}"
        return f"{who} fits no host: its allowed_hosts name {where}. Name more hosts."
    if not cluster.allowed[unit].any():
        return (
            f"{who} fits no host: it has {cluster.vms.vcpus[members].max():g} vCPUs, and {which} has "
            f"{hosts.cpus[open].max():g} threads. Shrink it, add a larger host, or give the hosts' "
            "threads_per_core."
        )
    largest = np.argmax(cluster.limit[:, MEMORY] * cluster.allowed[unit], keepdims=True)
    room = cluster.limit[largest[0]]
    limit = int(np.argmax(need > room))
    remedy = _headroom_remedy(cluster, need[MEMORY], largest) * (limit == MEMORY)
    return (
        f"{who} fits no host: it needs {_amount(cluster, limit, need[limit])}, and {which} takes "
        f"{_amount(cluster, limit, room[limit])}. Shrink it, add a larger host{remedy}."
    )


def lack_in_all(cluster: Cluster) -> str | None:
    """A sentence, if the VMs together need more than the hosts in service take."""
    hosts, needed = cluster.hosts, cluster.need.sum(axis=0)
    if not (needed > (room := cluster.limit[hosts.usable].sum(axis=0))).any():
        return None
    limit = int(np.argmax(needed > room))
    more = counted(math.ceil(cluster.bulk(needed - room).max()), "host")
    headroom = f" with {percent(max(cluster.goal.memory_headroom, 0))} kept free" * (limit == MEMORY)
    remedy = _headroom_remedy(cluster, needed[MEMORY], hosts.usable) * (limit == MEMORY)
    return (
        f"The VMs need {_amount(cluster, limit, needed[limit])}, and the hosts in service take "
        f"{_amount(cluster, limit, room[limit])}{headroom}. The largest VMs are "
        f"{listed(cluster.vms.name[np.argsort(-cluster.vm_need[:, limit])[:3]])}. Add at least {more} of "
        f"{hosts.memory_gb.max():,.0f} GiB{remedy}."
    )


def fault(cluster: Cluster) -> str | None:
    """Why no placement can meet the request, if that is plain. A cluster that is only too full has none."""
    if not cluster.hosts.usable.any() and cluster.vms.runs.any():
        return f"No host is in service, so none can take {listed(cluster.vms.name)}. Put one back."
    if text := next(_group_faults(cluster), None):
        return text
    fits_alone = cluster.allowed & (cluster.need[:, None] <= cluster.limit).all(axis=2)
    for unit in np.flatnonzero(~fits_alone.any(axis=1)).tolist():
        return _unit_fault(cluster, unit)
    return None if (cluster.vms.host >= 0).any() else lack_in_all(cluster)


def misplaced(layout: Layout) -> dict[int, str]:
    """The units that break a rule where they are, or are nowhere, with the reason to move each."""
    cluster, found = layout.cluster, {}
    largest_first = np.argsort(-cluster.size, kind="stable")
    for unit in largest_first[layout.where[largest_first] < 0]:
        members = cluster.members[unit]
        started = (layout.host[members] >= 0).any()
        groups = ", ".join(sorted({name for vm in members for name in cluster.vms.affinity[vm]}))
        found[unit] = f"Unites affinity group {groups}" if started else "Has no host yet"
    for group, host in np.argwhere(layout.groups > 1):
        units = layout.movable_on(host)
        for unit in sorted(units[(cluster.groups[units] == group).any(axis=1)], key=cluster.size.__getitem__):
            found[unit] = f"Separates anti-affinity group {list(cluster.apart_groups)[group]}"
    for unit in largest_first[~cluster.allowed[largest_first, layout.where[largest_first]]]:
        if (host := layout.where[unit]) >= 0:
            name = cluster.hosts.name[host]
            if not cluster.hosts.usable[host]:
                found[unit] = f"Empties {name}, which is out of service"
            elif not cluster.permitted[unit, host]:
                found[unit] = f"Is not allowed on {name}"
            else:
                found[unit] = f"Has more vCPUs than {name} has threads"
    return found


def broken(layout: Layout) -> bool:
    return bool(misplaced(layout)) or bool(layout.overfull.any())


def _settle(layout: Layout, unit: int, open: np.ndarray, reason: str) -> None:
    """Opens a host only if the unit fits no open one."""
    cluster, host = layout.cluster, layout.where[unit]
    if host >= 0 and cluster.allowed[unit, host] and not layout.obstacles(unit)[1][host]:
        return  # its rival has left
    fits, homes = layout.fits(unit), layout.host[cluster.members[unit]]
    already = np.bincount(homes[homes >= 0], minlength=len(fits)) * fits
    if already.any():
        layout.move(unit, int(already.argmax()), reason)
    elif not moving.send(layout, unit, open | layout.used & cluster.hosts.usable, reason):
        if fits.any():
            layout.move(unit, int(np.argmax(np.where(fits, cluster.worth, -np.inf))), reason)
        else:
            moving.rehouse(layout, unit, cluster.hosts.usable, reason)


def _unload(layout: Layout, host: int, open: np.ndarray) -> None:
    cluster, before = layout.cluster, len(layout.moves)
    limit = cluster.limits.names[np.argmax(layout.free[host] < 0)]
    reason = f"Brings the {limit} of {cluster.hosts.name[host]} within its limit"
    for hosts in (open, cluster.hosts.usable):
        moving.shed(layout, host, -layout.free[host], hosts, reason)
    units = layout.movable_on(host)
    for unit in units[np.argsort(cluster.need[units, MEMORY], kind="stable")]:
        if cluster.need[unit, layout.free[host] < 0].any():
            moving.rehouse(layout, unit, cluster.hosts.usable, reason)
    while layout.left < 0 and len(layout.moves) > before:
        layout.undo(len(layout.moves) - 1)


def repair(layout: Layout, open: np.ndarray) -> None:
    """One pass over what is broken, within the layout's moves."""
    for unit, reason in misplaced(layout).items():
        before = len(layout.moves)
        _settle(layout, unit, open, reason)
        if layout.left < 0:
            layout.undo(before)
    for host in np.flatnonzero(layout.overfull & layout.cluster.hosts.usable).tolist():
        _unload(layout, host, open)
