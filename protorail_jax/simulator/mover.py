"""Moving placed VMs: those that growing memory forces out, then relief and consolidation on a budget."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from protorail_jax.core.arrays import Array
from protorail_jax.simulator.environment import MOVE_UNITS, Budget, State
from protorail_jax.simulator.hosts import (
    NO_HOST,
    Limits,
    Load,
    add,
    committed,
    count_and_largest,
    first_least,
    load_of,
    with_one,
)
from protorail_jax.simulator.packers import Packer, choose_host

# Packed hosts drift over the limit and back every hour. Chasing that would use up the budget.
RELIEF_TOLERANCE = 0.03
# A drain starts only if the other hosts keep this share of a host free, or relief would soon undo it.
DRAIN_SLACK = 0.25
# Drains leave this many hours' worth of the move budget unspent, since a rise in load needs many at once.
RELIEF_RESERVE_HOURS = 21
_HUGE = 2**30


class Placed(NamedTuple):
    """Where the VMs are, and what was moved this hour."""

    host: Array  # [V], NO_HOST for a VM that is not placed
    hosts: Load  # [H]
    moves: Array  # []


def _smallest_that_covers(size: Array, among: Array, excess: Array) -> Array:
    """The smallest VM whose leaving removes the excess, or else the largest. Lowest index on a tie."""
    return first_least(jnp.where(among, jnp.where(size >= excess, size, _HUGE - size), _HUGE + 1))


def _move(placed: Placed, vm: Array, load: Load, source: Array, target: Array) -> Placed:
    return Placed(
        host=with_one(placed.host, vm, target),
        hosts=add(add(placed.hosts, source, load, sign=-1), target, load),
        moves=placed.moves + (target != source),
    )


def evict_for_memory(packer: Packer, placed: Placed, vms: Load, limits: Limits) -> Placed:
    """Moves VMs until no host has more memory placed than it owns."""

    def evict(placed: Placed) -> Placed:
        excess = placed.hosts.memory - limits.memory
        source = jnp.argmax(excess > 0)
        vm = _smallest_that_covers(vms.memory, placed.host == source, excess[source])
        load = load_of(vms, vm)
        return _move(placed, vm, load, source, choose_host(packer, placed.hosts, load, limits, barred=source))

    return lax.while_loop(lambda placed: jnp.any(placed.hosts.memory > limits.memory), evict, placed)


def rebalance(
    packer: Packer,
    placed: Placed,
    vms: Load,
    limits: Limits,
    state: State,
    budget: Budget,
    in_kernel: bool,
) -> Placed:
    """Relieves the most over-reserved host, or else drains the host with the fewest VMs, one move at a time.

    A drain takes the smallest VMs first, which adds little load elsewhere before the host is really saved.
    Stops when the moves are spent, or when the next has nowhere to go. Only relief opens hosts.
    """
    # A small cluster saves up only a few moves, and one of them must be free for drains.
    in_hand = jnp.minimum(budget.accrued * RELIEF_RESERVE_HOURS, budget.most_kept - MOVE_UNITS) // MOVE_UNITS
    allowance, drain_allowance = state.moves_left, state.moves_left - in_hand
    size = committed(vms, limits)
    tolerance = jnp.asarray(RELIEF_TOLERANCE * limits.cpu).astype(jnp.int32)
    slack = (DRAIN_SLACK * limits.cpu).astype(jnp.int32)
    most_memory = jnp.max(limits.memory)
    memory_share = limits.memory / most_memory
    index = jnp.arange(len(placed.hosts.cpu))

    def move_one(largest: Array, carry: tuple[Placed, Array, Array]) -> tuple[Placed, Array, Array]:
        placed, count, _ = carry  # of VMs on each host
        in_use = count > 0
        load_now = committed(placed.hosts, limits)
        excess = jnp.where((count > 1) & (load_now - limits.cpu > tolerance), load_now - limits.cpu, 0)
        relieve = excess.max() > 0

        room = jnp.where(in_use, limits.cpu - load_now, 0)
        roomiest = index == first_least(-room)
        most_elsewhere = jnp.where(roomiest, jnp.where(roomiest, 0, room).max(), room.max())
        memory_fits = (
            jnp.sum(placed.hosts.memory / most_memory) <= (in_use * memory_share).sum() - memory_share
        )
        drainable = in_use & (room.sum() >= limits.cpu + slack) & (largest <= most_elsewhere) & memory_fits

        source = first_least(jnp.where(relieve, -excess, jnp.where(drainable, count, _HUGE)))
        vm = _smallest_that_covers(size, placed.host == source, jnp.where(relieve, excess.max(), 0))
        load = load_of(vms, vm)
        target = choose_host(packer, placed.hosts, load, limits, barred=source)
        drain = drainable.any() & (placed.moves < drain_allowance) & in_use[target]
        wanted = (relieve | drain) & (target != NO_HOST)
        source = load_of(placed.host, vm)  # the same, unless no host was to be relieved or drained
        target = jnp.where(wanted, target, source)
        return _move(placed, vm, load, source, target), count + (index == target) - (index == source), wanted

    def move_all(placed: Placed) -> Placed:
        count, largest = count_and_largest(size, placed.host, len(index), in_kernel)
        start, body = (placed, count, jnp.bool_(True)), functools.partial(move_one, largest)
        return lax.while_loop(lambda carry: carry[2] & (carry[0].moves < allowance), body, start)[0]

    # In many hours the hosts' loads alone show that nothing will move, which spares a pass over the VMs.
    room = jnp.where(placed.hosts.cpu > 0, limits.cpu - committed(placed.hosts, limits), 0)
    may_relieve = jnp.any(-room > tolerance) & (placed.moves < allowance)
    may_drain = jnp.any(room.sum() >= limits.cpu + slack) & (placed.moves < drain_allowance)
    return lax.cond(may_relieve | may_drain, move_all, lambda placed: placed, placed)
