"""Fitting policies and turning their caution to the risk budget, on past hours only."""

import dataclasses
import functools
import operator
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from protorail_jax.core.devices import in_threads, one_cpu_device
from protorail_jax.core.fleet import Fleet
from protorail_jax.core.memo import Memo
from protorail_jax.core.progress import Progress, Tracker, untracked
from protorail_jax.core.spreading import Spread
from protorail_jax.evaluation import frontier, look_ahead, playback
from protorail_jax.learning.prototype_policy import PrototypePolicy
from protorail_jax.policy import Policy, Task
from protorail_jax.settings import RiskOptions, SiteOptions
from protorail_jax.simulator.replaying import Lane


class Calibrated(NamedTuple):
    state: Any
    cautions: np.ndarray  # the policy's grid
    caution: np.ndarray  # [S]
    met: np.ndarray  # [S] bool: some caution kept the budget on the calibration hours
    host_hours: float  # that the calibration rests on, for one seed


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
    """Fits before `hours`, calibrates on them, then lets each policy catch up with them.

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

    def fit(name: str) -> playback.Entry:
        held_out = fleet.before(hours[-1] + 1) if policies[name].interactive else None
        training = dataclasses.replace(tracked(f"Training {name}"), held_out=held_out)
        state = policies[name].fit(fleet.before(hours[0]), training)
        look_ahead.check(name, policies[name], state, fleet.before(hours[-1] + 1), hours, task)
        cautions = frontier.caution_grid(policies[name], task.site)
        return playback.Entry(
            policies[name], state, grid_lanes(cautions, len(task.seeds)), (cautions[0], cautions[-1])
        )

    one_by_one = any(policy.interactive for policy in policies.values())
    entries = dict(
        zip(policies, map(fit, policies) if one_by_one else in_threads(fit, policies), strict=True)
    )
    if given_up.is_set():  # after an error or Ctrl-C in another thread
        return {}
    calibrating = dataclasses.replace(tracked("Calibrating"), heeds_down_votes=False)

    @functools.cache
    def refit(name: str) -> Any:
        past = fleet.before(hours[-1] + 1)
        return policies[name].refit(entries[name].state, past, tracked(f"Refitting {name}"))

    # These refit beside the replay. Another policy's refit might change the state that is being replayed.
    beside = [functools.partial(refit, name) for name in policies if type(policies[name]) is PrototypePolicy]
    replay = functools.partial(playback.play, entries, fleet, hours, calibrating, level, spread)
    played = in_threads(operator.call, [replay, *beside])[0]

    def calibrate(name: str) -> Calibrated:
        entry = entries[name]
        outcome, cautions = played[name].outcome, np.asarray(entry.lanes.caution[: frontier.CAUTIONS])
        hot, host_hours = (
            field.sum(axis=1).reshape(len(task.seeds), -1) for field in (outcome.hot, outcome.hosts)
        )
        by_seed = [
            frontier.calibrate(cautions, *counts, task.risk) for counts in zip(hot, host_hours, strict=True)
        ]
        caution, met = zip(*by_seed, strict=True)
        support = float(np.interp(np.mean(caution), cautions, host_hours.mean(axis=0)))
        return Calibrated(refit(name), cautions, np.array(caution), np.array(met), support)

    return dict(zip(policies, in_threads(calibrate, policies), strict=True))


def for_the_test(policy: Policy, calibrated: Calibrated, site: SiteOptions) -> tuple[Calibrated, bool]:
    """The cautions to replay, and whether the planner reads history.

    It then estimates the risk from all of that itself, so it starts at caution 1 and needs no calibration.
    """
    if not (site.placement == "planned" and policy.plans_on_history):
        return calibrated, False
    ones = np.ones(len(calibrated.caution))
    return calibrated._replace(cautions=frontier.PLANNER_CAUTIONS, caution=ones, met=ones > 0), True
