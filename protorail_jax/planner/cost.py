"""The cost that guides moves, and what a move gains. The replay calls these in JAX, and `plan` in NumPy.

A host's cost is Σₖ wₖ exp(Σ its VMs' pressure − θ × its line), over K scenarios. Adding a VM multiplies each
term by its lift, exp(pressure), so the cost of every candidate is one matrix product.
"""

from typing import NamedTuple

from protorail_jax.core.arrays import Array, Numeric, namespace
from protorail_jax.planner.tuning import Tuning

LEAVERS = 12  # VMs of the costliest host that may leave it in a swap


class Leaving(NamedTuple):
    """C VMs of one host, each of which might leave it."""

    host: Array | int
    lift: Array  # [C, K]
    rest: Array  # [C, K] the host's cost without that VM


def theta_of(line: Array, tuning: Tuning) -> Array:
    """θ for hosts with these [H] hot lines. It goes by their sizes, and not by their numbers."""
    return tuning.sharpness / ((line.min() + line.max()) / 2)


def empty_log_cost(weights: Array, theta: Numeric, room: Array) -> Array:
    """[H, K] for the scenarios' [K] `weights`, and each host's [H, K] `room` in cores below its line."""
    return namespace(weights).log(weights.clip(1e-20)) - theta * room


def move_gains(cost: Array, leaving: Leaving) -> Array:
    """[C, H] how much the sum of the hosts' [H, K] `cost` falls if a VM moves to each other host."""
    relief = cost.sum(axis=1)[leaving.host] - leaving.rest.sum(axis=1)
    return relief[:, None] - (leaving.lift - 1) @ cost.T


def swap_gains(cost: Array, going: Leaving, coming: Leaving) -> Array:
    """[C, C'] how much that sum falls if two VMs of two hosts change places."""
    total = cost.sum(axis=1)
    return total[going.host] + total[coming.host] - (going.rest @ coming.lift.T + going.lift @ coming.rest.T)


def pays(gain: Numeric, total: Array, open: Array, source: Array | int, least_gain: Numeric) -> Array:
    """Whether a change to the host `source` gains enough, for hosts of these [H] `total` costs.

    The measure is the typical open host, since one that nothing can help would dwarf the mean.
    """
    xp = namespace(total)
    typical = xp.exp(xp.where(open, xp.log(total), 0).sum() / xp.maximum(open.sum(), 1))
    return gain > least_gain * xp.clip(typical, total[source] / 10, total[source])
