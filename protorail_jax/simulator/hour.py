"""One cluster through one hour: depart, place, move, then see what the VMs really used."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from protorail_jax.core.arrays import Array, Numeric
from protorail_jax.core.fleet import HOURS_PER_DAY
from protorail_jax.simulator import mover
from protorail_jax.simulator.hosts import NO_HOST, HostCovariance, Limits, Load, committed, totals
from protorail_jax.simulator.packers import BEST_FIT, Packer
from protorail_jax.simulator.packing import Queue, pack

MOVE_UNITS = HOURS_PER_DAY * 1000  # the budget counts in these parts of a move, so that it accrues exactly
# A day's budget and the next hour's must fit int32, so at most about 3,500 moves accrue in an hour.
_MOST_ACCRUED = 2**31 // (HOURS_PER_DAY + 1)


class Site(NamedTuple):
    limits: Limits
    hot: Array  # [H] or [], millicores of use above which a host is hot
    moves_per_mille: Numeric  # [] moves a day for each 1,000 live VMs


class Hour(NamedTuple):
    """What one hour brings, whatever the policy. Sizes are 0 for a VM that is not live."""

    requested: Array  # [V] millicores
    memory: Array  # [V] MiB
    used: Array  # [N, V] millicores in each slot; read only after every decision of the hour
    clear: Array  # [] bool, every VM is placed anew
    burst: Array | None = None  # [V, D] signatures, for the spreading packer
    order: Array | None = None  # [V] VMs that wait are placed by rising order
    queue: Queue | None = None  # in its place: that order worked out beforehand, which spares a sort an hour

    def of_seed(self, seed: Array) -> "Hour":
        queue = self.queue and Queue(self.queue.vms[seed], self.queue.length)
        return self._replace(queue=queue)


class Mode(NamedTuple):
    """What is fixed at compile time."""

    slots: int  # H
    packer: Packer = BEST_FIT
    sticky: bool = False
    always_clear: bool = False  # promises `hour.clear`, and skips dead work
    keep_placements: bool = False
    in_kernel: bool = False  # the replay stands in `as_one_kernel`
    hourly: bool = False  # promises that every hour is a new period, so no rate is carried over
    hours_at_once: int = 1  # more promise `always_clear` and no controller, so that hours are independent


class Cluster(NamedTuple):
    """The state carried from hour to hour."""

    host: Array  # [V]
    move_budget: Array  # [] in MOVE_UNITS


class Outcome(NamedTuple):
    """What happened to one cluster in one hour. A replay stacks each field to [T]."""

    hosts: Array  # in use
    hot: Array  # hosts whose use passed the hot line
    over_cores: Array  # use above the hot line, summed over hosts
    saved_cores: Array  # requested and not reserved
    moves: Array  # VMs that changed host
    memory_bound: Array  # hosts that are fuller in memory than in reserved CPU
    out_of_slots: Array  # bool: some VM fitted none of the H hosts, and the replay is void


def empty_cluster(vms: int) -> Cluster:
    return Cluster(host=jnp.full(vms, NO_HOST, jnp.int32), move_budget=jnp.int32(0))


def reserve(hour: Hour, rate: Array, covariance: tuple[Array, Array] | None = None) -> Load:
    """The VMs' loads at these rates. `covariance` holds the [V, R] `factors` and [V] `own` variance."""
    cpu = jnp.ceil(rate * hour.requested).astype(jnp.int32)
    host_covariance = (
        HostCovariance(covariance[0].T, covariance[1], hour.requested - cpu) if covariance else None
    )
    return Load(cpu, hour.memory, None if hour.burst is None else hour.burst.T, host_covariance)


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


def _queue(hour: Hour, waiting: Array) -> Queue:
    vms = jnp.argsort(jnp.where(waiting, 0 if hour.order is None else hour.order, jnp.inf))
    return Queue(vms, waiting.sum())


def hourly_budget(site: Site, live: Array) -> tuple[Array, Array]:
    """What accrues in an hour, and the most that may be kept, in MOVE_UNITS.

    Unspent moves keep for a day: a platform cannot make a week's migrations in one hour.
    """
    accrued = jnp.minimum(jnp.round(site.moves_per_mille * live.sum()).astype(jnp.int32), _MOST_ACCRUED)
    return accrued, jnp.maximum(accrued * HOURS_PER_DAY, MOVE_UNITS)


def score(hour: Hour, host: Array, hosts: Load, moves: Array, site: Site, in_kernel: bool = False) -> Outcome:
    """A host is hot if its VMs' summed use passes the line in any slot of the hour."""
    over = totals(hour.used, host, len(hosts.cpu), in_kernel).max(axis=0) - site.hot
    reserved = committed(hosts, site.limits)
    return Outcome(
        hosts=jnp.sum(hosts.cpu > 0),
        hot=jnp.sum(over > 0),
        over_cores=jnp.maximum(over, 0).sum() / 1000,
        saved_cores=(hour.requested.sum() - reserved.sum()) / 1000,
        moves=moves,
        memory_bound=jnp.sum(hosts.memory / site.limits.memory > reserved / site.limits.cpu),
        out_of_slots=jnp.any((hour.requested > 0) & (host == NO_HOST)),
    )


def step(cluster: Cluster, hour: Hour, vms: Load, site: Site, mode: Mode) -> tuple[Cluster, Outcome]:
    """One hour on `mode.slots` hosts."""
    limits, live, slots, packer = site.limits, hour.requested > 0, mode.slots, mode.packer
    host = jnp.where(live & ~hour.clear, cluster.host, NO_HOST)
    if mode.always_clear:
        hosts = jax.tree.map(lambda field: jnp.zeros((*field.shape[:-1], slots), field.dtype), vms)
        placed = mover.Placed(host, hosts, jnp.int32(0))
    else:
        hosts = totals(vms, host, slots, mode.in_kernel)
        placed = mover.evict_for_memory(packer, mover.Placed(host, hosts, jnp.int32(0)), vms, limits)

    opened = hour.clear * _hosts_needed(vms, limits, slots) if packer.opens_hosts_first else jnp.int32(0)
    queue = hour.queue or _queue(hour, live & (placed.host == NO_HOST))
    hosts, filled = pack(packer, placed.hosts, placed.host, vms, queue, limits, opened)
    placed = placed._replace(host=filled, hosts=hosts)

    budget = cluster.move_budget
    if mode.sticky:
        accrued, most_kept = hourly_budget(site, live)
        budget += accrued
        # A small cluster saves up only a few moves, and one of them must be free for drains.
        in_hand = jnp.minimum(accrued * mover.RELIEF_RESERVE_HOURS, most_kept - MOVE_UNITS) // MOVE_UNITS
        allowed = budget // MOVE_UNITS
        placed = mover.rebalance(packer, placed, vms, limits, allowed, allowed - in_hand, mode.in_kernel)
        budget = jnp.minimum(budget - placed.moves * MOVE_UNITS, most_kept)
    repacked = jnp.sum(hour.clear & live & (cluster.host != NO_HOST) & (placed.host != cluster.host))
    outcome = score(hour, placed.host, placed.hosts, placed.moves + repacked, site, mode.in_kernel)
    return Cluster(placed.host, budget), outcome
