"""Exact answers on the hard rules alone, as an integer program, where a greedy search has found none."""

from typing import NamedTuple

import numpy as np

MOST_NODES = 500  # of branch and bound. Unlike a limit of time, it gives the same answer on every run
_INFEASIBLE = 2  # a status of scipy.optimize.milp


class Solved(NamedTuple):
    host: np.ndarray | None  # [U]
    impossible: bool = False  # proved. With no `host` and no proof, the solver gave up


def assignment(
    need: np.ndarray,
    room: np.ndarray,
    may_go: np.ndarray,
    rival_sets: np.ndarray,
    price: np.ndarray,
    most: int,
) -> Solved:
    """A host for each unit, at the least total price.

    Args:
        need: [U, R] what each unit takes of each hard limit.
        room: [H, R] what each host has.
        may_go: [U, H] bool.
        rival_sets: [G, U] bool. A host takes at most one unit of each set.
        price: [U, H] of each choice.
        most: the number of choices beyond which it gives up.
    """
    may_go = may_go & (need[:, None] <= room).all(axis=2)
    if not may_go.any(axis=1).all() or (need.sum(axis=0) > room[may_go.any(axis=0)].sum(axis=0)).any():
        return Solved(None, impossible=True)
    if may_go.sum() > most:
        return Solved(None)
    from scipy import optimize, sparse  # here, since it is slow to load and seldom needed

    chosen, each_host = np.flatnonzero(may_go), sparse.eye_array(len(room))

    def constraint(left: np.ndarray, right: np.ndarray, least: float, most: np.ndarray | int) -> object:
        return optimize.LinearConstraint(sparse.kron(left, right, format="csc")[:, chosen], least, most)

    constraints = [
        constraint(sparse.eye_array(len(need)), np.ones((1, len(room))), 1, 1),
        constraint(need.T, each_host, 0, room.T.ravel().clip(0)),
        *([constraint(1 * rival_sets, each_host, 0, 1)] if len(rival_sets) else []),
    ]
    result = optimize.milp(
        price.ravel()[chosen],
        integrality=1,
        bounds=(0, 1),
        constraints=constraints,
        options={"node_limit": MOST_NODES, "mip_rel_gap": 0.2},
    )
    if result.x is None:
        return Solved(None, impossible=result.status == _INFEASIBLE)
    host = chosen[result.x > 0.5] % len(room)
    taken = np.eye(len(room), dtype=int)[host].T @ need  # the solver's tolerance may pass a limit by a hair
    return Solved(host if (taken <= room.clip(0)).all() else None)


def rival_sets(groups: np.ndarray, no_group: int) -> np.ndarray:
    """[G, U] from [U, M] indices of groups."""
    return (groups == np.setdiff1d(groups, [no_group])[:, None, None]).any(axis=2)
