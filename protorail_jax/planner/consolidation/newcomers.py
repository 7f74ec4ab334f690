"""New VMs in a planned cluster: how many fit with no migration, and on which hosts."""

import bisect
import dataclasses

import numpy as np

from protorail_jax.planner.consolidation import failover, keeping, search
from protorail_jax.planner.consolidation.cluster import Cluster
from protorail_jax.planner.consolidation.layout import Layout
from protorail_jax.planner.consolidation.records import MemoryUse, Vms
from protorail_jax.planner.consolidation.usage import Usage

MOST_NEW_VMS = 5000


def _with_new_vms(cluster: Cluster, count: int, vcpus: float, memory_gb: float) -> Cluster:
    """As if the inventory listed them with no host."""

    def longer(old: np.ndarray, value: object) -> np.ndarray:
        more = np.empty((count, *old.shape[1:]), old.dtype)
        more.fill(value)
        return np.concatenate([old, more])

    values = Vms("new", vcpus, memory_gb, memory_gb, 0, -1, True, True, (), (), None)  # type: ignore[arg-type]
    usage, use, (share, speed) = cluster.usage, cluster.memory_use, cluster.new_vm_use
    return dataclasses.replace(
        cluster,
        vms=Vms._make(map(longer, cluster.vms, values)),
        usage=Usage(
            longer(usage.cores, share * speed * vcpus),
            usage.age,
            longer(usage.coarse, share),
            longer(usage.live, True),
            longer(usage.vcpus, speed * vcpus),
        ),
        memory_use=use and MemoryUse._make(longer(each, memory_gb) for each in use),
    )


def _estimate(layout: Layout, keep: np.ndarray, vcpus: float, memory_gb: float) -> int:
    """A count from running totals, since planning each count would take too long."""
    cluster, hosts = layout.cluster, list[int]()
    need, cores = cluster.limits.of_new_vm(memory_gb), vcpus * float(np.prod(cluster.new_vm_use))
    can_run = keep & cluster.hosts.usable & (vcpus <= cluster.hosts.cpus)
    peaks, free, running = layout.load.max(axis=1) + cores, layout.free.copy(), layout.running > 0
    excused, odds = (layout.odds() - layout.avoidable()).sum(), layout.odds()
    with_one_more = cluster.usage.odds(peaks, cluster.line)
    while (fits := can_run & (free >= need).all(axis=1)).any() and len(hosts) < MOST_NEW_VMS:
        host = int(np.argmin(np.where(fits, with_one_more - odds, np.inf)))
        odds[host], running[host] = with_one_more[host], True
        if odds.sum() - excused > cluster.goal.risk * running.sum():
            break
        hosts.append(host)
        free[host] -= need
        peaks[host] += cores
        with_one_more[host] = cluster.usage.odds(peaks[[host]], cluster.line[[host]])[0]
    now = failover.Occupancy.of(layout)

    def too_many(count: int) -> bool:
        short = failover.short_in_all(cluster, keep, count * need).max() > 0
        return short or not failover.holds(
            now.with_new_vms(np.array(hosts[:count]), need, cores, can_run), keep
        )

    return bisect.bisect_left(range(1, len(hosts) + 1), True, key=too_many)


def hosts_for(layout: Layout, keep: np.ndarray, vcpus: float, memory_gb: float) -> np.ndarray:
    """The host of each new VM of this size that the [H] hosts `keep` take within the goal, with no move."""
    cluster = layout.cluster.starting_at(layout.host).with_goal(frees=False)
    cluster = cluster.with_hosts(usable=keep & cluster.hosts.usable)
    count, fewer = max(_estimate(layout, keep, vcpus, memory_gb), 1), 1
    while count > 0:
        fuller = _with_new_vms(cluster, count, vcpus, memory_gb)
        host = search.search(fuller, search.Found(fuller.vms.host, [], left=0)).host
        if keeping.kept_within_goal(Layout(fuller, host)) is not None:
            return host[len(layout.host) :]
        count, fewer = max(count - fewer, count // 2), 2 * fewer
    return np.zeros(0, int)
