"""The choice of a host for one VM. A packer says what each host costs; what fits is the same for all."""

import dataclasses
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp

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
WITH_SMALL_COSTS = (BEST_FIT, FIRST_FIT, SPREAD)  # whole numbers, which `host_keys` can hold


def packer_of(chosen: Any) -> Packer:
    """From a name, a Packer, or a bare cost function."""
    part = Packer(chosen) if callable(chosen) and not isinstance(chosen, type) else chosen
    return own_files.chosen(part, PACKERS, Packer, "packer")


def fits(hosts: Load, vm: Load, limits: Limits, largest: Numeric = True) -> Array:
    """[H]. A reservation above every limit gets an empty host to itself, one of the `largest`."""
    has_cpu = (cpu_left(hosts, vm, limits) >= 0) | (hosts.cpu == 0) & largest
    return has_cpu & (hosts.memory + vm.memory <= limits.memory)


def bits_for(slots: int) -> int:
    """The low bits of a key, which hold its host's index."""
    return (slots - 1).bit_length()


def _top_bit(where: Array) -> Array:
    """For keys that must lose. LLVM does not vectorise the minimum of a `where` that does the same."""
    return where.astype(jnp.uint32) << 31


def host_keys(
    packer: Packer, hosts: Load, vm: Load, limits: Limits, opened: Numeric, index: Array, bits: int
) -> Array:
    """`choose_host` on identical hosts as a uint32 for each, since a min is much faster than an argmin.

    A key is (cost, index), with the top bit set where the VM does not fit.
    """
    last_resort = (2**31 - 1 >> bits) - 1
    cost = packer.cost(hosts, vm, limits) + packer.reads_bursts * last_resort // 2  # bursts can be negative
    cost = jnp.where((hosts.cpu == 0) & (index >= opened), last_resort, jnp.clip(cost, 0, last_resort - 1))
    return (cost << bits | index).astype(jnp.uint32) | _top_bit(~fits(hosts, vm, limits))


def choose_host(
    packer: Packer, hosts: Load, vm: Load, limits: Limits, opened: Numeric = 0, barred: Numeric = NO_HOST
) -> Array:
    """The host for one VM, or NO_HOST. The first `opened` count as in use, and `barred` is never chosen."""
    index, vm = jnp.arange(len(hosts.cpu)), jax.tree.map(lambda field: field[..., None], vm)
    if packer in WITH_SMALL_COSTS and not jnp.ndim(limits.cpu):
        bits = bits_for(len(index))
        keys = host_keys(packer, hosts, vm, limits, opened, index, bits)
        best = (keys | _top_bit(index == barred)).min().astype(jnp.int32)
        return jnp.where(best < 0, NO_HOST, best & (1 << bits) - 1)

    cost = packer.cost(hosts, vm, limits)
    chex.assert_equal_shape([cost, index], custom_message="A packer gives one cost for each host.")
    allowed = fits(hosts, vm, limits, limits.cpu == jnp.max(limits.cpu)) & (index != barred)
    in_use = allowed & ((hosts.cpu > 0) | (index < opened))
    cheapest = jnp.argmin(jnp.where(in_use, jnp.nan_to_num(cost.astype(jnp.float32)), jnp.inf))
    return jnp.where(in_use.any(), cheapest, jnp.where(allowed.any(), jnp.argmax(allowed), NO_HOST))
