"""Fitting policies and turning their caution to the risk budget, on past hours only."""

import dataclasses
import functools
import operator
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from protorail_jax.core.devices import in_threads, one_cpu_device
from protorail_jax.core.fleet import Fleet
from protorail_jax.core.memo import Memo
from protorail_jax.core.progress import Progress, Tracker, untracked
from protorail_jax.core.spreading import Spread
from protorail_jax.evaluation import frontier, look_ahead, playback, protocol
from protorail_jax.learning.prototype_policy import PrototypePolicy
from protorail_jax.policy import Policy, ScenarioSource, Task
from protorail_jax.settings import RiskOptions, SiteOptions
from protorail_jax.simulator.replaying import Lane


class Calibrated(NamedTuple):
    state: Any
    cautions: np.ndarray  # the policy's grid
    caution: np.ndarray  # [S]
    met: np.ndarray  # [S] bool: some caution kept the budget on the calibration hours
    host_hours: float  # that the calibration rests on, for one seed
    margin_cost: Any = 0.0  # [S] the share of hosts added to those that would just have kept the budget
    never_hot: Any = False  # [S] even the least caution kept the budget
    source: ScenarioSource = "rates"  # what the caution is for
    of_scenarios: Any = None  # a second Calibrated, where the planner does not go by the rates

    @property
    def tested(self) -> "Calibrated":
        """The cautions to replay. Those of the rates are then only for a checkpoint."""
        return self.of_scenarios._replace(state=self.state) if self.of_scenarios else self

    @property
    def caution_range(self) -> tuple[float, float]:
        """For the controller: the grid, or as far beyond it as calibration had to go."""
        return float(self.cautions[0]), float(max(self.cautions[-1], self.caution.max()))


def task_of(site: SiteOptions, risk: RiskOptions) -> Task:
    return Task(site, risk.risk, risk.seed_numbers)


def grid_lanes(cautions: np.ndarray, seeds: int, gain: float = 0.0) -> Lane:
    """Every seed at every caution, seed by seed."""
    seed, caution = np.repeat(np.arange(seeds), len(cautions)), np.tile(cautions, seeds)
    return Lane(seed, caution, np.full(len(seed), gain))


def fit_and_calibrate(
    policies: Mapping[str, Policy],
    fleet: Fleet,
    hours: np.ndarray,
    task: Task,
    level: str,
    track: Tracker = untracked,
    spread: Spread = map,
) -> dict[str, Calibrated]:
    """Fits before `hours`, calibrates on them and on earlier ones, then lets each policy catch up.

    Each seed is calibrated on its own replay, as it would be if it were run alone.
    """
    given_up, small = threading.Event(), len(fleet.live) <= task.site.max_cluster_vms
    if not small:  # its clusters share no features with the training, so those go when this returns
        task = dataclasses.replace(task, memo=Memo())
    together = functools.partial(
        _fit_together, fleet=fleet, hours=hours, task=task, level=level, spread=spread, given_up=given_up
    )
    learners = {name: policy for name, policy in policies.items() if policy.kind == "learner"}
    rules = {name: policy for name, policy in policies.items() if name not in learners}
    # A small fleet's learners spend much of their fit in Python, on one core. Its rules use the others.
    overlap = small and spread is map and one_cpu_device() and learners and rules
    if not overlap or any(policy.interactive for policy in policies.values()):
        return together(policies, track)

    def but_calibration(description: str) -> Progress:  # one such bar is enough, and the learners' ends last
        return (untracked if description == "Calibrating" else track)(description)

    try:
        parts = [(learners, track), (rules, but_calibration)]
        of_learners, of_rules = in_threads(lambda part: together(*part), parts)
    finally:
        given_up.set()
    return {name: (of_learners | of_rules)[name] for name in policies}


def _calibrate(
    policies: Mapping[str, Policy],
    states: Mapping[str, Any],
    fleet: Fleet,
    hours: np.ndarray,
    task: Task,
    level: str,
    spread: Spread,
    source: ScenarioSource,
) -> dict[str, Calibrated]:
    """Where no caution of its grid keeps the budget, a policy goes on through floors to full requests."""
    # The planner moves VMs for the risk itself, so its first packing matters little.
    stretches = [hours] if task.site.placement == "planned" else protocol.calibration_replays(fleet, hours)
    # Many clusters share the stretches out, so that each is replayed once.
    dealt = len(protocol.split_clusters(fleet, task.site.max_cluster_vms)) >= 2 * len(stretches)
    covered, seeds = len(np.unique(stretches)), len(task.seeds)
    distinct = 1.0 if dealt else covered / np.size(stretches)  # the share of host-hours that are no repeats

    def replay(index: int, grids: Mapping[str, np.ndarray]) -> dict[str, playback.Played]:
        entries = {
            name: playback.Entry(
                policies[name], states[name], grid_lanes(grid, seeds), (grid[0], grid[-1]), 0, source, True
            )
            for name, grid in grids.items()
        }
        part = dataclasses.replace(task, progress=lambda done: task.progress((index + done) / len(stretches)))
        clusters = slice(index, None, len(stretches)) if dealt else slice(None)
        return playback.play(entries, fleet, stretches[index], part, level, spread, clusters)

    def on_grids(grids: Mapping[str, np.ndarray]) -> Iterator[tuple[str, Calibrated, np.ndarray]]:
        """Each policy's calibration, and [S] whether it is final."""
        played = [replay(index, grids) for index in range(len(stretches)) if grids]
        for name, grid in grids.items():
            outcome = jax.tree.map(lambda *each: np.stack(each), *(own[name].outcome for own in played))
            hot, hosts, saved = (  # [S, replays, cautions]
                field.sum(axis=-1).reshape(len(played), seeds, -1).swapaxes(0, 1)
                for field in (outcome.hot, outcome.hosts, outcome.saved_cores)
            )
            by_seed = [
                frontier.calibrate(grid, hot[seed], hosts[seed], task.risk, covered, distinct)
                for seed in range(seeds)
            ]
            caution, met, cost, never_hot = map(np.array, zip(*by_seed, strict=True))
            host_hours = float(np.interp(caution.mean(), grid, distinct * hosts.sum(axis=1).mean(axis=0)))
            fixed = not np.ptp(saved, axis=-1).any()  # a ratio that no caution changes is scored as it is
            final = (met | fixed) & (host_hours > 0)
            yield name, Calibrated(states[name], grid, caution, met, host_hours, cost, never_hot), final

    found, final, floors = {}, {}, {}
    grids = {
        name: frontier.caution_grid(policy, task.site) if source == "rates" else frontier.FORECASTER_CAUTIONS
        for name, policy in policies.items()
    }
    for name, plain, is_final in on_grids(grids):
        found[name], final[name] = plain, is_final
        if not is_final.all() and np.isfinite(first := frontier.floor_from(policies[name], task.site)):
            floors[name] = frontier.floor_grid(first)
    for name, floored, _ in on_grids(floors):
        plain = found[name]
        found[name] = plain._replace(
            caution=np.where(final[name], plain.caution, floored.caution),
            met=np.where(final[name], plain.met, floored.met),
            margin_cost=np.where(final[name], plain.margin_cost, floored.margin_cost),
        )
    return found


def _calibrate_all(
    policies: Mapping[str, Policy],
    states: Mapping[str, Any],
    fleet: Fleet,
    hours: np.ndarray,
    task: Task,
    level: str,
    spread: Spread,
) -> dict[str, Calibrated]:
    """Calibrates the rates that will be replayed or can be deployed, and forecasters' scenarios.

    From history or an oracle the planner estimates the risk itself, so those start at caution 1.
    """
    sources = {name: task.scenario_source(policy) for name, policy in policies.items()}
    rated = {name: p for name, p in policies.items() if sources[name] == "rates" or not p.why_not_deployable}
    forecasters = {name: p for name, p in policies.items() if sources[name] == "own" and p.kind != "bound"}
    found = _calibrate(rated, states, fleet, hours, task, level, spread, "rates")
    own = _calibrate(forecasters, states, fleet, hours, task, level, spread, "own")
    ones = np.ones(len(task.seeds))
    as_given = Calibrated(None, frontier.PLANNER_CAUTIONS, ones, met=ones > 0, host_hours=np.inf)
    for name, source in sources.items():
        if source != "rates":
            planned = own.get(name, as_given)._replace(source=source)
            found[name] = found.get(name, planned)._replace(of_scenarios=planned)
    return found


def _fit_together(
    policies: Mapping[str, Policy],
    track: Tracker,
    fleet: Fleet,
    hours: np.ndarray,
    task: Task,
    level: str,
    spread: Spread,
    given_up: threading.Event,
) -> dict[str, Calibrated]:
    def tracked(description: str) -> Task:
        return dataclasses.replace(task, progress=track(description))

    def fit(name: str) -> Any:
        held_out = fleet.before(hours[-1] + 1) if policies[name].interactive else None
        training = dataclasses.replace(tracked(f"Training {name}"), held_out=held_out)
        state = policies[name].fit(fleet.before(hours[0]), training)
        look_ahead.check(name, policies[name], state, fleet.before(hours[-1] + 1), hours, task)
        return state

    one_by_one = any(policy.interactive for policy in policies.values())
    states = dict(zip(policies, map(fit, policies) if one_by_one else in_threads(fit, policies), strict=True))
    if given_up.is_set():  # after an error or Ctrl-C in another thread
        return {}
    calibrating = dataclasses.replace(tracked("Calibrating"), heeds_down_votes=False)

    @functools.cache
    def refit(name: str) -> Any:
        past = fleet.before(hours[-1] + 1)
        return policies[name].refit(states[name], past, tracked(f"Refitting {name}"))

    # These refit beside the replay. Another policy's refit might change the state that is being replayed.
    beside = [
        functools.partial(refit, name) for name in policies if isinstance(policies[name], PrototypePolicy)
    ]
    calibrate = functools.partial(_calibrate_all, policies, states, fleet, hours, calibrating, level, spread)
    found = in_threads(operator.call, [calibrate, *beside])[0]
    refitted = dict(zip(policies, in_threads(refit, policies), strict=True))
    return {name: found[name]._replace(state=refitted[name]) for name in policies}
