"""The choice of a host for one VM. A packer says what each host costs; what fits is the same for all."""

import dataclasses
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from protorail_jax.core import own_files
from protorail_jax.core.arrays import Array, Numeric
from protorail_jax.simulator.hosts import NO_HOST, Limits, Load, committed, joined


@dataclasses.dataclass(frozen=True)
class Packer:
    """A rule that chooses a VM's host, by a `cost` for each host.

    The VM goes to the cheapest host in use that fits, or else to an empty one. Ties go to the lowest index.
    """

    cost: Callable[[Load, Load, Limits], Array]  # (hosts [H], vm [1], limits) -> [H]
    # A full packing starts with the fewest hosts that could hold the VMs. A packer that spreads needs that.
    opens_hosts_first: bool = False
    reads_bursts: bool = False  # loads then have a `burst`, and a full packing takes heavy VMs first


def cpu_left(hosts: Load, vm: Load, limits: Limits) -> Array:
    return limits.cpu - committed(joined(hosts, vm), limits)


def allocated_share(hosts: Load, vm: Load, limits: Limits) -> Array:
    """Kubernetes' LeastAllocated score, which weighs CPU and memory alike."""
    return committed(joined(hosts, vm), limits) / limits.cpu + (hosts.memory + vm.memory) / limits.memory


def no_cost(hosts: Load, vm: Load, limits: Limits) -> Array:
    return jnp.zeros_like(hosts.cpu)


def shared_bursts(hosts: Load, vm: Load, limits: Limits) -> Array:
    assert hosts.burst is not None and vm.burst is not None
    return jnp.asarray(sum(held * brought for held, brought in zip(hosts.burst, vm.burst, strict=True)))


BEST_FIT = Packer(cpu_left)
WORST_FIT = Packer(allocated_share, opens_hosts_first=True)
FIRST_FIT = Packer(no_cost)
SPREAD = Packer(shared_bursts, opens_hosts_first=True, reads_bursts=True)
PACKERS = {"best_fit": BEST_FIT, "worst_fit": WORST_FIT, "first_fit": FIRST_FIT, "spread": SPREAD}
WITH_SMALL_COSTS = (BEST_FIT, FIRST_FIT, SPREAD)  # whole numbers, which `_by_keys` can hold


def packer_of(chosen: Any) -> Packer:
    """From a name, a Packer, or a bare cost function."""
    part = Packer(chosen) if callable(chosen) and not isinstance(chosen, type) else chosen
    return own_files.chosen(part, PACKERS, Packer, "packer")


def _room(hosts: Load, vm: Load, limits: Limits, largest: Numeric = True) -> Array:
    """[H], negative where the VM does not fit. One above every limit gets an empty host of the `largest`."""
    cpu = jnp.where((hosts.cpu == 0) & largest, 0, cpu_left(hosts, vm, limits))
    return cpu | limits.memory - vm.memory - hosts.memory


def bits_for(slots: int) -> int:
    """The low bits of a key, which hold its host's index."""
    return (slots - 1).bit_length()


def _by_keys(
    packer: Packer, hosts: Load, vm: Load, limits: Limits, opened: Numeric, barred: Numeric
) -> Array:
    """`choose_host` on identical hosts, by a uint32 key for each, since a min is much faster than an argmin.

    A key is (cost, index), with the top bit set where the VM may not go.
    """
    index, bits = np.arange(len(hosts.cpu), dtype=np.int32), bits_for(len(hosts.cpu))
    last_resort, cost = (2**31 - 1 >> bits) - 1, packer.cost(hosts, vm, limits)
    if packer.reads_bursts:  # their products can be negative
        cost = jnp.maximum(cost + last_resort // 2, 0)
    closed = (hosts.cpu == 0) & (index >= opened if packer.opens_hosts_first else True)
    cost = jnp.where(closed, last_resort, jnp.minimum(cost, last_resort - 1))
    room = _room(hosts, vm, limits) | -1 * (index == barred)
    best = (cost << bits | index | room & -(2**31)).astype(jnp.uint32).min().astype(jnp.int32)
    return jnp.where(best < 0, NO_HOST, best & (1 << bits) - 1)


def choose_host(
    packer: Packer, hosts: Load, vm: Load, limits: Limits, opened: Numeric = 0, barred: Numeric = NO_HOST
) -> Array:
    """The host for one VM, or NO_HOST. The first `opened` count as in use, and `barred` is never chosen."""
    index, vm = jnp.arange(len(hosts.cpu)), jax.tree.map(lambda field: field[..., None], vm)
    if packer in WITH_SMALL_COSTS and not jnp.ndim(limits.cpu):
        return _by_keys(packer, hosts, vm, limits, opened, barred)

    cost = packer.cost(hosts, vm, limits)
    chex.assert_equal_shape([cost, index], custom_message="A packer gives one cost for each host.")
    allowed = (_room(hosts, vm, limits, limits.cpu == jnp.max(limits.cpu)) >= 0) & (index != barred)
    in_use = allowed & ((hosts.cpu > 0) | (index < opened))
    cheapest = jnp.argmin(jnp.where(in_use, jnp.nan_to_num(cost.astype(jnp.float32)), jnp.inf))
    return jnp.where(in_use.any(), cheapest, jnp.where(allowed.any(), jnp.argmax(allowed), NO_HOST))
