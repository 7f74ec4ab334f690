"""Choosing a host, and packing a queue of VMs.

CPU is in millicores and memory in MiB, both int32, so that fits and ties agree on every device.
VMs and hosts are always the last axis, which is the one that CPUs vectorise.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap, sequential_vmap

from protorail_jax.simulator import lockstep
from protorail_jax.telemetry.trace import Array

NO_HOST = -1
VARIANCE_UNIT = 100.0  # millicores² in one count of HostSwing.own, so that a host's sum fits int32


class HostSwing(NamedTuple):
    """The additive terms of host-level admission (see `policy.Swing`)."""

    factors: Array  # [R, N] millicores
    own: Array  # [N] in VARIANCE_UNIT
    headroom: Array  # [N] millicores requested but not reserved


class Load(NamedTuple):
    """What N VMs bring, or what N hosts hold: a host's load is the sum of its VMs'."""

    cpu: Array  # [N] reserved; at least 1 for a live VM, so a host is in use exactly when this is positive
    memory: Array  # [N]
    burst: Array | None = None  # [D, N] signature; when present, the packer spreads
    swing: HostSwing | None = None


class Limits(NamedTuple):
    """What one host admits."""

    cpu: Array  # []
    memory: Array  # []
    sigmas: Array = 0.0  # [] standard deviations held back, where loads have a swing


def committed(load: Load, limits: Limits) -> Array:
    """[N] the CPU that counts against the admission limit."""
    if load.swing is None:
        return load.cpu
    variance = sum(jnp.square(load.swing.factors.astype(jnp.float32))) + VARIANCE_UNIT * load.swing.own
    held_back = jnp.ceil(limits.sigmas * jnp.sqrt(variance)).astype(jnp.int32)
    return load.cpu + jnp.minimum(held_back, load.swing.headroom)


def _keys(hosts: Load, vm: Load, limits: Limits, opened: Array, index: Array, index_bits: int) -> Array:
    """Each host's (cost, index) packed in a uint32, or all ones where the VM does not fit.

    One min over these is much faster than an argmin. The VM's fields broadcast against the hosts'.
    """
    last_resort = (2**31 - 1 >> index_bits) - 1
    empty = hosts.cpu == 0
    if hosts.swing is None:
        # Cut to the limit, any VM fits an empty host, and leaves more there than on a host in use.
        left = cost = limits.cpu - jnp.minimum(vm.cpu, limits.cpu) - hosts.cpu
    else:
        joined = jax.tree.map(jnp.add, hosts, vm)
        left = cost = jnp.where(empty, last_resort, limits.cpu - committed(joined, limits))
    if hosts.burst is not None and vm.burst is not None:
        overlap = sum(held * brought for held, brought in zip(hosts.burst, vm.burst, strict=True))
        cost = jnp.clip(overlap + last_resort // 2, 0, last_resort - 1)
        cost = jnp.where(empty & (index >= opened), last_resort, cost)
    unfit = (left | (limits.memory - vm.memory - hosts.memory)) >> 31  # all ones where either is negative
    return (cost << index_bits | index | unfit).astype(jnp.uint32)


def choose_host(
    hosts: Load, vm: Load, limits: Limits, opened: Array = 0, barred: Array | None = None
) -> Array:
    """The host for one VM, or NO_HOST when every slot is taken.

    Best-fit takes the host in use with the least CPU left. Spreading takes the one whose signature has
    least in common with the VM's, and also counts the first `opened` hosts as in use. Failing that it is
    an empty host, whatever the VM's size. Ties go to the lowest index, and `barred` is never chosen.
    """
    index = jnp.arange(len(hosts.cpu))
    index_bits = lockstep.bits_for(len(index))
    keys = _keys(hosts, jax.tree.map(lambda field: field[..., None], vm), limits, opened, index, index_bits)
    if barred is not None:
        keys = jnp.where(index == barred, jnp.uint32(2**32 - 1), keys)
    best = keys.min().astype(jnp.int32)
    return jnp.where(best < 0, NO_HOST, best & (1 << index_bits) - 1)


def add(hosts: Load, host: Array, vm: Load, sign: int = 1) -> Load:
    """Puts `vm` on `host`, or takes it off. A one-hot update, because a scatter is slow inside loops."""
    here = jnp.arange(len(hosts.cpu)) == host
    return jax.tree.map(
        lambda held, brought: jnp.where(here, held + sign * brought[..., None], held), hosts, vm
    )


def load_of(loads: Load, index: Array) -> Load:
    def pick(field: Array) -> Array:
        return lax.dynamic_index_in_dim(field, index, field.ndim - 1, False, allow_negative_indices=False)

    return jax.tree.map(pick, loads)


def totals(vms: Any, host: Array, capacity: int) -> Any:
    """Sums each [..., V] field by host; VMs on NO_HOST count nowhere."""
    return jax.tree.map(lambda field: jax.ops.segment_sum(field.T, host, capacity).T, vms)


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
    """Orders hosts as `_keys` does in half the work, as each carries its key: free CPU << bits | index."""
    index_bits = lockstep.bits_for(capacity)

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
    index, index_bits = jnp.arange(capacity, dtype=jnp.int32), lockstep.bits_for(capacity)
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
        return _keys(hosts, vm, limits, opened, index, index_bits)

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
