"""The plan: mend the rules, then the risk, then free hosts while both hold.

Each round depends on the placement alone, and the search ends when a round changes nothing. So a second
plan, made from the first one's placement, is empty.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from protorail_jax.core.errors import InputError
from protorail_jax.core.spreading import Spread
from protorail_jax.planner.consolidation import dead_end, failover, freeing, moving, ordering, rules
from protorail_jax.planner.consolidation.cluster import Cluster
from protorail_jax.planner.consolidation.keeping import AIM, closed, enough, kept, kept_within_goal, price_of
from protorail_jax.planner.consolidation.layout import Layout, Move

LEAST_RELIEF = 0.05  # of the risk, that moves must remove where the budget is out of reach
FEW_NEW_VMS = 4


class Stage(enum.IntEnum):
    RULES = 0
    RISK = 1
    FREEING = 2


class Found(NamedTuple):
    host: np.ndarray  # [V]
    moves: list[Move]
    left: float  # migrations


class Outcome(NamedTuple):
    """A cluster after its plan."""

    layout: Layout  # with the moves in order
    obstacle: str = ""  # why a rule stays broken


def _cool(layout: Layout) -> None:
    cluster, before = layout.cluster, layout.risk()
    open, aim = enough(cluster, layout.used), AIM * cluster.goal.risk
    if (keep := kept(layout)) is not None:
        open |= keep & cluster.hosts.usable
    while not moving.relieve(layout, open, aim) and layout.risk() > cluster.goal.risk:
        if not len(others := closed(cluster, open)) or (open & ~layout.used).sum() > len(open) // 4:
            break
        far_over = layout.risk() > 10 * aim  # then a large cluster opens several hosts at once
        count = 1 + open.sum() // 20 if far_over else 1
        open[others[:count]] = True
    if layout.risk() > max(cluster.goal.risk, (1 - LEAST_RELIEF) * before) and layout.left > 0:
        layout.undo()


def _start_elsewhere(layout: Layout) -> None:
    """Tries other hosts for a new VM that has taken the room for a restart, before any VM migrates for it."""
    cluster = layout.cluster
    new = np.flatnonzero(cluster.weight == 0)
    for unit in new[np.argsort(-cluster.size[new], kind="stable")] if len(new) <= FEW_NEW_VMS else ():
        hosts = np.flatnonzero(layout.fits(unit))
        for host in hosts[np.argsort(cluster.bulk(layout.free[hosts]).min(axis=1))][: freeing.MOST_TRIES]:
            layout.move(unit, host, "Has no host yet")
            if kept_within_goal(layout) is not None:
                return
            layout.undo()


def _secure(layout: Layout) -> None:
    cluster = layout.cluster
    _start_elsewhere(layout)
    if not layout.moves:
        failover.secure(layout, cluster.hosts.usable)
    if not layout.moves:
        freeing.make_spares(layout)
    if layout.risk() > cluster.goal.risk or layout.left < 0:
        layout.undo()


def one_round(layout: Layout, stage: Stage) -> None:
    cluster = layout.cluster
    if rules.broken(layout):
        rules.repair(layout, enough(cluster, layout.used))
    elif stage == Stage.RULES:
        return
    elif layout.risk() > cluster.goal.risk:
        _cool(layout)
    elif (keep := kept(layout)) is None:
        _secure(layout)
    elif stage == Stage.FREEING and cluster.goal.frees:
        freeing.free_hosts(layout, keep)


def search(cluster: Cluster, found: Found | np.ndarray, stage: Stage = Stage.FREEING) -> Found:
    """Goes on from a placement, or from an earlier search, up to `stage`."""
    found = found if isinstance(found, Found) else Found(found, [], np.inf)
    while True:
        layout = Layout(cluster, found.host, found.left)
        one_round(layout, stage)
        if not layout.moves:
            return found
        found = Found(layout.host, found.moves + layout.moves, layout.left)


def _needless_undone(cluster: Cluster, found: Found) -> Found:
    """Sends back each VM that later moves have made room for at home."""
    layout, home = Layout(cluster, found.host), Layout(cluster, cluster.vms.host).where
    if rules.broken(layout) or (keep := kept(layout)) is None:
        return found
    most = max(layout.risk(), AIM * cluster.goal.risk)
    for unit in np.flatnonzero((home >= 0) & (home != layout.where) & keep[home]).tolist():
        if layout.fits(unit)[home[unit]]:
            layout.move(unit, home[unit], "Returns, now that there is room")
            if layout.risk() > most or not failover.survives(layout, keep):
                layout.undo(len(layout.moves) - 1)
    return search(cluster, Found(layout.host, found.moves + layout.moves, np.inf)) if layout.moves else found


def _settled(cluster: Cluster) -> tuple[Found, str]:
    """With no limit on the moves; and why a rule stays broken, if one does."""
    if text := rules.fault(cluster):
        return Found(cluster.vms.host, [], np.inf), text
    found = search(cluster, cluster.vms.host)
    if rules.broken(Layout(cluster, found.host)):
        if isinstance(mended := dead_end.way_out(cluster), str):
            return found, mended
        found = search(cluster, Found(mended.host, mended.moves, np.inf))
    return _needless_undone(cluster, found), ""


def _unpriced(cluster: Cluster) -> Cluster:
    return cluster.with_hosts(cost=np.ones_like(cluster.hosts.cost))


def _price(cluster: Cluster, host: np.ndarray) -> float:
    return price_of(cluster, kept_within_goal(Layout(cluster, host)))


def unbounded(cluster: Cluster) -> tuple[Found, str]:
    """As `_settled`. A search by price can end dearer than one for the fewest hosts, so both are made."""
    best, obstacle = _settled(cluster)
    start = Found(cluster.vms.host, [], np.inf)
    while cluster.is_priced:
        fewest = _settled(_unpriced(cluster.starting_at(start.host)))[0]
        other = search(cluster, fewest._replace(moves=start.moves + fewest.moves))
        if _price(cluster, other.host) < _price(cluster, best.host) * (1 - 1e-9):
            best, obstacle = other, ""
        if (start.host == best.host).all():
            break
        start = best  # as the next plan will, which must find nothing more
    return best, obstacle


def _within(clusters: Sequence[Cluster], most: int) -> list[list[Move]]:
    """Each stage for all clusters, the riskiest first, before the next stage."""
    founds, left = [Found(cluster.vms.host, [], most) for cluster in clusters], float(most)
    riskiest_first = np.argsort([-Layout(each, each.vms.host).avoidable().sum() for each in clusters])
    possible = [index for index in riskiest_first if not rules.fault(clusters[index])]
    for stage in Stage:
        for index in possible:
            founds[index] = search(clusters[index], founds[index]._replace(left=left), stage)
            left = founds[index].left
    return [found.moves for found in founds]


def plans(clusters: Sequence[Cluster], most: int | None = None, spread: Spread = map) -> list[Outcome]:
    """Plans each cluster, with at most `most` migrations in all.

    A cluster whose request no placement meets is left as it is. If that is every one, raises InputError.
    """
    faults = list(map(rules.fault, clusters))
    if all(faults):
        raise InputError(f"Cluster {clusters[0].name!r}: " * bool(clusters[0].name) + str(faults[0]))
    outcomes = [
        Outcome(ordering.shortened(cluster, found.moves), obstacle)
        for cluster, (found, obstacle) in zip(clusters, spread(unbounded, clusters), strict=True)
    ]
    if most is None or sum(ordering.migrations(each.layout) for each in outcomes) <= most:
        return outcomes
    layouts = list(map(ordering.shortened, clusters, _within(clusters, most)))
    if any(cluster.is_priced for cluster in clusters):
        fewest = [each.layout.moves for each in plans(list(map(_unpriced, clusters)), most, spread)]
        layouts = min(layouts, list(map(ordering.shortened, clusters, fewest)), key=_misses_and_price)
    return [outcome._replace(layout=layout) for outcome, layout in zip(outcomes, layouts, strict=True)]


def _misses_and_price(layouts: Sequence[Layout]) -> tuple[int, float]:
    prices = np.array([price_of(each.cluster, kept_within_goal(each)) for each in layouts])
    return np.isinf(prices).sum(), prices[np.isfinite(prices)].sum()
