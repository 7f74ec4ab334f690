"""Which hosts a placement must keep: those in use, and spares for the failure rule."""

from collections.abc import Iterator

import numpy as np

from protorail_jax.planner.consolidation import failover, rules
from protorail_jax.planner.consolidation.cluster import Cluster
from protorail_jax.planner.consolidation.layout import Layout

AIM = 0.8  # of each budget, for a placement that is changed, so that tomorrow's data does not undo it
SPARE_KINDS = 4  # that are tried, where hosts differ in cost


def closed(cluster: Cluster, open: np.ndarray, merit: np.ndarray | None = None) -> np.ndarray:
    """The other hosts in service, by falling [H] `merit`, which is their worth unless given."""
    hosts = np.flatnonzero(cluster.hosts.usable & ~open)
    return hosts[np.argsort(-(cluster.worth if merit is None else merit)[hosts], kind="stable")]


def few_of_a_kind(cluster: Cluster, hosts: np.ndarray, most: int) -> list[int]:
    """The first `most` of each kind among `hosts`."""
    kinds = cluster.kind[hosts]
    return [host for at, host in enumerate(hosts.tolist()) if (kinds[:at] == kinds[at]).sum() < most]


def could_do(cluster: Cluster, open: np.ndarray) -> bool:
    """Whether these hosts would meet the goal if they were one large host."""
    if not open.any() or failover.too_few(cluster, open):
        return False
    line = cluster.line[open].sum(keepdims=True)
    return bool(cluster.usage.odds(cluster.pooled_peaks[None], line)[0] <= cluster.goal.risk)


def _given(cluster: Cluster) -> np.ndarray:
    """[H] kept whatever is on them."""
    return cluster.hosts.usable & (cluster.hosts.stays | (not cluster.goal.frees))


def enough(cluster: Cluster, used: np.ndarray) -> np.ndarray:
    """[H] the hosts in use, and as many more as would be needed even if they were one large host."""
    open = used & cluster.hosts.usable | _given(cluster)
    for host in closed(cluster, open):
        if could_do(cluster, open):
            break
        open[host] = True
    return open


def _orders_of_spares(cluster: Cluster, keep: np.ndarray) -> Iterator[np.ndarray]:
    yield closed(cluster, keep)
    if cluster.is_priced:  # a cheap spare may do, and so may one large one for two small ones
        yield closed(cluster, keep, np.log(cluster.strength).round(2))
        cheapest = closed(cluster, keep, -cluster.hosts.cost)
        for first in few_of_a_kind(cluster, cheapest, 1)[:SPARE_KINDS]:
            yield np.append(first, cheapest[cheapest != first])


def kept(layout: Layout, most_losses: int = failover.FEW_LOSSES, aim: float = 1.0) -> np.ndarray | None:
    """[H] the hosts in use and the cheapest spares found. None if all hosts are too few.

    Args:
        most_losses: the sets of lost hosts to try.
        aim: the share of the failover's budget to keep to.
    """
    cluster, least, best = layout.cluster, np.inf, None
    if failover.survives(layout, needed := layout.used | _given(cluster), most_losses, aim):
        return needed
    for order in _orders_of_spares(cluster, needed):
        keep = needed.copy()
        for host in order:
            keep[host] = True
            if (price := cluster.hosts.cost[keep].sum()) >= least:
                break
            if failover.survives(layout, keep, most_losses, aim):
                least, best = price, keep
                break
    return best


def kept_within_goal(layout: Layout, most_losses: int = failover.FEW_LOSSES) -> np.ndarray | None:
    """As `kept`, and None too if a rule is broken or the risk is over the budget."""
    return (
        None
        if rules.broken(layout) or layout.risk() > layout.cluster.goal.risk
        else kept(layout, most_losses)
    )


def price_of(cluster: Cluster, keep: np.ndarray | None) -> float:
    """Of the hosts in service among the [H] `keep`; infinite for None."""
    return np.inf if keep is None else float(cluster.hosts.cost[keep & cluster.hosts.usable].sum())
