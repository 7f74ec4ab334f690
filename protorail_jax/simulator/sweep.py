"""Replaying policies at many cautions: sizing the host slots and feeding lanes in chunks."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from protorail_jax.core.arrays import Numeric
from protorail_jax.core.devices import in_threads, one_cpu_device
from protorail_jax.core.errors import InputError
from protorail_jax.core.fleet import Fleet
from protorail_jax.policy import Forecast, Task
from protorail_jax.simulator import batching, workload
from protorail_jax.simulator.control import Control
from protorail_jax.simulator.hosts import VARIANCE_UNIT
from protorail_jax.simulator.hour import Hour
from protorail_jax.simulator.loop import Replayed
from protorail_jax.simulator.packers import PACKERS, bits_for, packer_of
from protorail_jax.simulator.replaying import Inputs, Lane, Mode, Rates, replay_lanes


@dataclasses.dataclass(frozen=True)
class ClusterHours:
    """Some hours of one cluster, on which any number of policies can be replayed."""

    fleet: Fleet
    hours: np.ndarray
    task: Task
    vms: np.ndarray | None = None  # their indices in the trace, if it has other VMs too


def _stack(clusters: Sequence[Any], width: int) -> Any:
    """Gives pytrees a leading axis of `width`, which copies of the last one fill."""
    filled = [*clusters, *[clusters[-1]] * (width - len(clusters))]
    return jax.tree.map(
        lambda *fields: np.stack(fields) if width > 1 else np.asarray(fields[0])[None], *filled
    )


@dataclasses.dataclass(frozen=True)
class ClusterBatch:
    """Clusters that are replayed in one call. They have the same hours, task and number of VMs."""

    clusters: Sequence[ClusterHours]
    width: int  # C, at least their number

    @functools.cached_property
    def stacked(self) -> Hour:
        parts = [workload.hours_of(s.fleet, s.hours, s.task.site, s.task.seeds) for s in self.clusters]
        return jax.device_put(_stack(parts, self.width))

    @functools.cached_property
    def requests(self) -> tuple[np.ndarray, float, float]:
        """[C, T, V] CPU, at most a host's; and the most CPU and memory that a cluster asks for at once."""
        most = workload.site_of(self.clusters[0].task.site).limits.cpu
        cpu, memory = np.minimum(np.asarray(self.stacked.requested), most), np.asarray(self.stacked.memory)
        return cpu.astype(np.float32), cpu.sum(axis=-1).max(), memory.sum(axis=-1).max()

    @functools.cached_property
    def _reduced(self) -> dict[bytes, "ClusterBatch"]:
        return {}

    def during(self, hours: np.ndarray) -> "ClusterBatch":
        """At some of its hours, with no data after them."""
        parts = [
            dataclasses.replace(each, fleet=each.fleet.before(hours[-1] + 1), hours=hours)
            for each in self.clusters
        ]
        return ClusterBatch(parts, self.width)

    def without(self, absent: Sequence[np.ndarray]) -> "ClusterBatch":
        """With some VMs not live, by a [T, V] mask for each cluster. Equal masks give the same batch."""
        if not any(mask.any() for mask in absent):
            return self

        def reduced(cluster: ClusterHours, mask: np.ndarray) -> ClusterHours:
            live = cluster.fleet.live.copy()
            live[:, cluster.hours] &= ~mask.T
            return dataclasses.replace(cluster, fleet=cluster.fleet._replace(live=live))

        batch = ClusterBatch(list(map(reduced, self.clusters, absent)), self.width)
        return self._reduced.setdefault(np.packbits(absent).tobytes(), batch)


class Swept(NamedTuple):
    """One policy's part in a replay of a batch."""

    forecasts: Sequence[Forecast]  # one for each cluster
    lanes: Lane
    caution_range: tuple[float, float] = (0.0, np.inf)  # within which a controller keeps its caution
    floor_from: float = np.inf  # as in `Forecast.rate`


def _filled(values: Numeric, *shape: int) -> np.ndarray:
    """Broadcast. A single number is made a row first, or `device_put` would copy it cell by cell."""
    rows = values if np.ndim(values) else np.full(shape[-1], values)
    return np.broadcast_to(np.asarray(rows, np.float32), shape)


def _rates(cluster: ClusterHours, forecast: Forecast) -> Rates:
    task, hours, vms = cluster.task, len(cluster.hours), len(cluster.fleet.live)

    def by_hour(values: Numeric) -> np.ndarray:
        return _filled(values, len(task.seeds), hours, vms).swapaxes(0, 1)

    covariance = None
    if forecast.covariance is not None:
        own = np.rint(forecast.covariance.own * (1000**2 / VARIANCE_UNIT)).astype(np.int32)
        covariance = (workload.millicores(forecast.covariance.factors), own)
    new_period = workload.new_periods(cluster.hours, task.site.period_hours)
    floor = _filled(forecast.floor, hours, vms)
    return Rates(by_hour(forecast.base), by_hour(forecast.margin), floor, new_period, covariance)


def _inputs(batch: ClusterBatch, policy: Swept) -> Inputs:
    task = batch.clusters[0].task
    site = workload.site_of(task.site)
    control = Control(*np.array([task.risk, *policy.caution_range, policy.floor_from], np.float32))
    each = [
        (
            _rates(cluster, forecast),
            site._replace(limits=site.limits._replace(sigmas=np.float32(forecast.sigmas))),
            control,
        )
        for cluster, forecast in zip(batch.clusters, policy.forecasts, strict=True)
    ]
    return Inputs(batch.stacked, *_stack(each, batch.width))


def _first_slots(batch: ClusterBatch, inputs: Inputs, caution: float, sticky: bool) -> int:
    """Host slots that most likely hold every cluster. Few distinct values mean few compilations."""
    # Spare slots cost little when few VMs are placed an hour, so then one size serves every policy.
    (requested, by_cpu, by_memory), rates, limits = batch.requests, inputs.rates, inputs.site.limits
    if not sticky:
        rate = np.clip(rates.base[:, :, 0] + caution * rates.margin[:, :, 0], rates.floor, 1)
        reserved = np.einsum("ctv,ctv->ct", requested, rate)
        if rates.covariance is not None:
            deviation = np.linalg.norm(rates.covariance[0].sum(axis=2), axis=-1)
            reserved += 1.2 * caution * np.reshape(limits.sigmas, (-1, 1)) * deviation
        by_cpu = reserved.max()
    needed = int(1.05 * max(by_cpu / limits.cpu[0], by_memory / limits.memory[0])) + 1
    power_of_two = max(32, 1 << needed.bit_length())
    return power_of_two * 3 // 4 if not sticky and 32 <= needed < power_of_two * 3 // 4 else power_of_two


def _sweep_alike(batch: ClusterBatch, policies: Sequence[Swept], keep_placements: bool) -> list[Replayed]:
    """For policies whose forecasts and lanes stack, so that they share every call."""
    site = batch.clusters[0].task.site
    each = [_inputs(batch, policy) for policy in policies]
    inputs = jax.device_put(Inputs(batch.stacked, *_stack([own[1:] for own in each], len(each))))
    sticky, hourly = site.placement == "sticky", site.period_hours == 1
    always_clear = hourly and not sticky
    packer = packer_of(site.packer)
    in_kernel = one_cpu_device() and packer in PACKERS.values()  # a user's own may sort or scatter
    seed, *floats = _stack([jax.tree.map(np.asarray, policy.lanes) for policy in policies], len(policies))
    # Lanes of like caution need about as many hosts, so they share a call.
    order = np.argsort(floats[0], axis=1, kind="stable")
    lanes, count = Lane(seed.astype(np.int32), *np.asarray(floats, np.float32)), order.shape[1]
    width, calls = batching.lanes_and_calls(count, in_kernel, keep_placements)
    clusters, hours, vms = inputs.hours.requested.shape
    independent = always_clear and not lanes.gain.any()
    at_once = batching.hours_a_step(hours, clusters * width * vms) if independent else 1

    @functools.cache
    def first_slots(*cautions: float) -> int:
        return max(map(functools.partial(_first_slots, batch, sticky=sticky), each, cautions))

    def replay_chunk(positions: np.ndarray) -> Replayed:
        chunk = order[:, np.resize(positions, width)]
        padded = Lane(*(np.take_along_axis(field, chunk, axis=1) for field in lanes))
        slots = first_slots(*padded.caution.max(axis=1) * (not sticky))  # sticky slots ignore the caution
        while (int(each[0].site.limits.cpu[0]) + 2) << bits_for(slots) < 2**31:
            mode = Mode(
                slots, packer, sticky, always_clear, keep_placements or in_kernel, in_kernel, hourly, at_once
            )
            part = jax.device_get(replay_lanes(padded, inputs, np.int32(len(positions)), mode))
            part = part if keep_placements else part._replace(host=None, rate=None)
            # With every slot in use, relief may have found no host to open.
            if not part.outcome.out_of_slots.any() and not (sticky and part.outcome.hosts.max() == slots):
                return jax.tree.map(lambda field: field[:, :, : len(positions)], part)
            slots *= 2
        raise InputError(f"A cluster needs about {slots:,} hosts, too many; lower --max_cluster_vms.")

    parts = in_threads(replay_chunk, np.array_split(np.arange(count), calls))
    whole = jax.tree.map(lambda *fields: np.concatenate(fields, axis=2)[:, : len(batch.clusters)], *parts)
    return [
        jax.tree.map(lambda field, at=at, back=back: field[at].take(back, axis=1), whole)
        for at, back in enumerate(np.argsort(order, axis=1))
    ]


def sweep_policies(
    batch: ClusterBatch, policies: Sequence[Swept], keep_placements: bool = False
) -> list[Replayed]:
    """[C, L, T] for each policy. As many as stack are replayed in the same calls."""
    alike, replayed = collections.defaultdict(list), {}
    for index, (forecasts, lanes, caution_range, floor_from) in enumerate(policies):
        ranks = {np.shape(each.covariance.factors) if each.covariance else None for each in forecasts}
        if len(ranks) == 1:
            alike[ranks.pop(), len(lanes.seed)].append(index)
        else:  # not even its own covariances stack
            pairs = zip(batch.clusters, forecasts, strict=True)
            alone = [sweep(*pair, lanes, caution_range, keep_placements, floor_from) for pair in pairs]
            replayed[index] = _stack(alone, len(alone))
    for indices in alike.values():
        together = _sweep_alike(batch, [policies[index] for index in indices], keep_placements)
        replayed.update(zip(indices, together, strict=True))
    return [replayed[index] for index in range(len(policies))]


def sweep(
    cluster: ClusterHours,
    forecast: Forecast,
    lanes: Lane,
    caution_range: tuple[float, float] = (0.0, np.inf),
    keep_placements: bool = False,
    floor_from: float = np.inf,
) -> Replayed:
    """Replays [L] `lanes`. A controller keeps its caution within `caution_range`."""
    (replayed,) = sweep_policies(
        ClusterBatch([cluster], 1), [Swept([forecast], lanes, caution_range, floor_from)], keep_placements
    )
    return jax.tree.map(lambda field: field[0], replayed)
