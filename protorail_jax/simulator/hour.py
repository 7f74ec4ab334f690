"""What one hour brings to a cluster, and what comes of it."""

from typing import NamedTuple

import jax.numpy as jnp

from protorail_jax.core.arrays import Array, Numeric
from protorail_jax.simulator.hosts import HostCovariance, Limits, Load


class Site(NamedTuple):
    limits: Limits
    hot: Array  # [H] or [], millicores of use above which a host is hot
    moves_per_mille: Numeric  # [] moves a day for each 1,000 live VMs
    moves_kept: Numeric  # [] that may be saved up, however small the cluster


class Queue(NamedTuple):
    vms: Array  # [V] the first `length` are to be placed, in order
    length: Array  # []


class Changes(NamedTuple):
    """The live VMs that depart after an hour, or whose memory then changes."""

    rows: Array  # [V, 3] the first `length` hold a VM, the MiB that it gains, and -1 if it departs or else 0
    length: Array  # []


class Hour(NamedTuple):
    """What one hour brings, whatever the policy. Sizes are 0 for a VM that is not live."""

    requested: Array  # [V] millicores
    memory: Array  # [V] MiB
    used: Array  # [N, V] millicores in each slot; read only after every decision of the hour
    clear: Array  # [] bool, every VM is placed anew
    burst: Array | None = None  # [V, D] signatures, for the spreading packer
    order: Array | None = None  # [V] VMs that wait are placed by rising order
    queue: Queue | None = None  # in its place: that order worked out beforehand, which spares a sort an hour
    changes: Changes | None = None  # spares a pass over the VMs an hour


class Outcome(NamedTuple):
    """What happened to one cluster in one hour. A replay stacks each field to [T]."""

    hosts: Array  # in use
    hot: Array  # hosts whose use passed the hot line
    over_cores: Array  # use above the hot line, summed over hosts
    saved_cores: Array  # requested and not reserved
    moves: Array  # VMs that changed host
    memory_bound: Array  # hosts that are fuller in memory than in reserved CPU
    out_of_slots: Array  # bool: some VM had no host or a limit was broken, now or before; the replay is void


def reserve(hour: Hour, rate: Numeric, covariance: tuple[Array, Array] | None = None) -> Load:
    """The VMs' loads at these rates. `covariance` holds the [V, R] `factors` and [V] `own` variance."""
    cpu = jnp.ceil(rate * hour.requested).astype(jnp.int32)
    host_covariance = (
        HostCovariance(covariance[0].T, covariance[1], hour.requested - cpu) if covariance else None
    )
    return Load(cpu, hour.memory, None if hour.burst is None else hour.burst.T, host_covariance)
