"""The plan: mend the rules, then the risk, then free hosts while both hold.

Each round depends on the placement alone, and the search ends when a round changes nothing. So a second
plan, made from the first one's placement, is empty.
"""

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from protorail_jax.core.errors import InputError
from protorail_jax.core.spreading import Spread
from protorail_jax.planner.consolidation import dead_end, failover, moving, ordering, rules
from protorail_jax.planner.consolidation.cluster import Cluster
from protorail_jax.planner.consolidation.layout import Layout, Move

AIM = 0.8  # of each budget, for a placement that is changed, so that tomorrow's data does not undo it
LEAST_RELIEF = 0.05  # of the risk, that moves must remove where the budget is out of reach
TRIES_A_KIND, MOST_TRIES = 2, 6  # hosts that a round tries to free
MOST_DRAINS = 4  # in one try, where a spare or a larger host comes in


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


def _closed(cluster: Cluster, open: np.ndarray) -> np.ndarray:
    """The other hosts in service, the best first."""
    hosts = np.flatnonzero(cluster.hosts.usable & ~open)
    return hosts[np.argsort(-cluster.worth[hosts], kind="stable")]


def _enough(cluster: Cluster, used: np.ndarray) -> np.ndarray:
    """The hosts in use, and as many more as would be needed even if they were one large host."""
    open = (used | cluster.hosts.stays) & cluster.hosts.usable
    for host in _closed(cluster, open):
        if open.any() and not failover.too_few(cluster, open):
            line = cluster.line[open].sum(keepdims=True)
            if cluster.usage.odds(cluster.pooled_peaks[None], line)[0] <= cluster.goal.risk:
                break
        open[host] = True
    return open


def kept(layout: Layout, most_losses: int = failover.FEW_LOSSES, aim: float = 1.0) -> np.ndarray | None:
    """[H] the hosts in use and the empty ones that failover needs. None if all are too few."""
    keep = layout.used | layout.cluster.hosts.stays & layout.cluster.hosts.usable
    for host in _closed(layout.cluster, keep):
        if failover.survives(layout, keep, most_losses, aim):
            return keep
        keep[host] = True
    return keep if failover.survives(layout, keep, most_losses, aim) else None


def _cool(layout: Layout) -> None:
    cluster, before = layout.cluster, layout.risk()
    open, aim = _enough(cluster, layout.used), AIM * cluster.goal.risk
    if (keep := kept(layout)) is not None:
        open |= keep & cluster.hosts.usable
    while not moving.relieve(layout, open, aim) and layout.risk() > cluster.goal.risk:
        if not len(closed := _closed(cluster, open)) or (open & ~layout.used).sum() > len(open) // 4:
            break
        far_over = layout.risk() > 10 * aim  # then a large cluster opens several hosts at once
        count = 1 + open.sum() // 20 if far_over else 1
        open[closed[:count]] = True
    if layout.risk() > max(cluster.goal.risk, (1 - LEAST_RELIEF) * before) and layout.left > 0:
        layout.undo()


def _few_of_a_kind(cluster: Cluster, hosts: np.ndarray, most: int) -> Iterator[int]:
    kinds: list[tuple[float, ...]] = []
    for host in hosts:
        kinds.append(
            (cluster.hosts.capacity[host], cluster.hosts.memory_gb[host].round(), cluster.worth[host])
        )
        if kinds.count(kinds[-1]) <= most:
            yield host


def _to_free(layout: Layout, open: np.ndarray) -> np.ndarray:
    """The hosts that could be emptied: those of least worth first, and of them those with fewest VMs."""
    cluster = layout.cluster
    hosts = np.flatnonzero(open & ~cluster.hosts.stays & (layout.vms <= layout.left))
    hosts = np.setdiff1d(hosts, layout.where[~cluster.movable])
    return hosts[np.lexsort((layout.vms[hosts], cluster.worth[hosts]))]


def _holds_below(layout: Layout, price: float) -> bool:
    """Whether the risk and the failover keep their aims, on hosts that cost less than `price`."""
    hosts, keep = layout.cluster.hosts, kept(layout, aim=AIM)
    is_cheaper = keep is not None and hosts.cost[keep & hosts.usable].sum() < price
    return is_cheaper and layout.risk() <= AIM * layout.cluster.goal.risk


def _gathers_room(layout: Layout, open: np.ndarray) -> bool:
    before = len(layout.moves)
    return failover.secure(layout, open) and len(layout.moves) > before


def _frees(layout: Layout, open: np.ndarray, leaving: int, price: float) -> bool:
    """Empties `leaving`, and more hosts if that is not enough, until those to keep cost less than `price`."""
    cluster, names, tried = layout.cluster, [], False
    aim, cost = AIM * cluster.goal.risk, cluster.hosts.cost
    for _ in range(MOST_DRAINS):
        open = moving.without(open, leaving)
        names.append(cluster.hosts.name[leaving])
        if not open.any() or (not tried and failover.too_few(cluster, open)):
            return False
        if not moving.drain(layout, leaving, open, f"Empties {names[-1]}"):
            return False
        if cost[open].sum() < price:
            if not moving.relieve(layout, open, aim, f", so that {' and '.join(names)} can be freed"):
                return False
            tried = True
            if _holds_below(layout, price) or (_gathers_room(layout, open) and _holds_below(layout, price)):
                return layout.left >= 0
        if not len(hosts := _to_free(layout, open)):
            return False
        leaving = hosts[0]
    return False


def _free_one(layout: Layout, keep: np.ndarray) -> None:
    """Without a further host if it can, else in exchange for a better one that stands empty."""
    cluster, keep = layout.cluster, keep & layout.cluster.hosts.usable
    price = cluster.hosts.cost[keep].sum() * (1 - 1e-9)
    hosts = list(_few_of_a_kind(cluster, _to_free(layout, keep), TRIES_A_KIND))[:MOST_TRIES]
    tries = [(keep, host) for host in hosts]
    for other in list(_few_of_a_kind(cluster, _closed(cluster, keep), 1))[:MOST_TRIES]:
        cost, worth = cluster.hosts.cost, cluster.worth
        worse = [host for host in hosts if worth[host] < worth[other] or cost[host] > cost[other]]
        tries += [(keep | (np.arange(len(keep)) == other), host) for host in worse[:1]]
    for open, host in tries:
        if _frees(layout, open, host, price):
            return
        layout.undo()


def _make_spares(layout: Layout) -> None:
    """Gathers room for restarts on hosts that it empties, where every host is too busy to take a large VM."""
    cluster, open = layout.cluster, layout.cluster.hosts.usable & layout.used
    for _ in range(0 if failover.too_few(cluster, cluster.hosts.usable) else cluster.goal.spare_hosts):
        hosts = _to_free(layout, open)
        hosts = hosts[layout.load[hosts].max(axis=(1, 2)) < cluster.line[hosts]]
        if not len(hosts):
            break
        leaving = hosts[np.lexsort((layout.vms[hosts], -cluster.full[hosts]))[0]]
        open, reason = moving.without(open, leaving), f"Empties {cluster.hosts.name[leaving]}"
        if not (
            moving.drain(layout, leaving, open, reason)
            and moving.relieve(layout, open, AIM * cluster.goal.risk)
        ):
            break
        if kept(layout) is not None:
            return
    layout.undo()


def one_round(layout: Layout, stage: Stage) -> None:
    cluster = layout.cluster
    if rules.broken(layout):
        rules.repair(layout, _enough(cluster, layout.used))
    elif stage == Stage.RULES:
        return
    elif layout.risk() > cluster.goal.risk:
        _cool(layout)
    elif (keep := kept(layout)) is None:
        failover.secure(layout, cluster.hosts.usable)
        if not layout.moves:
            _make_spares(layout)
        if layout.risk() > cluster.goal.risk or layout.left < 0:
            layout.undo()
    elif stage == Stage.FREEING:
        _free_one(layout, keep)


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


def _unbounded(cluster: Cluster) -> tuple[list[Move], str]:
    """The moves of a plan with no limit on their number, and why a rule stays broken, if one does."""
    if text := rules.fault(cluster):
        return [], text
    found = search(cluster, cluster.vms.host)
    if rules.broken(Layout(cluster, found.host)):
        if isinstance(mended := dead_end.way_out(cluster), str):
            return found.moves, mended
        found = search(cluster, Found(mended.host, mended.moves, np.inf))
    return _needless_undone(cluster, found).moves, ""


def plans(clusters: Sequence[Cluster], most: int | None = None, spread: Spread = map) -> list[Outcome]:
    """Plans each cluster, with at most `most` migrations in all.

    A cluster whose request no placement meets is left as it is. If that is every one, raises InputError.
    """
    faults = list(map(rules.fault, clusters))
    if all(faults):
        raise InputError(f"Cluster {clusters[0].name!r}: " * bool(clusters[0].name) + str(faults[0]))
    outcomes = [
        Outcome(ordering.shortened(cluster, moves), obstacle)
        for cluster, (moves, obstacle) in zip(clusters, spread(_unbounded, clusters), strict=True)
    ]
    if most is None or sum(ordering.migrations(each.layout) for each in outcomes) <= most:
        return outcomes
    founds, left = [Found(cluster.vms.host, [], most) for cluster in clusters], float(most)
    riskiest_first = np.argsort([-Layout(each, each.vms.host).avoidable().sum() for each in clusters])
    for stage in Stage:
        for index in (index for index in riskiest_first if not faults[index]):
            founds[index] = search(clusters[index], founds[index]._replace(left=left), stage)
            left = founds[index].left
    return [
        outcome._replace(layout=ordering.shortened(cluster, found.moves))
        for cluster, found, outcome in zip(clusters, founds, outcomes, strict=True)
    ]
