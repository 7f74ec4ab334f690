"""Scores of the planner's scenarios as a forecast, whatever placement they lead to."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from protorail_jax import planner
from protorail_jax.core.arrays import Array, Tree
from protorail_jax.core.fleet import HOURS_PER_DAY, HOURS_PER_WEEK, Fleet
from protorail_jax.evaluation import playback, protocol
from protorail_jax.planner.scenarios import scenarios_from
from protorail_jax.policy import Beliefs, Policy, Recent, Task
from protorail_jax.simulator.sweep import ClusterHours

SCORES = ("pinball_cores", "coverage")


@functools.partial(jax.jit, static_argnames=("policy", "tuning"))
def _forecast(
    policy: Policy | None, tuning: planner.Tuning, parameters: Tree, recent: Recent, members: Array
) -> tuple[Array, Array]:
    """[G, W] the peak of each group of [G, V] `members` in each hour of the scenarios, and its [W] weight."""
    made = scenarios_from(recent, functools.partial(policy.scenarios, parameters) if policy else None, tuning)
    weights = made.weights(tuning.estimate_half_life_hours)
    return jnp.tensordot(members, made.cores, 1).max(axis=2), weights


def _groups(cluster: ClusterHours) -> np.ndarray:
    """[G, V] the VMs dealt at random, to as many groups as their last week's peak would fill hosts."""
    past, site = cluster.fleet.before(cluster.hours[0]), cluster.task.site
    peak = (past.cpu[:, -HOURS_PER_WEEK:] * past.vcpus[:, -HOURS_PER_WEEK:]).sum(axis=0).max(initial=0)
    count = max(int(np.ceil(peak / (site.hot_threshold * site.host_cores))), 1)
    return np.eye(count, dtype=np.float32)[:, np.random.default_rng(0).permutation(len(past.live)) % count]


def _errors(policy: Policy, state: Any, cluster: ClusterHours) -> np.ndarray:
    """[S, group-hours] by how many cores the true peak passed the forecast's quantile."""
    fleet, task, days = cluster.fleet, cluster.task, slice(None, None, HOURS_PER_DAY)
    daily = ClusterHours(fleet, cluster.hours[days], task, cluster.vms)
    forecasting = playback.forecasting_of(policy, state, task.scenario_source(policy))
    shape = (len(task.seeds), len(daily.hours), len(fleet.live))
    beliefs = jax.tree.map(
        lambda each: np.broadcast_to(each, shape), playback.beliefs_in_force(policy, state, daily)
    )
    past, members, errors = forecasting.past(daily), _groups(daily), np.zeros((shape[0], 0))
    for day, hour in enumerate(daily.hours):
        vcpus, ahead = fleet.vcpus[:, hour], cluster.hours[day * HOURS_PER_DAY :][:HOURS_PER_DAY]
        true = np.tensordot(members * vcpus, fleet.samples[:, ahead], 1).max(axis=2)
        by_seed = []
        for seed in range(shape[0]):
            own: Beliefs = jax.tree.map(lambda each, at=(seed, day): each[at], beliefs)
            given = forecasting.of_seed(seed), past.recent(np.asarray(day), vcpus, own), members
            peaks, weights = jax.device_get(
                _forecast(forecasting.policy, task.tuning or planner.Tuning(), *given)
            )
            quantile = np.quantile(peaks, 1 - task.risk, axis=1, weights=weights, method="inverted_cdf")
            by_seed.append((true - quantile[:, None])[members @ vcpus > 0].ravel())
        errors = np.hstack([errors, by_seed])
    return errors


def forecast_scores(
    policy: Policy, state: Any, fleet: Fleet, hours: np.ndarray, task: Task
) -> dict[str, np.ndarray]:
    """[S] the pinball loss and the coverage of the quantile at 1 − risk, at caution 1.

    Each day's first scenarios are scored on that day's hours. The score is of the hourly peak of random
    groups of VMs that are about a host's size, so it rewards knowing which VMs peak together.
    """
    clusters, parts = protocol.split_clusters(fleet, task.site.max_cluster_vms), []
    for members in clusters:
        own = protocol.cluster_fleet(fleet.before(hours[-1] + 1), members, alone=len(clusters) == 1)
        own_task = task if len(clusters) == 1 else dataclasses.replace(task, memo=None)
        parts.append(_errors(policy, state, ClusterHours(own, hours, own_task, members)))
    errors = np.hstack(parts)
    pinball = np.maximum((1 - task.risk) * errors, -task.risk * errors)
    return dict(zip(SCORES, (pinball.mean(axis=1), (errors <= 1e-3).mean(axis=1)), strict=True))
