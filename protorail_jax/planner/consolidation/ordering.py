"""From the search's moves to the fewest that reach the same placement: valid and cool at every step."""

from collections.abc import Callable

import numpy as np

from protorail_jax.planner.consolidation import moving, rules
from protorail_jax.planner.consolidation.cluster import Cluster
from protorail_jax.planner.consolidation.layout import Layout, Move


def migrations(layout: Layout) -> int:
    return sum(int(((move.origin >= 0) & (move.origin != move.target)).sum()) for move in layout.moves)


def _next_move(layout: Layout, pending: dict[int, Move], harmless: np.ndarray) -> Move | None:
    """The first that fits and leaves its target within the [H] `harmless` peak; else the least harmful."""
    cluster, best, least = layout.cluster, None, np.inf
    for move in pending.values():
        if layout.fits(move.unit)[move.target]:
            peak = (layout.load[move.target] + cluster.cores[move.unit]).max()
            if peak <= harmless[move.target]:
                return move
            if (share := peak / cluster.line[move.target]) < least:
                best, least = move, share
    return best


def _direct(layout: Layout, moves: list[Move]) -> bool:
    """Makes these moves, one for each unit, in a valid order, if it finds one.

    A host is relieved before it takes more. Where all units wait for each other, one steps aside first.
    """
    cluster, stepped_aside = layout.cluster, set()
    pending, end = {move.unit: move for move in moves}, layout.host.copy()
    for move in moves:
        end[cluster.members[move.unit]] = move.target
    harmless = np.maximum(Layout(cluster, end).load.max(axis=(1, 2)) * (1 + 1e-5), cluster.line)
    while pending:
        if ready := _next_move(layout, pending, harmless):
            layout.move(ready.unit, ready.target, pending.pop(ready.unit).reason)
            continue
        wanted = {move.target for move in pending.values()}
        in_the_way = [unit for unit in pending if layout.where[unit] in wanted and unit not in stepped_aside]
        for unit in sorted(in_the_way, key=lambda unit: -cluster.bulk(cluster.need[unit]).max()):
            if moving.send(
                layout, unit, cluster.hosts.usable, "Steps aside to make room, and moves on later"
            ):
                stepped_aside.add(unit)
                break
        else:
            return False
    return True


def reach(layout: Layout, target: np.ndarray, reason: Callable[[int], str]) -> bool:
    """Takes each unit to its [U] `target`, for the `reason` of that unit, if it finds a valid order."""
    moves = [
        Move(unit, layout.host[layout.cluster.members[unit]], int(target[unit]), reason(unit))
        for unit in np.flatnonzero(target != layout.where).tolist()
    ]
    return _direct(layout, moves)


def shortened(cluster: Cluster, moves: list[Move]) -> Layout:
    """The search's own order is always valid, and stands where no shorter one is found."""
    searched = Layout(cluster, cluster.vms.host)
    home, first = searched.where.copy(), dict[int, Move]()
    misplaced = rules.misplaced(searched)  # these must move, whether or not that frees a host
    for move in moves:
        searched.move(move.unit, move.target, move.reason)
        first.setdefault(move.unit, move)
    straight = []
    for unit, move in first.items():
        if (target := int(searched.where[unit])) != (host := home[unit]):
            emptied = unit not in misplaced and not searched.used[host]
            reason = f"Empties {cluster.hosts.name[host]}" if emptied else move.reason
            straight.append(move._replace(target=target, reason=reason))
    ordered = Layout(cluster, cluster.vms.host)
    return ordered if _direct(ordered, straight) and migrations(ordered) <= migrations(searched) else searched
