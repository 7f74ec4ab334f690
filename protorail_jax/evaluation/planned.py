"""Replaying one policy on one cluster under the planner, at many seeds and cautions."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from protorail_jax import planner
from protorail_jax.core.arrays import Array, Numeric, Tree
from protorail_jax.core.devices import in_threads, jit_small_steps, side_by_side
from protorail_jax.core.errors import InputError
from protorail_jax.core.hosts import Hosts
from protorail_jax.planner.replaying import coarser
from protorail_jax.planner.scenarios import scenarios_from
from protorail_jax.policy import Beliefs, Forecast, Policy
from protorail_jax.settings import SiteOptions
from protorail_jax.simulator.batching import planned_seeds_a_call, planned_shares_a_seed
from protorail_jax.simulator.loop import Replayed
from protorail_jax.simulator.replaying import Lane
from protorail_jax.simulator.sweep import ClusterHours
from protorail_jax.simulator.workload import Workload, workload_of

MOST_HOSTS = 4096


class Forecasting(NamedTuple):
    """A policy that gives the planner its own scenarios."""

    policy: Policy | None = None  # None leaves history's
    parameters: Tree = None  # with a leading seed axis

    def of_seed(self, index: int) -> Tree:
        return jax.tree.map(lambda leaf: leaf[index], self.parameters)

    def past(self, cluster: ClusterHours) -> planner.Past:
        ahead = self.policy.hours_ahead(cluster.task.site) if self.policy else 0
        return jax.device_put(planner.past_of(cluster.fleet, cluster.hours, ahead))


@functools.partial(jax.jit, static_argnames=("policy", "tuning"))
def _usable(
    policy: Policy,
    tuning: planner.Tuning,
    parameters: Tree,
    past: planner.Past,
    vcpus: Array,
    beliefs: Beliefs,
) -> Array:
    """[T] whether one seed's scenarios are numbers with weights, for these [T, V] sizes and beliefs."""
    past = past._replace(cpu=coarser(past.cpu, len(past.window)))

    def at(hour: tuple[Array, Array, Beliefs]) -> Array:
        made = scenarios_from(past.recent(*hour), functools.partial(policy.scenarios, parameters), tuning)
        total = made.cores.sum() + jnp.array(made.top).sum() + made.weights(tuning.half_life_hours).sum()
        return jnp.isfinite(total + jnp.sum(made.surprise)) & jnp.all(made.weight >= 0)

    return jax.lax.map(at, (jnp.arange(len(vcpus)), vcpus, beliefs)) | ~vcpus.any(axis=1)


def check_scenarios(name: str, forecasting: Forecasting, cluster: ClusterHours, beliefs: Beliefs) -> None:
    """Refuses a forecaster that fails in any hour, which a compiled replay could not report."""
    if forecasting.policy is None or forecasting.policy.kind == "bound":
        return
    vcpus, past, task = cluster.fleet.vcpus[:, cluster.hours].T, forecasting.past(cluster), cluster.task
    by_seed = [np.broadcast_to(each, (len(task.seeds), *vcpus.shape)) for each in beliefs]
    for seed, own in enumerate(zip(*by_seed, strict=True)):
        given = forecasting.of_seed(seed), past, vcpus, Beliefs(*own)
        if not _usable(forecasting.policy, task.tuning or planner.Tuning(), *given).all():
            raise InputError(f"Policy {name} gave scenarios that are not numbers, or negative or no weights.")


class _Seed(NamedTuple):
    number: Numeric
    lanes: Lane  # [L]
    knowledge: Any  # its Beliefs where the planner reads the past, else its Forecast
    parameters: Tree  # of a forecaster


@jit_small_steps(static=("site", "tuning", "policy"))
def _replay_seeds(
    seeds: _Seed,
    workload: Workload,
    past: planner.Past | None,
    hosts: Hosts,
    control: Array,  # the risk, the least and most caution, and the moves a day
    site: SiteOptions,
    tuning: planner.Tuning,
    policy: Policy | None,
) -> Replayed:
    """[S, L]. One seed's lanes share their scenarios, which vmap then works out once."""

    def replay(seed: _Seed, lane: Lane) -> Replayed:
        return planner.replay(
            workload,
            past or seed.knowledge,
            hosts,
            jax.random.key(seed.number),
            site,
            risk=control[0],
            caution=lane.caution,
            control=lane.gain > 0,
            caution_range=(control[1], control[2]),
            beliefs=seed.knowledge if past else Beliefs(),
            tuning=tuning,
            moves_per_day=control[3],
            forecaster=functools.partial(policy.scenarios, seed.parameters) if policy else None,
        )

    return side_by_side(lambda seed: jax.vmap(functools.partial(replay, seed))(seed.lanes), seeds)


def _per_vm(forecast: Forecast, cluster: ClusterHours) -> Forecast:
    """Shares a host's deviation among its VMs by their covariance with it, as if hosts were all alike."""
    if forecast.covariance is None:
        return forecast
    (factors, own), site = forecast.covariance, cluster.task.site
    vcpus = np.maximum(cluster.fleet.vcpus[:, cluster.hours].T, 1e-3)
    hosts = np.ceil(2 * (forecast.base * vcpus).sum(axis=1, keepdims=True) / site.host_cores).clip(1)
    with_host = np.einsum("tvr,tr->tv", factors, factors.sum(axis=1)) / hosts + own
    deviation = np.sqrt(np.maximum(with_host.sum(axis=1, keepdims=True) / hosts, 1e-9))
    return Forecast(forecast.base, forecast.sigmas * np.maximum(with_host, 0) / deviation / vcpus)


def _first_slots(cluster: ClusterHours, workload: Workload, cores: Array) -> int:
    """Hosts that most likely hold `cores` and the memory. Few distinct values mean few compilations."""
    site = cluster.task.site
    by_memory = workload.memory_gb.sum(axis=1).max() / site.host_memory_gb
    needed = (
        int(
            1.15 * max(cores.max() / (min(site.admit_share, site.hot_threshold) * site.host_cores), by_memory)
        )
        + 4
    )
    return needed + -needed % max((1 << needed.bit_length()) // 4, 8)


def sweep_planned(
    cluster: ClusterHours,
    knowledge: Forecast | Beliefs,
    lanes: Lane,
    caution_range: tuple[float, float],
    forecasting: Forecasting = Forecasting(),
) -> Replayed:
    """[L] lanes with their placements. With Beliefs it reads history, and with a Forecast only rates."""
    fleet, hours, task = cluster.fleet, cluster.hours, cluster.task
    # The planner gets these as arrays or not at all, and a change would compile anew.
    site = dataclasses.replace(
        task.site, packer="best_fit", host_cores=48, host_memory_gb=1024, moves_per_day=0
    )
    workload, shape = workload_of(fleet, hours, site), (len(task.seeds), len(hours), len(fleet.live))
    if isinstance(knowledge, Beliefs):
        knowledge = Beliefs(*map(np.asarray, knowledge, (np.float32, np.int32, np.float32)))
        past = forecasting.past(cluster)
        # The slots only bound the search, and too few are doubled, so a look at the test changes no result.
        cores = (fleet.cpu * fleet.vcpus).sum(axis=0) * lanes.caution.max()
    else:
        base, margin, floor = (np.asarray(part, np.float32) for part in _per_vm(knowledge, cluster)[:3])
        past, knowledge = None, Forecast(base, margin, floor)
        # With one scenario spare slots cost little, and then all policies share one compilation.
        cores = workload.vcpus.sum(axis=1)
    first_slots, workload = _first_slots(cluster, workload, cores), jax.device_put(workload)

    shares = planned_shares_a_seed(np.asarray(lanes.seed)) if past else 1
    group = lanes.seed * shares + np.argsort(np.argsort(lanes.seed, kind="stable")) % shares
    indices, counts = np.unique(group, return_counts=True)
    # Calibration has one lane fewer than the test, and a copy costs less than compiling.
    width = counts.max() + (0 if past else -counts.max() % 3)

    def seed_at(own_group: int) -> _Seed:
        index, padded = own_group // shares, np.resize(np.flatnonzero(group == own_group), width)
        own = jax.tree.map(lambda field: np.broadcast_to(field, shape)[index], knowledge)
        own_lanes = Lane(*(field[padded].astype(np.float32) for field in lanes))
        return _Seed(
            np.int32(task.seeds[index]),
            own_lanes,
            own if past else Forecast(*own[:3]),
            forecasting.of_seed(index),
        )

    def of_seeds(some: np.ndarray) -> Replayed:
        seeds, slots = jax.tree.map(lambda *fields: np.stack(fields), *map(seed_at, some)), first_slots
        while slots <= MOST_HOSTS:
            hosts = Hosts.alike(slots, task.site.host_cores, task.site.host_memory_gb)
            control = np.array([task.risk, *caution_range, task.site.moves_per_day], np.float32)
            replayed = jax.device_get(
                _replay_seeds(
                    seeds,
                    workload,
                    past,
                    hosts,
                    control,
                    site,
                    task.tuning or planner.Tuning(),
                    forecasting.policy,
                )
            )
            if replayed.outcome.hosts.max() < slots and not replayed.outcome.out_of_slots.any():
                return replayed
            slots *= 2
        raise InputError(f"A cluster needs over {MOST_HOSTS:,} hosts, too many; lower --max_cluster_vms.")

    most = planned_seeds_a_call(width)
    replays = in_threads(of_seeds, np.split(indices, range(most, len(indices), most)))
    asked, restore = np.arange(width) < counts[:, None], np.argsort(np.argsort(group, kind="stable"))
    return jax.tree.map(lambda *fields: np.concatenate(fields)[asked][restore], *replays)
