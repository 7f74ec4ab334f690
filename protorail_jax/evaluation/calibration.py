"""Fitting policies and turning their caution to the risk budget, on past hours only."""

import dataclasses
import functools
import operator
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from protorail_jax.core.devices import in_threads, one_cpu_device
from protorail_jax.core.fleet import Fleet
from protorail_jax.core.memo import Memo
from protorail_jax.core.progress import Progress, Tracker, untracked
from protorail_jax.core.spreading import Spread
from protorail_jax.evaluation import frontier, look_ahead, playback, protocol
from protorail_jax.learning import vm_examples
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
    to_deploy: bool = True,
) -> dict[str, Calibrated]:
    """Fits before `hours`, calibrates on them and on earlier ones, then lets each policy catch up.

    Each seed is calibrated on its own replay, as it would be if it were run alone.

    Args:
        level: "vm" for a rate for each VM, or "service" for one for each service.
        to_deploy: Whether to calibrate rates for a checkpoint even where the planner does not read them.
    """
    small = len(fleet.live) <= task.site.max_cluster_vms
    if not small:  # its clusters share no features with the training, so those go when this returns
        task = dataclasses.replace(task, memo=Memo())
    work = _Calibration(fleet, hours, task, level, spread, to_deploy, threading.Event())
    learners = {name: policy for name, policy in policies.items() if policy.kind == "learner"}
    rules = {name: policy for name, policy in policies.items() if name not in learners}
    # A small fleet's learners spend much of their fit in Python, on one core. Its rules use the others.
    overlap = small and spread is map and one_cpu_device() and learners and rules
    if not overlap or any(policy.interactive for policy in policies.values()):
        return work.run(policies, track)

    def but_calibration(description: str) -> Progress:  # one such bar is enough, and the learners' ends last
        return (untracked if description == "Calibrating" else track)(description)

    try:
        parts = [(learners, track), (rules, but_calibration)]
        of_learners, of_rules = in_threads(lambda part: work.run(*part), parts)
    finally:
        work.given_up.set()
    return {name: (of_learners | of_rules)[name] for name in policies}


class _Calibration(NamedTuple):
    fleet: Fleet
    hours: np.ndarray
    task: Task
    level: str
    spread: Spread
    to_deploy: bool
    given_up: threading.Event  # after an error or Ctrl-C in another thread

    def run(self, policies: Mapping[str, Policy], track: Tracker) -> dict[str, Calibrated]:
        past = self.fleet.before(self.hours[-1] + 1)

        def tracked(description: str, **changes: Any) -> Task:
            return dataclasses.replace(self.task, progress=track(description), **changes)

        learners = [name for name in policies if isinstance(policies[name], PrototypePolicy)]

        def fit(name: str) -> Any:
            # Two learners would trace at once, in Python, and leave a core idle. So the second begins here.
            if len(learners) > 1 and name == learners[1]:
                for own in past.before(self.hours[0]), past:
                    vm_examples.prepare(own, self.task.memo)
            task = tracked(f"Training {name}", held_out=past if policies[name].interactive else None)
            state = policies[name].fit(past.before(self.hours[0]), task)
            look_ahead.check(name, policies[name], state, past, self.hours, self.task)
            return state

        @functools.cache
        def refit(name: str) -> Any:
            return policies[name].refit(states[name], past, tracked(f"Refitting {name}"))

        each = map if any(policy.interactive for policy in policies.values()) else in_threads
        states = dict(zip(policies, each(fit, policies), strict=True))
        if self.given_up.is_set():
            return {}
        calibrating = self._replace(task=tracked("Calibrating", heeds_down_votes=False))
        # These refit beside the replay. Another policy's refit might change the state that is being replayed.
        beside = [functools.partial(refit, n) for n in learners]
        calibrate = functools.partial(calibrating.of_all, policies, states)
        found = in_threads(operator.call, [calibrate, *beside])[0]
        refitted = zip(policies, in_threads(refit, policies), strict=True)
        return {name: found[name]._replace(state=state) for name, state in refitted}

    def of_all(self, policies: Mapping[str, Policy], states: Mapping[str, Any]) -> dict[str, Calibrated]:
        """From history or an oracle the planner estimates the risk itself, so those start at caution 1."""
        sources = {name: self.task.scenario_source(policy) for name, policy in policies.items()}
        of_rates, of_scenarios = {}, {}
        for name, policy in policies.items():
            if sources[name] == "rates" or (self.to_deploy and not policy.why_not_deployable):
                of_rates[name] = frontier.caution_grid(policy, self.task.site)
            if sources[name] == "own" and policy.kind != "bound":
                of_scenarios[name] = frontier.FORECASTER_CAUTIONS
        on_grids = functools.partial(self.on_grids, policies, states)

        # Where no caution of its grid keeps the budget, a policy goes on through floors to full requests.
        found, final = on_grids(of_rates, "rates")
        firsts = {n: frontier.floor_from(policies[n], self.task.site) for n in found if not final[n].all()}
        floors = {name: frontier.floor_grid(first) for name, first in firsts.items() if np.isfinite(first)}
        for name, floored in on_grids(floors, "rates")[0].items():
            for field in ("caution", "met", "margin_cost"):
                getattr(found[name], field)[~final[name]] = getattr(floored, field)[~final[name]]

        own, ones = on_grids(of_scenarios, "own")[0], np.ones(len(self.task.seeds))
        as_given = Calibrated(None, frontier.PLANNER_CAUTIONS, ones, met=ones > 0, host_hours=np.inf)
        for name, source in sources.items():
            if source != "rates":
                planned = own.get(name, as_given)._replace(source=source)
                found[name] = found.get(name, planned)._replace(of_scenarios=planned)
        return found

    def on_grids(
        self,
        policies: Mapping[str, Policy],
        states: Mapping[str, Any],
        grids: Mapping[str, np.ndarray],
        source: ScenarioSource,
    ) -> tuple[dict[str, Calibrated], dict[str, np.ndarray]]:
        """Each policy's calibration on its grid of cautions, and [S] whether that is final."""
        fleet, hours, task, level, spread = self[:5]
        # The planner moves VMs for the risk itself, so its first packing matters little.
        stretches = (
            [hours] if task.site.placement == "planned" else protocol.calibration_replays(fleet, hours)
        )
        # Many clusters share the stretches out, so that each is replayed once.
        dealt = len(protocol.split_clusters(fleet, task.site.max_cluster_vms)) >= 2 * len(stretches)
        covered, seeds = len(np.unique(stretches)), len(task.seeds)
        distinct = 1.0 if dealt else covered / np.size(stretches)  # the share that are no repeats
        entries = {
            n: playback.Entry(policies[n], states[n], grid_lanes(g, seeds), (g[0], g[-1]), 0, source, True)
            for n, g in grids.items()
        }

        if dealt:
            parts = [(own, slice(at, None, len(stretches))) for at, own in enumerate(stretches)]
        else:
            parts = [(np.stack(stretches), slice(None))]

        def replay(at: int) -> dict[str, playback.Played]:
            part = dataclasses.replace(task, progress=lambda done: task.progress((at + done) / len(parts)))
            return playback.play(entries, fleet, parts[at][0], part, level, spread, parts[at][1])

        played, found, final = [replay(at) for at in range(len(parts)) if grids], {}, {}
        for name, grid in grids.items():
            outcome = jax.tree.map(lambda *each: np.hstack(each), *(own[name].outcome for own in played))
            hot, hosts, saved = (  # [S, replays, cautions]
                field.reshape(seeds, len(grid), len(stretches), -1).sum(axis=-1).swapaxes(1, 2)
                for field in (outcome.hot, outcome.hosts, outcome.saved_cores)
            )
            by_seed = [
                frontier.calibrate(grid, hot[seed], hosts[seed], task.risk, covered, distinct)
                for seed in range(seeds)
            ]
            caution, met, cost, never_hot = map(np.array, zip(*by_seed, strict=True))
            host_hours = float(np.interp(caution.mean(), grid, distinct * hosts.sum(axis=1).mean(axis=0)))
            fixed = not np.ptp(saved, axis=-1).any()  # a ratio that no caution changes is scored as it is
            found[name] = Calibrated(None, grid, caution, met, host_hours, cost, never_hot)
            final[name] = (met | fixed) & (host_hours > 0)
        return found, final
