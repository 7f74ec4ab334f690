"""What hosts hold and admit.

CPU is in millicores and memory in MiB, both int32, so that fits and ties agree on every device.
VMs and hosts are always the last axis, which is the one that CPUs vectorise.
"""

import itertools
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from protorail_jax.core.arrays import Array, Numeric
from protorail_jax.core.devices import under_vmap

TreeT = TypeVar("TreeT")
NO_HOST = -1
VARIANCE_UNIT = 100.0  # millicores² in one count of HostCovariance.own, so that a host's sum fits int32


class HostCovariance(NamedTuple):
    """The additive terms of host-level admission (see `policy.Covariance`)."""

    factors: Array  # [R, N] millicores
    own: Array  # [N] in VARIANCE_UNIT
    headroom: Array  # [N] millicores requested but not reserved


class Load(NamedTuple):
    """The CPU and memory that N VMs reserve, or that N hosts hold. A host's load is the sum of its VMs'."""

    cpu: Array  # [N] millicores; at least 1 for a live VM, so a host is in use exactly when it is positive
    memory: Array  # [N] MiB
    burst: Array | None = None  # [D, N] signature, for a packer that reads bursts
    covariance: HostCovariance | None = None
    vms: Array | None = None  # [N] how many, in a replay that moves or tallies them
    used: Array | None = None  # [slots, N] millicores; only in a kernel, where no user's packer can read it


class Limits(NamedTuple):
    """The most load that hosts admit: [H] each, or [] where all hosts are alike."""

    cpu: Array  # millicores
    memory: Array  # MiB
    sigmas: Numeric = 0.0  # [] standard deviations held back, where loads have a covariance


def committed(load: Load, limits: Limits) -> Array:
    """[N] the CPU that counts against the admission limit."""
    if load.covariance is None:
        return load.cpu
    variance = (
        sum(jnp.square(load.covariance.factors.astype(jnp.float32))) + VARIANCE_UNIT * load.covariance.own
    )
    held_back = jnp.ceil(limits.sigmas * jnp.sqrt(variance)).astype(jnp.int32)
    return load.cpu + jnp.minimum(held_back, load.covariance.headroom)


def _add_by_mask(hosts: TreeT, host: Array, vm: TreeT, sign: Numeric) -> TreeT:
    here = np.arange(len(jax.tree.leaves(hosts)[0])) == host
    return jax.tree.map(
        lambda held, brought: jnp.where(here, held + sign * brought[..., None], held), hosts, vm
    )


@under_vmap(_add_by_mask)  # since an update in place would be a scatter, which is slow inside loops
def add(hosts: TreeT, host: Array, vm: TreeT, sign: Numeric) -> TreeT:
    """Puts `vm` on `host` with a `sign` of 1, or takes it off with -1. NO_HOST changes nothing."""
    at, sign = host.astype(jnp.uint32), sign * (host != NO_HOST)  # unsigned, it has one bound to check
    return jax.tree.map(
        lambda held, brought: with_one(held, at, load_of(held, at) + sign * brought), hosts, vm
    )


def load_of(loads: Any, index: Array) -> Any:
    """One VM or host of each [..., N] field."""

    def pick(field: Array) -> Array:
        return lax.dynamic_index_in_dim(field, index, field.ndim - 1, False, allow_negative_indices=False)

    return jax.tree.map(pick, loads)


def with_one(field: Array, index: Array, value: Array) -> jax.Array:
    """Sets [..., index]. Unlike `at`, it is no scatter, and so may stand in `as_one_kernel`."""
    return lax.dynamic_update_index_in_dim(field, value, index, field.ndim - 1, allow_negative_indices=False)


def row_of(tables: TreeT, index: Numeric) -> TreeT:
    """One row of each [N, ...] field. An index past the end gives the last."""
    return jax.tree.map(
        lambda field: lax.dynamic_index_in_dim(field, index, 0, False, allow_negative_indices=False), tables
    )


def with_row(table: Array, index: Array, row: Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(
        table, row.astype(table.dtype), index, 0, allow_negative_indices=False
    )


def first_least(values: Array) -> Array:
    """`argmin` as two plain minima, which a CPU takes in vectors."""
    return jnp.where(values == values.min(), jnp.arange(len(values)), len(values)).min()


def _vm_by_vm(vms: Any, host: Array, capacity: int) -> Any:
    """`totals` of int32 [V] or [rows, V] fields in a loop, since a single kernel cannot scatter."""
    fields, structure = jax.tree.flatten(vms)
    last = 2 ** capacity.bit_length() - 1  # NO_HOST is masked to it, which spares a check of bounds
    first_rows = np.cumsum([0, *(field.size // len(host) for field in fields)], dtype=np.uint32)

    def take_block(start: Numeric, count: int, held: Array) -> Array:
        hosts, *blocks = (lax.dynamic_slice_in_dim(each, start, count, -1) for each in (host, *fields))
        blocks = list(map(jnp.atleast_2d, blocks))
        for vm, (row, block) in itertools.product(range(count), zip(first_rows, blocks, strict=False)):
            # Neighbours add to two tables, so that neither waits for the other's sum.
            at = np.uint32(vm % 2), row, hosts[vm].astype(jnp.uint32) & last
            held = lax.optimization_barrier(held)  # or JAX 0.12 fuses unrolled steps, and copies the table
            sums = lax.dynamic_slice(held, at, (1, len(block), 1)) + block[None, :, vm : vm + 1]
            held = lax.dynamic_update_slice(held, sums, at)
        return held

    # Of a block, which is unrolled. Few VMs, or many rows, would not repay compiling a long one.
    size = min(len(host) // 32 + 1, 16 if first_rows[-1] <= 2 else 4)
    (blocks, rest), held = divmod(len(host), size), jnp.zeros((2, first_rows[-1], last + 1), jnp.int32)
    held = lax.fori_loop(0, blocks, lambda at, held: take_block(jnp.uint32(at) * size, size, held), held)
    one, other = take_block(blocks * size, rest, held)[..., :capacity]
    sums = zip(jnp.split(one + other, first_rows[1:-1]), fields, strict=True)
    return jax.tree.unflatten(structure, [own.reshape(*field.shape[:-1], capacity) for own, field in sums])


def joined(hosts: Any, vm: Any) -> Any:
    return jax.tree.map(jnp.add, hosts, vm)


def totals(vms: Any, host: Array, capacity: int, in_kernel: bool = False) -> Any:
    """Sums each [..., V] field by host; VMs on NO_HOST count nowhere."""
    if in_kernel:
        return _vm_by_vm(vms, host, capacity)
    return jax.tree.map(lambda field: jax.ops.segment_sum(field.T, host, capacity).T, vms)
