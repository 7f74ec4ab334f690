"""The placer for rates: a packer places the VMs that wait, one after another, and the mover mends."""

import jax
import jax.numpy as jnp
from jax import lax

from protorail_jax.core.arrays import Array, Numeric
from protorail_jax.simulator import mover
from protorail_jax.simulator.environment import State, Tally
from protorail_jax.simulator.hosts import (
    NO_HOST,
    Limits,
    Load,
    add,
    committed,
    load_of,
    row_of,
    totals,
    with_one,
)
from protorail_jax.simulator.hour import Hour, Queue
from protorail_jax.simulator.packers import Packer, choose_host


def pack(
    packer: Packer, hosts: Load, host: Array, vms: Load, queue: Queue, limits: Limits, opened: Numeric
) -> tuple[Load, Array]:
    """Returns the hosts' new loads, and [V] `host` with that of each queued VM filled in."""

    def place(position: Array, carry: tuple[Load, Array]) -> tuple[Load, Array]:
        hosts, host = carry
        vm = jnp.uint32(load_of(queue.vms, jnp.uint32(position)))  # unsigned, it has one bound to check
        # The barriers keep XLA from working these out again for every host.
        load = lax.optimization_barrier(load_of(vms, vm))
        chosen = lax.optimization_barrier(choose_host(packer, hosts, load, limits, opened))
        return add(hosts, chosen, load, 1), with_one(host, vm, chosen)

    return lax.fori_loop(0, queue.length, place, (hosts, host))


def _hosts_needed(vms: Load, limits: Limits, slots: int) -> Array:
    """A lower bound, so that a packer which spreads has all its hosts before the first VM comes."""

    def hosts_for(amounts: Array, limit: Array) -> Array:
        # Summed in two digits: a cluster's total can pass int32.
        whole, part = jnp.divmod(jnp.minimum(amounts, limit.max()), 1024)
        total = whole.sum().astype(jnp.float32) * 1024 + part.sum()
        share = jnp.broadcast_to(limit / limit.max(), (slots,))
        return jnp.sum(jnp.cumsum(share) - share < total / limit.max())

    needed = jnp.maximum(hosts_for(vms.cpu, limits.cpu), hosts_for(vms.memory, limits.memory))
    if vms.covariance is None:
        return needed
    # Hosts that mirror the cluster each hold back their share of its swing.
    whole_cluster = jax.tree.map(lambda field: field.sum(axis=-1, keepdims=True), vms._replace(burst=None))
    return jnp.maximum(needed, -(-committed(whole_cluster, limits)[0] // limits.cpu))


def place_waiting(
    packer: Packer, placed: mover.Placed, hour: Hour, vms: Load, limits: Limits
) -> mover.Placed:
    """Packs the hour's queue; or without one, every live VM that has no host."""
    slots, queue = len(placed.hosts.cpu), hour.queue
    opened = hour.clear * _hosts_needed(vms, limits, slots) if packer.opens_hosts_first else 0
    if queue is None:
        waiting = (hour.requested > 0) & (placed.host == NO_HOST)
        order = jnp.where(waiting, 0 if hour.order is None else hour.order, jnp.inf)
        queue = Queue(jnp.argsort(order), waiting.sum())
    hosts, host = pack(packer, placed.hosts, placed.host, vms, queue, limits, opened)
    return placed._replace(host=host, hosts=hosts)


def nothing_placed(vms: Load, slots: int) -> mover.Placed:
    hosts = jax.tree.map(lambda field: jnp.zeros((*field.shape[:-1], slots), field.dtype), vms)
    return mover.Placed(jnp.full(len(vms.cpu), NO_HOST), hosts, jnp.int32(0))


def still_placed(
    vms: Load, state: State, count: Array | None, stay: Numeric, in_kernel: bool
) -> mover.Placed:
    """Where the hour begins, if VMs `stay`. The hosts' memory and any [H] `count` are not summed again."""
    host = jnp.where(stay, state.host, NO_HOST)
    summed = vms.cpu, vms.burst, vms.covariance, vms.vms if count is None else None, vms.used
    cpu, burst, covariance, counted, used = totals(summed, host, len(state.memory), in_kernel)
    hosts = Load(
        cpu, stay * state.memory, burst, covariance, counted if count is None else stay * count, used
    )
    return mover.Placed(host, hosts, jnp.int32(0))


def tally_of(placed: mover.Placed, hours: Hour, now: Array) -> tuple[Tally, Array]:
    """In a kernel: the tally of the [T] `hours`' hour `now`, and [H] how many VMs stay for the next.

    It sums only what the hosts have not kept through their moves.
    """
    count, memory, used, changes = placed.hosts.vms, placed.hosts.memory, placed.hosts.used, hours.changes
    assert changes is not None
    if count is None or used is None:
        count, used = totals(
            (jnp.ones_like(placed.host), row_of(hours.used, now)), placed.host, len(memory), True
        )
    # Cutting out the hour's rows would cost more than reading the few that count.
    rows, first = changes.rows.reshape(-1, 3), now.astype(jnp.uint32) * len(placed.host)

    def change(at: Array, later: tuple[Array, Array]) -> tuple[Array, Array]:
        vm, gain, departs = row_of(rows, at)
        return add(later, load_of(placed.host, vm.astype(jnp.uint32)), (gain, departs), 1)

    last = first + row_of(changes.length, now).astype(jnp.uint32)
    next_memory, staying = lax.fori_loop(first, last, change, (memory, count))
    return Tally(count, memory, next_memory, used), staying
