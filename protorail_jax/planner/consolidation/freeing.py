"""Ways to empty hosts. Each leaves the layout as it was, unless the goal then holds."""

import numpy as np

from protorail_jax.planner.consolidation import bounds, exact, failover, moving, ordering
from protorail_jax.planner.consolidation.keeping import AIM, closed, could_do, few_of_a_kind, kept, price_of
from protorail_jax.planner.consolidation.layout import Layout

TRIES_A_KIND, MOST_TRIES = 2, 6  # hosts, or sets of them, that a round tries
FIRST_BATCH = 10  # a tenth of the hosts
MOST_DRAINS = 4  # in one try, where a spare or a larger host comes in
MOST_EXACT_CHOICES = 200  # of a unit and a host


def _to_free(layout: Layout, open: np.ndarray) -> np.ndarray:
    """The hosts that could be emptied: those of least worth first, and of them those with fewest VMs."""
    cluster = layout.cluster
    hosts = np.flatnonzero(open & ~cluster.hosts.stays & (layout.vms <= layout.left))
    hosts = np.setdiff1d(hosts, layout.where[~cluster.movable])
    return hosts[np.lexsort((layout.vms[hosts], cluster.worth[hosts]))]


def _holds_below(layout: Layout, price: float) -> bool:
    """Whether the risk and the failover keep their aims, on hosts that cost less than `price`."""
    is_cheaper = price_of(layout.cluster, kept(layout, aim=AIM)) < price
    return is_cheaper and layout.risk() <= AIM * layout.cluster.goal.risk


def _comes_to_hold(layout: Layout, open: np.ndarray, price: float) -> bool:
    """As `_holds_below`, once room for restarts is gathered if it must be."""
    before = len(layout.moves)
    return _holds_below(layout, price) or (
        failover.secure(layout, open) and len(layout.moves) > before and _holds_below(layout, price)
    )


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
            if _comes_to_hold(layout, open, price):
                return layout.left >= 0
        if not len(hosts := _to_free(layout, open)):
            return False
        leaving = hosts[0]
    return False


def _packs_exactly(layout: Layout, open: np.ndarray) -> bool:
    """Puts all units on the `open` hosts, in few moves. CPU counts as in the cluster's busiest slot."""
    cluster = layout.cluster
    if len(cluster.need) * open.sum() > MOST_EXACT_CHOICES:
        return False
    busiest = cluster.cores.reshape(len(cluster.need), -1)[:, layout.load.sum(axis=0).argmax()]
    solved = exact.assignment(
        np.column_stack([cluster.need, np.minimum(busiest, cluster.line[open].max())]),
        np.column_stack([cluster.limit, cluster.line]),
        cluster.allowed & open,
        exact.rival_sets(cluster.groups, len(cluster.apart_groups)),
        cluster.weight[:, None] * (layout.where[:, None] != np.arange(len(open))),
        MOST_EXACT_CHOICES,
    )
    reason = "Makes room, so that a host can be freed"
    return solved.host is not None and ordering.reach(layout, solved.host, lambda unit: reason)


def _fits_on(layout: Layout, open: np.ndarray, price: float) -> bool:
    """Empties all hosts but the `open` ones, which cost less than `price`."""
    cluster = layout.cluster
    leaving = np.flatnonzero(layout.used & cluster.hosts.usable & ~open).tolist()
    if layout.vms[leaving].sum() > layout.left or not could_do(cluster, open):
        return False
    if not all(moving.drain(layout, host, open, f"Empties {cluster.hosts.name[host]}") for host in leaving):
        layout.undo()
        if not _packs_exactly(layout, open):
            return False
    is_cool = moving.relieve(layout, open, AIM * cluster.goal.risk, ", so that a host can be freed")
    return is_cool and _comes_to_hold(layout, open, price) and layout.left >= 0


def _frees_many(layout: Layout, keep: np.ndarray, price: float) -> bool:
    """Where twice as many could go, so that a large cluster takes few rounds."""
    hosts, count = _to_free(layout, keep), int(keep.sum()) // FIRST_BATCH
    while count > 1:
        if len(hosts) >= 2 * count and could_do(layout.cluster, moving.without(keep, hosts[: 2 * count])):
            if _fits_on(layout, moving.without(keep, hosts[:count]), price):
                return True
            layout.undo()
        count //= 2
    return False


def free_hosts(layout: Layout, keep: np.ndarray) -> None:
    """Many at once if it can; else one, alone or in exchange for a better one; else for any cheaper set."""
    cluster, keep = layout.cluster, keep & layout.cluster.hosts.usable
    price = price_of(cluster, keep) * (1 - 1e-9)
    if _frees_many(layout, keep, price):
        return
    hosts = few_of_a_kind(cluster, _to_free(layout, keep), TRIES_A_KIND)[:MOST_TRIES]
    tries = [(keep, host) for host in hosts]
    for other in few_of_a_kind(cluster, closed(cluster, keep), 1)[:MOST_TRIES]:
        cost, worth = cluster.hosts.cost, cluster.worth
        worse = [host for host in hosts if worth[host] < worth[other] or cost[host] > cost[other]]
        tries += [(keep | (np.arange(len(keep)) == other), host) for host in worse[:1]]
    for open, host in tries:
        if _frees(layout, open, host, price):
            return
        layout.undo()
    fullest_first = np.argsort(-layout.vms, kind="stable")
    for open in bounds.cheaper_sets(cluster, keep, fullest_first)[:MOST_TRIES]:
        if _fits_on(layout, open, price):
            return
        layout.undo()


def make_spares(layout: Layout) -> None:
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
