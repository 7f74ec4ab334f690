"""Packing a queue of VMs: lane by lane, or in lockstep where that is faster."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap, sequential_vmap

from protorail_jax.simulator import lockstep
from protorail_jax.simulator.hosts import (
    NO_HOST,
    Limits,
    Load,
    add,
    bits_for,
    choose_host,
    host_keys,
    load_of,
)
from protorail_jax.telemetry.trace import Array


def _pack_lane(hosts: Load, queue: Load, length: Array, limits: Limits, opened: Array) -> tuple[Load, Array]:
    def place(position: Array, carry: tuple[Load, Array]) -> tuple[Load, Array]:
        hosts, chosen = carry
        # The barriers keep XLA from working both out again for every host.
        vm = lax.optimization_barrier(load_of(queue, position))
        host = lax.optimization_barrier(choose_host(hosts, vm, limits, opened))
        chosen = lax.dynamic_update_index_in_dim(chosen, host, position, 0, allow_negative_indices=False)
        return add(hosts, host, vm), chosen

    return lax.fori_loop(0, length, place, (hosts, jnp.full_like(queue.cpu, NO_HOST)))


def _best_fit_rule(capacity: int) -> lockstep.Rule:
    """Orders hosts as `host_keys` does in half the work: each carries its key, free CPU << bits | index."""
    index_bits = bits_for(capacity)

    def keys(hosts: tuple[Load, Array], vm: tuple[Load, Array], _: Array, limits: Limits) -> Array:
        (held, key), (brought, _) = hosts, vm
        left = key - (jnp.minimum(brought.cpu, limits.cpu) << index_bits)
        out_of_memory = (limits.memory - brought.memory - held.memory) & -(2**31)  # the sign bit
        return (left | out_of_memory).astype(jnp.uint32)

    def brings(vm: Load, limits: Limits) -> tuple[Load, Array]:
        return vm, -(jnp.minimum(vm.cpu, limits.cpu + 1) << index_bits)

    # At 32 rows, LLVM may no longer vectorise the search.
    return lockstep.Rule(keys, brings, rows=math.gcd(capacity, 16), unroll=4)


@sequential_vmap  # under one more vmap, the kernel's updates would become scatters
@jax.jit
def _pack_lanes(hosts: Load, queue: Load, length: Array, limits: Limits, opened: Array) -> tuple[Load, Array]:
    """`_pack_lane` in lockstep, for a leading axis of lanes on all but `length`."""
    capacity = hosts.cpu.shape[-1]
    index, index_bits = jnp.arange(capacity, dtype=jnp.int32), bits_for(capacity)
    loaded = sum(field.reshape(-1, capacity).any(axis=0) for field in jax.tree.leaves(hosts))
    used = jnp.where(loaded, index + 1, 0).max()
    if hosts.burst is None:
        # Any host over the limit counts as over by one, so that no key overflows.
        key = jnp.maximum(limits.cpu[:, None] - hosts.cpu, -1) << index_bits | index
        rule = _best_fit_rule(capacity)
        (hosts, _), chosen = lockstep.pack(rule, (hosts, key), used, queue, length, limits)
        return hosts, chosen

    def keys(hosts: Load, vm: Load, index: Array, settings: tuple[Limits, Array]) -> Array:
        limits, opened = settings
        vm = jax.tree.map(lambda field: field[..., None, :], vm)
        return host_keys(hosts, vm, limits, opened, index, index_bits)

    return lockstep.pack(lockstep.Rule(keys, lambda vm, _: vm), hosts, used, queue, length, (limits, opened))


_pack_on_cpu = custom_vmap(_pack_lane)


@_pack_on_cpu.def_vmap
def _vmapped_on_cpu(lanes: int, batched: list[Any], *arguments: Any) -> tuple[tuple[Load, Array], Any]:
    """Lockstep when enough lanes start from the same hosts and share a length, and else a plain vmap.

    Only an hourly repack starts from the same hosts. In most hours of any other placement, lanes place only
    arrivals, too few to repay compiling the kernel.
    """
    own_hosts, _, own_length, *_ = batched
    if lanes < lockstep.FEWEST_LANES or own_length or own_hosts.cpu:
        axes = jax.tree.map(lambda own: 0 if own else None, tuple(batched))
        packed = jax.vmap(_pack_lane, axes)(*arguments)
    else:
        hosts, queue, _, limits, opened = jax.tree.map(
            lambda field, own: field if own else lax.broadcast(field, (lanes,)), arguments, tuple(batched)
        )
        packed = _pack_lanes(hosts, queue, arguments[2], limits, opened)
    return packed, jax.tree.map(lambda _: True, packed)


def pack(hosts: Load, queue: Load, length: Array, limits: Limits, opened: Array) -> tuple[Load, Array]:
    """Places the first `length` VMs of `queue` in order. Returns the new loads, and [V] each VM's host."""
    # With a swing the float arithmetic dominates, and lockstep gains about what it costs to compile.
    if jax.default_backend() == "cpu" and hosts.swing is None:
        return _pack_on_cpu(hosts, queue, length, limits, opened)
    return _pack_lane(hosts, queue, length, limits, opened)
