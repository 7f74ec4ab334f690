"""Questions about a cluster. Each answer is planned, by the same search on other hosts or another goal."""

import dataclasses
import math

import numpy as np

from protorail_jax.planner.consolidation import failover, keeping, rules, search
from protorail_jax.planner.consolidation.cluster import Cluster
from protorail_jax.planner.consolidation.layout import Layout
from protorail_jax.planner.consolidation.limits import MEMORY, MIB_PER_GIB
from protorail_jax.planner.consolidation.records import HostTable
from protorail_jax.planner.consolidation.search import Stage

MOST_RAISES = 3  # of a number of hosts that did not hold when it was planned
MEMORY_RAISES = np.array([0, 0.05, 0.15, 0.4, 1])  # on the least memory, likewise


def ample(cluster: Cluster, kind: HostTable) -> int:
    """A number of hosts like the one in `kind` that is more than a plan could need."""
    goal, one = cluster.goal, dataclasses.replace(cluster, hosts=kind)
    by_cpu = cluster.usage.cores.sum(axis=0).max() / (kind.capacity[0] * goal.hot_threshold)
    by_limits = one.bulk(one.need).clip(max=1).sum(axis=0).max()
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
    hosts = _new_hosts(cluster, kind._replace(cost=np.ones(1)))
    return dataclasses.replace(cluster, hosts=hosts, vms=vms, goal=cluster.goal._replace(frees=True))


def needed(cluster: Cluster) -> np.ndarray | None:
    """[H] the hosts that a plan keeps, with no limit on its moves; None if it falls short of the goal."""
    found, obstacle = search.unbounded(cluster)
    return None if obstacle else keeping.kept_within_goal(Layout(cluster, found.host), failover.MOST_LOSSES)


def largest_host(cluster: Cluster) -> HostTable:
    return cluster.hosts.take(np.lexsort((cluster.hosts.memory_gb, cluster.hosts.capacity))[-1:])


def hosts_of_a_kind(cluster: Cluster, kind: HostTable) -> int | None:
    """How many hosts like the one in `kind` would do for all VMs. Each has the agents of today's largest."""
    largest = largest_host(cluster)
    kind = kind._replace(
        own_cores=largest.own_cores, own_memory_gb=np.maximum(kind.own_memory_gb, largest.own_memory_gb)
    )
    fresh = on_new_hosts(cluster, kind)
    if (keep := needed(fresh)) is None:
        return None
    # With no host to spare, a search may miss a placement that it finds among many.
    for count in range(keep.sum(), len(keep)):
        if needed(dataclasses.replace(fresh, hosts=fresh.hosts.take(np.arange(count)))) is not None:
            return count
    return len(keep)


def _with_more_hosts(cluster: Cluster, more: HostTable) -> Cluster:
    hosts = HostTable._make(map(np.concatenate, zip(cluster.hosts, more, strict=True)))
    return dataclasses.replace(cluster, hosts=hosts)


def with_growth(cluster: Cluster, growth: float) -> tuple[int, int] | None:
    """The hosts that a plan with this growth keeps, and how many like the largest must be added for it."""
    cluster = cluster.with_goal(growth=growth)
    if not failover.too_few(cluster, cluster.hosts.usable) and (keep := needed(cluster)) is not None:
        return int(keep.sum()), 0
    more, own = _new_hosts(cluster, largest_host(cluster)), len(cluster.line)
    dear = more._replace(cost=np.full_like(more.cost, 1000 * cluster.hosts.cost.max()))  # so they come last
    ample = _with_more_hosts(cluster, dear).with_goal(frees=True)
    if rules.fault(ample):
        return None
    keep = keeping.kept_within_goal(Layout(ample, search.search(ample, ample.vms.host, Stage.RISK).host))
    if keep is None:
        return None
    for count in range(least := max(keep[own:].sum(), 1), least + MOST_RAISES):
        added = _with_more_hosts(cluster, more.take(np.arange(min(count, len(more.name)))))
        if (keep := needed(added)) is not None:
            return int(keep.sum()), count
    return None


def _memory_for(cluster: Cluster, hosts: int) -> float:
    """The GiB that each of so many hosts must have at the least."""
    goal, limits = cluster.goal, cluster.limits
    largest = cluster.hosts.memory_gb.argmax()
    size, own = cluster.hosts.memory_gb[largest], cluster.hosts.own_memory_gb[largest]
    usual, after_loss = (
        (each[largest, MEMORY] / MIB_PER_GIB + own) / size for each in (limits.limit, limits.after_failure)
    )
    total = cluster.need[:, np.array(limits.names) == limits.names[MEMORY]].sum(axis=0).max() / MIB_PER_GIB
    shares = min(hosts * usual, max(hosts - goal.spare_hosts, 1) * after_loss)
    return total * (1 + goal.growth) / shares + cluster.hosts.own_memory_gb.max()


def with_more_memory(cluster: Cluster, hosts: int) -> tuple[float, float]:
    """So many hosts, or else the fewest found, and the GiB that each host must have for a plan to do so."""
    least, tried = _memory_for(cluster, hosts), []
    for memory_gb in np.ceil(least * (1 + MEMORY_RAISES) - 0.01):
        keep = needed(cluster.with_hosts(memory_gb=np.maximum(cluster.hosts.memory_gb, memory_gb)))
        tried.append((np.inf if keep is None else int(keep.sum()), float(memory_gb)))
        if tried[-1][0] <= hosts:
            break
    return min(tried)


def limit(layout: Layout, keep: np.ndarray) -> tuple[str, tuple[float, float] | None]:
    """What stops a further host from being freed; and if that is memory, `with_more_memory`."""
    cluster, count = layout.cluster, int(keep.sum())
    if not cluster.goal.frees:
        return "goal", None
    if cluster.hosts.stays[keep].all():
        return "unknown", None
    further = Layout(cluster, layout.host)
    search.one_round(further, Stage.FREEING)
    if further.moves:
        return "moves", None
    plenty = np.full(len(keep), 1000 * (1 + cluster.vms.memory_gb.sum()))
    roomy = cluster.with_hosts(usable=keep & cluster.hosts.usable, memory_gb=plenty)
    by_cpu = keeping.kept_within_goal(Layout(roomy, search.search(roomy, layout.host).host))
    most = count - (keeping.kept(layout) is not None)
    if by_cpu is not None and by_cpu.sum() <= most:
        more = with_more_memory(cluster, int(by_cpu.sum()))
        return "memory", more if more[0] <= most else None
    fewer = Layout(roomy.with_goal(risk=2.0, failover_risk=1.0), layout.host)
    spared = (without_cpu := keeping.kept(fewer)) is not None and (
        by_cpu is None or without_cpu.sum() < count
    )
    search.one_round(fewer, Stage.FREEING)
    return "cpu" if fewer.moves or spared or layout.risk() > cluster.goal.risk else "rules", None
