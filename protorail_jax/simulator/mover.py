"""Moving placed VMs: those that growing memory forces out, then relief and consolidation on a budget."""

from collections.abc import Callable
from typing import NamedTuple

import jax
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
_HUGE, _UNKNOWN = 2**30, -1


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
        hosts=add(add(placed.hosts, source, load, -1), target, load, 1),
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


def _to_drain(
    hosts: Load, room: Array, limits: Limits, largest: Array, largest_on: Callable[[Array], Array]
) -> tuple[Array, Array, Array]:
    """Of the hosts whose VMs fit elsewhere, the one with the fewest; whether there is one; and `largest`.

    That is the size of each host's largest VM. Where it is _UNKNOWN and matters, `largest_on` measures it.
    """
    assert hosts.vms is not None
    count, roomiest = hosts.vms, jnp.arange(len(room)) == first_least(-room)
    most_memory = jnp.max(limits.memory)
    memory_share = limits.memory / most_memory
    memory_fits = jnp.sum(hosts.memory / most_memory) <= ((count > 0) * memory_share).sum() - memory_share
    drainable = (count > 0) & _room_to_drain(room, limits) & memory_fits
    most_elsewhere = jnp.where(roomiest, jnp.where(roomiest, 0, room).max(), room.max())
    most_elsewhere = jnp.where(drainable, most_elsewhere, -_HUGE)
    Choice = tuple[Array, Array, Array]

    def choice(largest: Array) -> Choice:
        source = first_least(jnp.where(largest <= most_elsewhere, count, _HUGE))
        return source, load_of(largest, source) <= load_of(most_elsewhere, source), largest

    def unmeasured(chosen: Choice) -> Array:
        return chosen[1] & (load_of(chosen[2], chosen[0]) == _UNKNOWN)

    def measure(chosen: Choice) -> Choice:
        return choice(with_one(chosen[2], chosen[0], largest_on(chosen[0])))

    return lax.while_loop(unmeasured, measure, choice(largest))


def _room_to_drain(room: Array, limits: Limits) -> Array:
    return room.sum() >= limits.cpu + (DRAIN_SLACK * limits.cpu).astype(jnp.int32)


def rebalance(
    packer: Packer,
    start: Placed,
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
    size, slots = committed(vms, limits), len(start.hosts.cpu)
    tolerance = jnp.asarray(RELIEF_TOLERANCE * limits.cpu).astype(jnp.int32)
    Carry = tuple[Placed, Array, Array]

    def largest_on(source: Array) -> Array:
        return jnp.where(start.host == source, size, 0).max()

    def move_one(carry: Carry) -> Carry:
        placed, largest, _ = carry
        hosts, count = placed.hosts, placed.hosts.vms
        assert count is not None
        room = jnp.where(count > 0, limits.cpu - committed(hosts, limits), 0)
        excess = jnp.where((count > 1) & (-room > tolerance), -room, 0)
        relieve = excess.max() > 0
        source, found, largest = lax.cond(
            ~relieve & jnp.any(_room_to_drain(room, limits)) & (placed.moves < drain_allowance),
            lambda: _to_drain(hosts, room, limits, largest, largest_on),
            lambda: (first_least(-excess), relieve, largest),
        )

        def search() -> tuple[Array, Array]:
            vm = _smallest_that_covers(size, placed.host == source, excess.max())
            return vm, choose_host(packer, hosts, load_of(vms, vm), limits, barred=source)

        vm, target = lax.cond(found, search, lambda: (jnp.int32(0), jnp.int32(NO_HOST)))
        wanted = (target != NO_HOST) & (relieve | (load_of(count, target) > 0))
        own = load_of(placed.host, vm)  # the source, if one was found
        return _move(placed, vm, load_of(vms, vm), own, jnp.where(wanted, target, own)), largest, wanted

    # A kernel measures the few hosts that it would drain. Lanes side by side would wait for each other.
    largest = jnp.full(slots, _UNKNOWN) if in_kernel else jax.ops.segment_max(size, start.host, slots).clip(0)
    first: Carry = start, largest, jnp.bool_(True)
    return lax.while_loop(lambda carry: carry[2] & (carry[0].moves < allowance), move_one, first)[0]
