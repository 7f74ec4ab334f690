"""A stretch of hours on which policies are replayed, a batch of clusters at a time."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from protorail_jax.baselines.simple_rules import FixedRate
from protorail_jax.core.arrays import Array
from protorail_jax.core.devices import in_threads
from protorail_jax.core.errors import InputError
from protorail_jax.core.fleet import Fleet
from protorail_jax.core.memo import Memo
from protorail_jax.core.padding import padded_fleet, staggered
from protorail_jax.core.progress import silent
from protorail_jax.core.spreading import Spread
from protorail_jax.core.votes import extra_share
from protorail_jax.evaluation import frontier, metrics, protocol
from protorail_jax.evaluation.advised import advised, votes_on
from protorail_jax.evaluation.planned import Forecasting, check_scenarios, sweep_planned
from protorail_jax.evaluation.restarts import at_restarts
from protorail_jax.learning.prototype_policy import PrototypePolicy
from protorail_jax.policy import Beliefs, Forecast, Policy, ScenarioSource, Task, pool_by_service
from protorail_jax.simulator.batching import Call, plan_batches, policies_a_call
from protorail_jax.simulator.hour import Outcome
from protorail_jax.simulator.loop import Replayed
from protorail_jax.simulator.replaying import Lane
from protorail_jax.simulator.sweep import ClusterBatch, ClusterHours, Swept, sweep_policies

Both = tuple[Replayed, Replayed | None]  # all lanes of a policy, and the kept ones with their placements


class Entry(NamedTuple):
    """A fitted policy, and the lanes to replay it on."""

    policy: Policy
    state: Any
    lanes: Lane
    caution_range: tuple[float, float]
    kept_lanes: int = 0  # so many of the first lanes keep their placements
    source: ScenarioSource = "rates"  # of what the planner gets
    rated_only: bool = False  # leaves out the VMs that it holds at their full request


class Placements(NamedTuple):
    host: np.ndarray  # [L, T, V], numbered across clusters; negative where the VM is not live
    rate: np.ndarray  # [L, T, V]


class Played(NamedTuple):
    outcome: Outcome  # [L, T], summed over clusters
    caution: Array  # [L, T], mean over clusters
    placements: Placements | None  # of the kept lanes
    by_cluster: dict[
        int, dict[str, Array]
    ]  # [L] columns for each cluster with a live VM, if there are several


def forecast_of(name: str, policy: Policy, state: Any, cluster: ClusterHours, level: str) -> Forecast:
    """The policy's rates as they are in force: pooled by `level`, with the votes, and after restarts."""
    fleet, hours, task = cluster.fleet, cluster.hours, cluster.task

    def votes_at(span: np.ndarray) -> Forecast:  # as a Forecast, so that they wait just as rates do
        tally = votes_on(policy, state, dataclasses.replace(cluster, hours=span))
        return Forecast(0.0 if tally is None else tally, 0.0)

    forecast = at_restarts(lambda span: policy.forecast(state, fleet, span, task), fleet, hours, task.site)
    if not (np.isfinite(forecast.base).all() and np.isfinite(forecast.margin).all()):
        raise InputError(f"Policy {name} gave rates that are not numbers; its training has diverged.")
    if level == "service":
        forecast = pool_by_service(forecast, fleet.vcpus[:, hours].T, fleet.service)
    tally = np.asarray(at_restarts(votes_at, fleet, hours, task.site).base)
    return advised(forecast, tally) if tally.any() else forecast


def _left_out(entry: Entry, forecast: Forecast, cluster: ClusterHours) -> np.ndarray:
    """[T, V] for `rated_only`. A new VM's full request is slack for its neighbours, which hides the risk
    of their rates, and which goes when that VM has a day of history."""
    live = cluster.fleet.live[:, cluster.hours].T
    if not entry.rated_only or isinstance(entry.policy, FixedRate):
        return np.zeros_like(live)
    held = np.asarray(forecast.base) >= 1
    return live & (held.all(axis=0) if held.ndim == 3 else held)


def beliefs_in_force(policy: Policy, state: Any, cluster: ClusterHours) -> Beliefs:
    """The policy's beliefs, with the votes."""
    beliefs = policy.beliefs(state, cluster.fleet, cluster.hours, cluster.task)
    tally = votes_on(policy, state, cluster, learned=True)
    return beliefs if tally is None else beliefs._replace(extra=extra_share(tally))


def forecasting_of(policy: Policy, state: Any, source: ScenarioSource) -> Forecasting:
    return Forecasting(policy, policy.parameters(state)) if source == "own" else Forecasting()


def _play_planned(name: str, entry: Entry, batch: ClusterBatch, level: str) -> Both:
    policy, state, lanes, caution_range = entry[:4]

    def of_cluster(cluster: ClusterHours) -> Replayed:
        if entry.source != "rates":
            beliefs, own = (
                beliefs_in_force(policy, state, cluster),
                forecasting_of(policy, state, entry.source),
            )
            check_scenarios(name, own, cluster, beliefs)
            return sweep_planned(cluster, beliefs, lanes, caution_range, own)
        forecast = forecast_of(name, policy, state, cluster, level)
        (cluster,) = ClusterBatch([cluster], 1).without([_left_out(entry, forecast, cluster)]).clusters
        return sweep_planned(cluster, forecast, lanes, caution_range)

    replayed = jax.tree.map(lambda *fields: np.stack(fields), *map(of_cluster, batch.clusters))
    first = jax.tree.map(lambda field: field[:, : entry.kept_lanes], replayed) if entry.kept_lanes else None
    return replayed._replace(host=None, rate=None), first


def _swept(
    name: str, entry: Entry, whole: ClusterBatch, stretches: Sequence[ClusterBatch], level: str
) -> list[Swept]:
    """For each of the `stretches`, whose hours the `whole` has. Where they overlap, rates are made once."""
    site = whole.clusters[0].task.site

    def forecasts_of(batch: ClusterBatch) -> list[Forecast]:
        return [forecast_of(name, entry.policy, entry.state, each, level) for each in batch.clusters]

    if len(stretches) > 1 and entry.policy._hour_by_hour and site.period_hours == 1:
        shared = forecasts_of(whole)
        positions = (np.searchsorted(whole.clusters[0].hours, each.clusters[0].hours) for each in stretches)
        forecasts = [[_cut(each, at) for each in shared] for at in positions]
    else:
        forecasts = list(map(forecasts_of, stretches))
    floor_from = frontier.floor_from(entry.policy, site)
    return [Swept(each, entry.lanes, entry.caution_range, floor_from) for each in forecasts]


def _cut(forecast: Forecast, at: np.ndarray) -> Forecast:
    base, margin, floor = (
        each.take(at, axis=-2) if each.ndim > 1 else each for each in map(np.asarray, forecast[:3])
    )
    return Forecast(
        base, margin, floor, jax.tree.map(lambda rows: rows[at], forecast.covariance), forecast.sigmas
    )


def _play_together(entries: Sequence[Entry], batch: ClusterBatch, policies: Sequence[Swept]) -> list[Both]:
    def batch_for(policy: Swept, entry: Entry) -> ClusterBatch:
        return batch.without(list(map(functools.partial(_left_out, entry), policy.forecasts, batch.clusters)))

    def kept(policy: Swept, entry: Entry) -> Replayed | None:
        first = policy._replace(lanes=Lane(*(field[: entry.kept_lanes] for field in entry.lanes)))
        return sweep_policies(batch, [first], keep_placements=True)[0] if entry.kept_lanes else None

    batches, replayed = list(map(batch_for, policies, entries)), dict[int, Replayed]()
    for shared in {id(each): each for each in batches}.values():
        indices = [index for index, each in enumerate(batches) if each is shared]
        replayed.update(zip(indices, sweep_policies(shared, [policies[at] for at in indices]), strict=True))
    return [(replayed[at], kept(policies[at], entry)) for at, entry in enumerate(entries)]


def _added(total: Replayed | None, clusters: Replayed) -> Replayed:
    """A running sum over clusters. In 64 bits, so that it hardly depends on how they were batched."""
    summed = jax.tree.map(lambda field: field.sum(axis=0, dtype=np.result_type(field, np.int64)), clusters)
    return summed if total is None else jax.tree.map(np.add, total, summed)


def _single(field: Array) -> Array:
    return field.astype(np.float32) if field.dtype == np.float64 else field


def _keep(placements: Placements, clusters: Sequence[np.ndarray], first: Replayed) -> None:
    for members, host, rate in zip(clusters, np.asarray(first.host), np.asarray(first.rate), strict=True):
        placements.host[..., members] = host[..., : len(members)]
        placements.rate[..., members] = rate[..., : len(members)]


def _number_across(host: np.ndarray, clusters: Sequence[np.ndarray]) -> None:
    """Makes each cluster's hosts follow those of the one before."""
    taken = 0
    for members in clusters:
        own = host[..., members]
        host[..., members] = np.where(own < 0, own, own + taken)
        taken += own.max() + 1


def _play_all(
    entries: Mapping[str, Entry],
    level: str,
    hours: np.ndarray,
    after_each: Callable[[], None],
    batch: ClusterBatch,
) -> list[Both]:
    planned = batch.clusters[0].task.site.placement == "planned"
    stretches = [batch.during(each) for each in hours]
    # What cannot be deployed forecasts in NumPy, on one thread. It starts first, and the others fill in.
    names = sorted(entries, key=lambda name: not entries[name].policy.why_not_deployable)
    most = 1 if planned else policies_a_call()

    def play_some(some: list[str]) -> list[Both]:
        own = [entries[name] for name in some]
        if planned:
            played = [[_play_planned(some[0], own[0], each, level)] for each in stretches]
        else:
            swept = in_threads(lambda name: _swept(name, entries[name], batch, stretches, level), some)
            played = list(map(functools.partial(_play_together, own), stretches, zip(*swept, strict=True)))
        for _ in some:
            after_each()
        return jax.tree.map(lambda *each: np.concatenate(each, axis=2), *played)

    groups = (names[first : first + most] for first in range(0, len(names), most))
    played = dict(zip(names, itertools.chain(*in_threads(play_some, groups)), strict=True))
    return [played[name] for name in entries]


def _to_send(entry: Entry) -> Entry:
    """Without its coach, who holds the terminal and the whole trace."""
    policy = entry.policy
    return entry._replace(policy=policy.as_stored) if isinstance(policy, PrototypePolicy) else entry


def play(
    entries: Mapping[str, Entry],
    fleet: Fleet,
    hours: np.ndarray,
    task: Task,
    level: str,
    spread: Spread = map,
    some_clusters: slice = slice(None),
) -> dict[str, Played]:
    """Replays every entry. Only one batch's forecasts are in a process's memory at a time.

    `hours` are [T], or [R, T] stretches that are replayed apart and follow each other in the results.
    """
    stretches, hours = np.atleast_2d(hours), np.unique(hours)
    clusters = protocol.split_clusters(fleet, task.site.max_cluster_vms)
    alone, clusters = len(clusters) == 1, clusters[some_clusters]
    fleet, shape = fleet.before(hours[-1] + 1), (stretches.size, len(fleet.live))
    kept = {
        name: Placements(
            *(np.full((entry.kept_lanes, *shape), blank) for blank in (np.int32(-1), np.float32(1)))
        )
        for name, entry in entries.items()
        if entry.kept_lanes
    }
    calls = plan_batches([len(members) for members in clusters], stretches.size, len(task.seeds))
    quiet = dataclasses.replace(task, progress=silent, record=None)

    def batch_of(call: Call) -> ClusterBatch:
        # The planner's draws and scenarios depend on the padded size.
        vms = call.vms if task.site.placement == "planned" else staggered(call.vms)

        def own_hours(members: np.ndarray) -> ClusterHours:
            if alone:
                return ClusterHours(fleet, hours, quiet, members)
            own_task = dataclasses.replace(quiet, memo=Memo())  # which goes when the batch is done
            return ClusterHours(padded_fleet(fleet, members, vms), hours, own_task, members)

        return ClusterBatch([own_hours(clusters[index]) for index in call.clusters], call.width)

    if spread is map:
        done = itertools.count(1)
        play_all = functools.partial(
            _play_all,
            entries,
            level,
            stretches,
            lambda: task.progress(next(done) / (len(calls) * len(entries))),
        )
    else:
        sent = {name: _to_send(entry) for name, entry in entries.items()}
        play_all = functools.partial(_play_all, sent, level, stretches, lambda: None)
    totals: dict[str, Replayed] = {}
    by_cluster: dict[str, dict[int, dict[str, Array]]] = {name: {} for name in entries}
    live = [int(fleet.live[np.ix_(members, stretches.ravel())].sum()) for members in clusters]
    for index, played in enumerate(spread(play_all, map(batch_of, calls))):
        for name, (replayed, first) in zip(entries, played, strict=True):
            totals[name] = _added(totals.get(name), replayed)
            for cluster, *outcome in zip(calls[index].clusters, *replayed.outcome, strict=True):
                if live[cluster] and not (alone or entries[name].rated_only):
                    by_cluster[name][cluster] = metrics.summarise(Outcome(*outcome), live[cluster])
            if first is not None:
                _keep(kept[name], [clusters[each] for each in calls[index].clusters], first)
        task.progress((index + 1) / len(calls))
    for placements in kept.values():
        _number_across(placements.host, clusters)
    return {
        name: Played(
            jax.tree.map(_single, totals[name].outcome),
            _single(totals[name].caution / len(clusters)),
            kept.get(name),
            by_cluster[name],
        )
        for name in entries
    }
