"""What the kept hosts must have in all, however the VMs are placed: a lower bound, and sets worth trying."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from protorail_jax.planner.consolidation.cluster import Cluster

MOST_SETS = 20_000  # that are looked at
REACHES = (4, 2, 1)  # hosts of each kind more or fewer than now; the first that gives few enough sets is used


class Demand(NamedTuple):
    """The kept hosts must have `amount` in all, without the `lost` that have most."""

    supply: np.ndarray  # [H]
    amount: float
    lost: int


def _passed_in(cluster: Cluster, share: float) -> float:
    """The least cores that the pooled load passes in at most this share of the hours."""
    peaks = cluster.pooled_peaks[np.isfinite(cluster.usage.age)]
    return float(np.quantile(peaks, 1 - share, method="inverted_cdf")) if share < 1 else 0.0


def demands(cluster: Cluster) -> list[Demand]:
    goal, usable, names = cluster.goal, cluster.hosts.usable, np.array(cluster.limits.names)
    room, total = cluster.limit + cluster.limits.tolerance, cluster.need.sum(axis=0) * (1 + goal.growth)
    # In an hour in which all hosts together would be hot, at least one is.
    found = [Demand(cluster.line, _passed_in(cluster, goal.risk * usable.sum()), 0)]
    if goal.spare_hosts:
        found.append(Demand(cluster.full, _passed_in(cluster, goal.failover_risk), goal.spare_hosts))
    for name in dict.fromkeys(names):
        worst = np.argmax(np.where(names == name, total, -1))
        found.append(Demand(room[:, worst], total[worst], 0))
        found.append(Demand(cluster.limit_after_failure[:, worst], total[worst], goal.spare_hosts))
    apart = [cluster.vms.runs[vms].sum() for vms in cluster.apart_groups.values()]
    over_half = (2 * cluster.need > cluster.limit_after_failure[usable].max(axis=0)).sum(axis=0).max()
    found.append(Demand(np.ones(len(usable)), max(1, over_half, *apart), goal.spare_hosts))
    return [each._replace(supply=each.supply * usable) for each in found if each.amount > 0]


def _kinds(cluster: Cluster, order: np.ndarray) -> list[np.ndarray]:
    """The hosts in service of each kind: those that must be kept, and then the others in the [H] `order`."""
    order = order[cluster.hosts.usable[order]]
    order = order[np.argsort(~cluster.must_keep[order], kind="stable")]
    return [order[cluster.kind[order] == kind] for kind in np.unique(cluster.kind[order])]


def _counts(fewest: np.ndarray, most: np.ndarray) -> np.ndarray | None:
    """[S, kinds] every way to take so many hosts of each kind; None if there are too many ways."""
    if math.prod((most - fewest + 1).tolist()) > MOST_SETS:
        return None
    return np.array(list(itertools.product(*map(range, fewest, most + 1))))


def _slack(cluster: Cluster, kinds: list[np.ndarray], counts: np.ndarray) -> np.ndarray:
    """[S] how many times each set meets its tightest demand."""
    slack = np.full(len(counts), np.inf)
    for supply, amount, lost in demands(cluster):
        each = np.array([supply[own].max() for own in kinds])
        largest_first = np.argsort(-each)
        left = np.diff((counts[:, largest_first].cumsum(axis=1) - lost).clip(0), prepend=0)
        slack = np.minimum(slack, left @ each[largest_first] / amount)
    return slack * (1 + 1e-9)


def _least_in_parts(cluster: Cluster, demand: Demand) -> float:
    """The cost of meeting one demand, if parts of hosts could be kept. The best value is taken first."""
    cost, supply, given = cluster.hosts.cost, demand.supply, cluster.must_keep
    lacking = demand.amount + demand.lost * supply[cluster.hosts.usable].min() - supply[given].sum()
    others = np.flatnonzero((supply > 0) & ~given)
    others = others[np.argsort(cost[others] / supply[others])]
    supplied, paid = (np.append(0, each[others].cumsum()) for each in (supply, cost))
    return float(cost[given].sum() + np.interp(lacking, supplied, paid))


def least_cost(cluster: Cluster) -> float | None:
    """No placement within the goal keeps hosts that cost less. None if even all hosts are too few."""
    kinds = _kinds(cluster, np.arange(len(cluster.line)))
    fewest, most = np.array([(cluster.must_keep[own].sum(), len(own)) for own in kinds]).T
    if _slack(cluster, kinds, most[None])[0] < 1:
        return None
    if (counts := _counts(fewest, most)) is None:
        return max(_least_in_parts(cluster, demand) for demand in demands(cluster))
    prices = counts @ cluster.hosts.cost[[own[0] for own in kinds]]
    return float(prices[_slack(cluster, kinds, counts) >= 1].min())


def cheaper_sets(cluster: Cluster, keep: np.ndarray, order: np.ndarray) -> np.ndarray:
    """[S, H] sets of hosts that meet the demands and cost less than `keep`, the roomiest first.

    None of them could take a further host at that price. Of each kind, they have the first hosts in `order`.
    """
    kinds = _kinds(cluster, order)
    given, now, there = np.array(
        [(cluster.must_keep[own].sum(), keep[own].sum(), len(own)) for own in kinds]
    ).T
    near = (_counts(np.maximum(given, now - reach), np.minimum(there, now + reach)) for reach in REACHES)
    if (counts := next((each for each in near if each is not None), None)) is None:
        return np.zeros((0, len(keep)), bool)
    cost = cluster.hosts.cost[[own[0] for own in kinds]]
    to_spend = cluster.hosts.cost[keep].sum() * (1 - 1e-9) - counts @ cost
    could_add = (counts < counts.max(axis=0)) & (cost <= to_spend[:, None])
    counts = counts[(to_spend >= 0) & ~could_add.any(axis=1)]
    slack = _slack(cluster, kinds, counts)
    counts = counts[np.argsort(-slack, kind="stable")[: (slack >= 1).sum()]]
    sets = np.zeros((len(counts), len(keep)), bool)
    for own, count in zip(kinds, counts.T, strict=True):
        sets[:, own] = np.arange(len(own)) < count[:, None]
    return sets
