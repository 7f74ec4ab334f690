"""Questions about a planned cluster, each answered by the same search on changed hosts or a changed goal."""

import bisect
import dataclasses
import math

import numpy as np

from protorail_jax.planner.consolidation import failover, rules, search
from protorail_jax.planner.consolidation.cluster import Cluster, HostTable
from protorail_jax.planner.consolidation.layout import Layout
from protorail_jax.planner.consolidation.search import Stage

MOST_NEW_VMS = 5000


def ample(cluster: Cluster, kind: HostTable) -> int:
    """A number of hosts like the one in `kind` that is more than a plan could need."""
    goal, one = cluster.goal, dataclasses.replace(cluster, hosts=kind)
    by_cpu = cluster.usage.cores.sum(axis=0).max() / (kind.capacity[0] * goal.hot_threshold)
    by_limits = one.bulk(cluster.need).clip(max=1).sum(axis=0).max()
    by_group = max(map(len, cluster.apart_groups.values()), default=1)
    large = (cluster.vms.vcpus > kind.cpus[0] / 2).sum()
    return math.ceil(2 * (1 + goal.growth) * max(by_cpu, by_limits) + by_group + large + goal.spare_hosts + 1)


def _new_hosts(cluster: Cluster, kind: HostTable) -> HostTable:
    hosts, prefix = kind.take(np.zeros(ample(cluster, kind), int)), f"{cluster.name}-new".removeprefix("-")
    names = np.array([f"{prefix}-{index + 1:02d}" for index in range(len(hosts.name))], object)
    return hosts._replace(name=names, usable=np.ones(len(names), bool), stays=np.zeros(len(names), bool))


def on_new_hosts(cluster: Cluster, kind: HostTable) -> Cluster:
    """The same VMs, not yet placed nor tied to hosts, with ample hosts like the one in `kind`."""
    vms = cluster.vms._replace(
        host=np.full_like(cluster.vms.host, -1),
        vcpus=cluster.vms.vcpus * cluster.vms.runs,
        allowed_hosts=np.full(len(cluster.vms.host), None),
    )
    return dataclasses.replace(cluster, hosts=_new_hosts(cluster, kind._replace(cost=np.ones(1))), vms=vms)


def _needed(cluster: Cluster, host: np.ndarray, stage: Stage) -> np.ndarray | None:
    """[H] the hosts to keep; None if no placement was found that meets the goal."""
    if rules.fault(cluster):
        return None
    layout = Layout(cluster, search.search(cluster, host, stage).host)
    return None if rules.broken(layout) or layout.risk() > cluster.goal.risk else search.kept(layout)


def largest_host(cluster: Cluster) -> HostTable:
    return cluster.hosts.take(np.lexsort((cluster.hosts.memory_gb, cluster.hosts.capacity))[-1:])


def hosts_of_a_kind(cluster: Cluster, kind: HostTable) -> int | None:
    """How many hosts like the one in `kind` would do for all VMs. Each has the agents of today's largest."""
    largest = largest_host(cluster)
    kind = kind._replace(
        own_cores=largest.own_cores, own_memory_gb=np.maximum(kind.own_memory_gb, largest.own_memory_gb)
    )
    fresh = on_new_hosts(cluster, kind)
    keep = _needed(fresh, fresh.vms.host, Stage.FREEING)
    return None if keep is None else int(keep.sum())


def with_growth(layout: Layout, growth: float) -> tuple[int, int] | None:
    """The hosts needed in all, and how many of them must be bought, each like the largest."""
    cluster = dataclasses.replace(layout.cluster, goal=layout.cluster.goal._replace(growth=growth))
    own = cluster.hosts._replace(stays=np.zeros_like(cluster.hosts.stays))
    dear = largest_host(cluster)._replace(cost=1000 * own.cost.max(keepdims=True))  # so that they come last
    hosts = HostTable._make(map(np.concatenate, zip(own, _new_hosts(cluster, dear), strict=True)))
    keep = _needed(dataclasses.replace(cluster, hosts=hosts), layout.host, Stage.RISK)
    return None if keep is None else (int(keep.sum()), int(keep[len(own.name) :].sum()))


def limit(layout: Layout, keep: np.ndarray) -> tuple[str, int]:
    """What stops a further host from being freed, and the hosts that would do with memory to spare."""
    cluster, count = layout.cluster, int(keep.sum())
    if cluster.hosts.stays[keep].all():
        return "unknown", count
    further = Layout(cluster, layout.host)
    search.one_round(further, Stage.FREEING)
    if further.moves:
        return "moves", count
    hosts = cluster.hosts._replace(usable=keep & cluster.hosts.usable)
    roomy = hosts._replace(memory_gb=np.full(len(keep), 1000 * (1 + cluster.vms.memory_gb.sum())))
    by_cpu = _needed(dataclasses.replace(cluster, hosts=roomy), layout.host, Stage.FREEING)
    if by_cpu is not None and (by_cpu.sum() < count or search.kept(layout) is None):
        return "memory", int(by_cpu.sum())
    reckless = dataclasses.replace(
        cluster, hosts=roomy, goal=cluster.goal._replace(risk=2.0, failover_risk=1.0)
    )
    fewer = Layout(reckless, layout.host)
    spared = (without_cpu := search.kept(fewer)) is not None and (by_cpu is None or without_cpu.sum() < count)
    search.one_round(fewer, Stage.FREEING)
    return "cpu" if fewer.moves or spared or layout.risk() > cluster.goal.risk else "rules", count


def room_for(layout: Layout, keep: np.ndarray, vcpus: float, memory_gb: float) -> int:
    """How many new VMs of this size the hosts `keep` take, within the goal and with no move."""
    cluster, hosts = layout.cluster, list[int]()
    need = cluster.need_of(np.array(memory_gb), np.array(memory_gb), np.zeros(()))
    can_run = keep & cluster.hosts.usable & (vcpus <= cluster.hosts.cpus)
    cores = cluster.unknown_share * vcpus * float(cluster.hosts.speed.max())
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
