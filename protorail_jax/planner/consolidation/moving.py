"""Ways to change a layout. Each single move keeps the hard limits, groups and sizes."""

import numpy as np

from protorail_jax.planner.consolidation.layout import Layout
from protorail_jax.planner.consolidation.usage import TUNING
from protorail_jax.planner.cost import LEAVERS, Leaving, move_gains, pays, swap_gains

ROOM_TRIES = 6  # hosts on which to try to make room
SWAP_HOSTS = 3  # with which a risky host may swap VMs
FAILURES = 5  # hosts in a row that no change helps, after which relief ends
CHANGES_A_HOST = 12


def without(hosts: np.ndarray, host: int | np.ndarray) -> np.ndarray:
    rest = hosts.copy()
    rest[host] = False
    return rest


def send(layout: Layout, unit: int, open: np.ndarray, reason: str) -> bool:
    """Moves a unit to the cheapest open host that it fits, if there is one."""
    if (fits := layout.fits(unit) & open).any():
        layout.move(unit, layout.cheapest(unit, fits), reason)
    return bool(fits.any())


def shed(layout: Layout, host: int, amounts: np.ndarray, open: np.ndarray, reason: str) -> bool:
    """Takes [R] `amounts` off a host in few moves: the smallest unit that is enough, else the largest."""
    cluster, goal = layout.cluster, layout.free[host] + amounts
    while (lacking := goal - layout.free[host]).max() > 0:
        worst, units = cluster.bulk(lacking).argmax(), layout.movable_on(host)
        sizes = cluster.need[:, worst]
        units = units[np.lexsort((abs(sizes[units] - lacking[worst]), sizes[units] < lacking[worst]))]
        if not any(send(layout, unit, open, reason) for unit in units if sizes[unit]):
            return False
    return True


def make_room(
    layout: Layout, unit: int, among: np.ndarray, open: np.ndarray, reason: str, slack: np.ndarray | int = 0
) -> int | None:
    """Moves others to `open` hosts until the unit would fit one of `among`, and returns that one.

    The unit may pass the hosts' limits by the [H, R] `slack`.
    """
    cluster, before = layout.cluster, len(layout.moves)
    lacking, has_rival = layout.obstacles(unit)
    among = among & (cluster.limit + slack >= cluster.need[unit]).all(axis=1)
    hosts = np.flatnonzero(among & (np.arange(len(among)) != layout.where[unit]))
    own_groups = np.setdiff1d(cluster.groups[unit], [len(cluster.apart_groups)])
    for host in hosts[np.lexsort((cluster.bulk(lacking[hosts]).max(axis=1), has_rival[hosts]))][:ROOM_TRIES]:
        here = layout.movable_on(host)
        for rival in here[np.isin(cluster.groups[here], own_groups).any(axis=1)]:
            send(layout, rival, open, reason)
        short, blocked = layout.obstacles(unit)
        if not blocked[host] and shed(layout, host, (short - slack)[host], open, reason):
            return int(host)
        layout.undo(before)
    return None


def rehouse(layout: Layout, unit: int, open: np.ndarray, reason: str) -> bool:
    """As `send`, making room if it must."""
    if send(layout, unit, open, reason):
        return True
    why = f"Makes room for {layout.cluster.vms.name[layout.cluster.members[unit][0]]}"
    if (host := make_room(layout, unit, open & layout.cluster.allowed[unit], open, why)) is not None:
        layout.move(unit, host, reason)
    return host is not None


def drain(layout: Layout, host: int, open: np.ndarray, reason: str) -> bool:
    units = layout.units_on(host)
    largest_first = units[np.argsort(-layout.cluster.size[units], kind="stable")]
    return all(rehouse(layout, unit, open, reason) for unit in largest_first)


def _best_change(layout: Layout, source: int, open: np.ndarray) -> tuple[float, list[tuple[int, int]]]:
    """The move off `source`, or the swap, that lowers the cost most for each migration; and that gain."""
    cluster, cost, others = layout.cluster, layout.cost, without(open, source)
    units = layout.movable_on(source)
    units = units[cluster.weight[units] <= layout.left]
    if not len(units) or not others.any():
        return 0, []
    lift, need, count = cluster.lift[units], cluster.need[units], cluster.weight[units].clip(1)
    rest = cost[source] / lift
    gain = np.asarray(move_gains(cost, Leaving(source, lift, rest))) / count[:, None]
    may_go = others & cluster.allowed[units] & ~layout.has_rival(units)
    move_gain = np.where(may_go & (need[:, None] <= layout.free).all(axis=2), gain, -np.inf)
    mover, target = np.unravel_index(move_gain.argmax(), gain.shape)
    best = float(move_gain.max()), [(int(units[mover]), int(target))]

    top = np.argsort(rest.sum(axis=1), kind="stable")[:LEAVERS]
    for other in np.flatnonzero(others)[np.argsort(-gain[top[0], others], kind="stable")[:SWAP_HOSTS]]:
        back = layout.movable_on(other)
        back = back[cluster.allowed[back, source] & ~layout.has_rival(back)[:, source]]
        if not len(back):
            continue
        returning = Leaving(other, cluster.lift[back], cost[other] / cluster.lift[back])
        gains = swap_gains(cost, Leaving(source, lift[top], rest[top]), returning)
        going, coming, both = need[top, None], cluster.need[back], count[top, None] + cluster.weight[back]
        valid = ((going - coming <= layout.free[other]) & (coming - going <= layout.free[source])).all(axis=2)
        goes_first = (going <= layout.free[other]).all(axis=2)
        valid &= goes_first | (coming <= layout.free[source]).all(axis=1)
        valid &= may_go[top, other, None] & (both <= layout.left)
        swap_gain = np.where(valid, gains / both, -np.inf)
        if swap_gain.max() > best[0]:
            one, two = np.unravel_index(swap_gain.argmax(), valid.shape)
            steps = [(int(units[top[one]]), int(other)), (int(back[two]), source)]
            best = float(swap_gain.max()), steps if goes_first[one, 0] else steps[::-1]
    return best


def relieve(layout: Layout, open: np.ndarray, aim: float, purpose: str = "") -> bool:
    """Makes the best change to the riskiest host until the risk is down to `aim`, or no change pays."""
    stuck, failures = np.zeros(len(open), bool), 0
    for _ in range(CHANGES_A_HOST * (open.sum() + 2)):
        if layout.risk() <= aim or failures == FAILURES or not (hopeful := layout.used & ~stuck).any():
            break
        source = int(np.argmax(np.where(hopeful, layout.avoidable(), -1)))
        gain, steps = _best_change(layout, source, open)
        if not pays(gain, layout.cost.sum(axis=1), open, source, TUNING.least_gain):
            stuck[source], failures = True, failures + 1
            continue
        name, failures = layout.cluster.hosts.name[source], 0
        for unit, target in steps:
            swap = " by a swap" * (len(steps) > 1)
            layout.move(unit, target, f"Lowers the risk of {name}{swap}{purpose}")
            stuck[target] = False
    return layout.risk() <= aim
