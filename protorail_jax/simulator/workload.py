"""A fleet's hours and a site's options in the simulator's integer form."""

from typing import NamedTuple

import numpy as np

from protorail_jax.core.arrays import Array, Numeric, namespace
from protorail_jax.core.comovement import comovement
from protorail_jax.core.fleet import HOURS_PER_WEEK, Fleet
from protorail_jax.core.hosts import Hosts
from protorail_jax.settings import SiteOptions
from protorail_jax.simulator.hosts import Limits
from protorail_jax.simulator.hour import Changes, Hour, Queue, Site
from protorail_jax.simulator.packers import packer_of

BURST_FACTORS = 5
BURST_REFRESH_HOURS = 6
BURST_UNITS_PER_CORE = 16
MOST_BURST_UNITS = 1024  # for a whole host, so that products fit the packer's keys
# Any VM may wake up, so a share of its size counts as bursting with every other VM.
DORMANT_SHARE = 0.1
# A burst that was rare last week barely shows in a covariance, so a share of the week's peak counts too.
PEAK_SHARE = 0.5
LARGE_SHARE = 0.2  # of a host's cores; a larger VM may fit nowhere if it comes late


class Workload(NamedTuple):
    """The sizes and usage of one cluster's V VMs over T hours, as a replay takes them."""

    vcpus: Array  # [T, V], 0 where the VM is not live
    cpu: Array  # [T, V] use as a share of the vCPUs; or [T, N, V], in each slot of the hour
    memory_gb: Array  # [T, V]
    burst: Array | None = None  # [T, V, D] signatures, for a packer that reads bursts
    priority: Array | None = None  # [T, V] whole numbers; of the VMs that wait, the highest are placed first


def millicores(cores: Numeric) -> Array:
    xp = namespace(cores)
    return xp.rint(xp.asarray(cores, float) * 1000).astype(np.int32)


def mebibytes(gigabytes: Numeric) -> Array:
    """Hosts and VMs round alike: a VM that fitted no host would be evicted for ever."""
    xp = namespace(gigabytes)
    return xp.ceil(xp.asarray(gigabytes, np.float32) * 1024).astype(np.int32)


def site_of(options: SiteOptions, hosts: Hosts | None = None) -> Site:
    """For a table of `hosts`, or else for identical ones of the options' size."""
    cores, memory_gb = hosts or (options.host_cores, options.host_memory_gb)
    limits = Limits(millicores(options.admit_share * cores), mebibytes(memory_gb), np.float32(0))
    moves_kept = np.int32(2 if options.placement == "planned" else 1)  # the planner's swap takes two
    hot = millicores(options.hot_threshold * cores)
    return Site(limits, hot, np.float32(options.moves_per_day * 1000), moves_kept)


def new_periods(hours: np.ndarray, period_hours: int) -> np.ndarray:
    """[T] bool: the first of `hours` in each period."""
    return np.diff((hours - hours[0]) // period_hours, prepend=-1) > 0


def burst_signatures(fleet: Fleet, hours: np.ndarray, site: SiteOptions) -> np.ndarray:
    """[T, V, D] int32, from the week before: two VMs' dot product is how much they load a host together.

    It is the mean product of their use, plus terms for their peaks and sizes.
    """
    fleet, hours = fleet._replace(fine_cpu=None).without_gaps(hours)
    signatures = np.zeros((len(hours), len(fleet.live), BURST_FACTORS + 3), np.float32)
    for t, (hour, refresh) in enumerate(zip(hours, new_periods(hours, BURST_REFRESH_HOURS), strict=True)):
        if refresh:
            mean, factors, _ = comovement(fleet, hour, HOURS_PER_WEEK, BURST_FACTORS)
            peak = fleet.cpu[:, max(hour - HOURS_PER_WEEK, 0) : hour].max(axis=1, initial=0)
            seen = np.column_stack([PEAK_SHARE * peak * fleet.vcpus[:, hour], mean, factors])
        signatures[t, :, 1:] = seen * fleet.live[:, hour, None]
    signatures[..., 0] = DORMANT_SHARE * fleet.vcpus[:, hours].T
    return np.rint(signatures * min(BURST_UNITS_PER_CORE, MOST_BURST_UNITS / site.host_cores)).astype(
        np.int32
    )


def _queues(waiting: Array, priority: Numeric, seeds: tuple[int, ...]) -> Queue:
    """[T, S, V]: waiting VMs first, by priority, then in the seed's order."""
    hours, vms = waiting.shape
    queue = np.empty((hours, len(seeds), vms), np.int32)
    rank = np.where(waiting, np.negative(priority), 1).astype(np.int16)
    for s, seed in enumerate(seeds):
        # Sorting draws, unlike a permutation, orders the same VMs alike however many follow them.
        order = np.argsort(np.random.default_rng(seed).random(vms))
        queue[:, s] = order[np.argsort(rank[:, order], axis=1, kind="stable")]
    return Queue(queue, waiting.sum(axis=1, dtype=np.int32))


def _changes(live: Array, memory: Array) -> Changes:
    """Stacked over T. The last hour has none."""
    departs, gain = live[:-1] & ~live[1:], np.diff(memory, axis=0)
    hour, vm = np.nonzero(departs | live[:-1] & (gain != 0))
    rows, position = np.zeros((*live.shape, 3), np.int32), np.arange(len(hour)) - np.searchsorted(hour, hour)
    rows[hour, position] = np.column_stack([vm, gain[hour, vm], -1 * departs[hour, vm]])
    return Changes(rows, np.bincount(hour, minlength=len(live)).astype(np.int32))


def spread_priority(requested: Array, burst: np.ndarray, site: SiteOptions) -> np.ndarray:
    """Large VMs first, then the longest signatures, in classes a fifth wide that the seed orders."""
    length = np.sqrt(np.square(burst, dtype=np.float32).sum(axis=-1))
    return 256 * (requested > millicores(LARGE_SHARE * site.host_cores)) + np.floor(4 * np.log2(1 + length))


def workload_of(fleet: Fleet, hours: np.ndarray, options: SiteOptions = SiteOptions()) -> Workload:
    """Cuts a replay's workload out of a fleet. Call it outside `jit`.

    Args:
        fleet: The VMs of one cluster.
        hours: [T] ascending indices of the fleet's hours.
        options: Those of the replay. If its packer reads bursts, they are estimated from earlier hours.
    """
    live = fleet.live[:, hours].T
    vcpus = np.where(live, np.maximum(fleet.vcpus[:, hours].T, 0.001), 0)
    cpu = np.moveaxis((fleet.cpu if fleet.fine_cpu is None else fleet.fine_cpu)[:, hours], 0, -1)
    workload = Workload(vcpus, cpu, fleet.memory_gb[:, hours].T)
    if not packer_of(options.packer).reads_bursts:
        return workload
    burst = burst_signatures(fleet, hours, options)
    return workload._replace(burst=burst, priority=spread_priority(millicores(vcpus), burst, options))


def in_integers(workload: Workload, clear: Array) -> Hour:
    """Stacked over T."""
    xp, requested = namespace(workload.vcpus, workload.cpu), millicores(workload.vcpus)
    shares = workload.cpu.reshape(len(requested), -1, requested.shape[1])
    used = xp.rint(shares * requested[:, None].astype(np.float32)).astype(np.int32)
    return Hour(requested, mebibytes(workload.memory_gb) * (requested > 0), used, clear, workload.burst)


def hours_of(fleet: Fleet, hours: np.ndarray, site: SiteOptions, seeds: tuple[int, ...]) -> Hour:
    """The `hours` of one cluster, with each seed's queues."""
    workload, live = workload_of(fleet, hours, site), fleet.live[:, hours].T
    clear = new_periods(hours, site.period_hours) if site.placement == "repack" else hours == hours[0]
    waiting = live & (clear[:, None] | ~np.roll(live, 1, axis=0))
    queue = _queues(waiting, 0 if workload.priority is None else workload.priority, seeds)
    table = in_integers(workload, clear)
    return table._replace(queue=queue, changes=_changes(live, table.memory))
