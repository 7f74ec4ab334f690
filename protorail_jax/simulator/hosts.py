"""What hosts hold and admit.

CPU is in millicores and memory in MiB, both int32, so that fits and ties agree on every device.
VMs and hosts are always the last axis, which is the one that CPUs vectorise.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from protorail_jax.core.arrays import Array, Numeric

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


def add(hosts: Load, host: Array, vm: Load, sign: int = 1) -> Load:
    """Puts `vm` on `host`, or takes it off. A one-hot update, because a scatter is slow inside loops."""
    here = np.arange(len(hosts.cpu)) == host
    return jax.tree.map(
        lambda held, brought: jnp.where(here, held + sign * brought[..., None], held), hosts, vm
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


def _vm_by_vm(combine: Callable[[Any, Any], Any], vms: Any, host: Array, capacity: int) -> Any:
    """Combines the VMs of each host in a loop, since a loop compiled as one kernel cannot scatter."""
    last_row = 2 ** capacity.bit_length() - 1  # NO_HOST is masked to it, which spares a check of bounds

    def take_in(held: Any, vm: tuple[Array, Any]) -> tuple[Any, None]:
        at, brought = vm[0].astype(jnp.uint32) & last_row, vm[1]
        held = lax.optimization_barrier(held)  # or JAX 0.12 fuses unrolled steps, and copies the rows
        row = combine(row_of(held, at), brought)
        return jax.tree.map(lambda rows, row: with_row(rows, at, row), held, row), None

    def take_block(start: Numeric, count: int, held: Any) -> Any:
        block = jax.tree.map(
            lambda rows: lax.dynamic_slice_in_dim(rows, start, count, allow_negative_indices=False),
            (host, vms),
        )
        return lax.scan(take_in, held, block, unroll=count == size)[0]

    size = min(len(host) // 32 + 1, 16)  # of a block, which is unrolled; a small cluster compiles less
    vms, (blocks, rest) = jax.tree.map(jnp.transpose, vms), divmod(len(host), size)
    held = jax.tree.map(lambda rows: jnp.zeros((last_row + 1, *rows.shape[1:]), rows.dtype), vms)
    held = lax.fori_loop(0, blocks, lambda block, held: take_block(block * size, size, held), held)
    return jax.tree.map(lambda rows: rows[:capacity].T, take_block(blocks * size, rest, held))


def joined(hosts: Any, vm: Any) -> Any:
    return jax.tree.map(jnp.add, hosts, vm)


def totals(vms: Any, host: Array, capacity: int, in_kernel: bool = False) -> Any:
    """Sums each [..., V] field by host; VMs on NO_HOST count nowhere."""
    if in_kernel:
        return _vm_by_vm(joined, vms, host, capacity)
    return jax.tree.map(lambda field: jax.ops.segment_sum(field.T, host, capacity).T, vms)


def count_and_largest(sizes: Array, host: Array, capacity: int, in_kernel: bool) -> tuple[Array, Array]:
    """[H] the VMs on each host, and the largest of their [V] sizes."""
    if in_kernel:
        return _vm_by_vm(
            lambda held, vm: (held[0] + 1, jnp.maximum(held[1], vm[1])), (sizes, sizes), host, capacity
        )
    return totals(jnp.ones_like(sizes), host, capacity), jax.ops.segment_max(sizes, host, capacity)
