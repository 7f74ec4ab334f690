"""Standing votes in a replay. They act on any policy's rates, and on the planner's scenarios."""

from typing import Any

import numpy as np

from protorail_jax.baselines.simple_rules import FixedRate
from protorail_jax.core import votes
from protorail_jax.core.arrays import Array
from protorail_jax.evaluation.policy_wrappers import unwrapped
from protorail_jax.learning.inference import explain
from protorail_jax.learning.prototype_policy import Trained, has_prototypes, learns
from protorail_jax.policy import Forecast, Policy
from protorail_jax.simulator.sweep import ClusterHours


def votes_on(policy: Policy, state: Any, cluster: ClusterHours, learned: bool = False) -> np.ndarray | None:
    """[S or 1, T, V] the task's votes with those of each seed's dialogue; None if there are none.

    Votes that the policy has `learned` are in its rates already. Only scenarios from history need them too.
    """
    (policy, state), fleet, hours, task = unwrapped(policy, state), cluster.fleet, cluster.hours, cluster.task
    by_seed = [task.advice + own for own in (isinstance(state, Trained) and state.advice) or ((),)]
    by_seed = [tuple(vote for vote in own if learned or not learns(policy, vote)) for own in by_seed]
    if not any(by_seed) or isinstance(policy, FixedRate):  # the operator's present ratio takes no advice
        return None
    kinds: list[dict[str, np.ndarray]] = [{} for _ in by_seed]
    if state and has_prototypes(policy) and any(vote.kind for own in by_seed for vote in own):
        nearest = explain(
            policy.encoder, policy.head, policy.parameters(state), fleet, hours, task.memo
        ).prototype
        kinds = [
            {name: nearest[seed] == slot for slot, name in state.names[seed].items()}
            for seed in range(len(by_seed))
        ]
    vms = np.arange(len(fleet.live)) if cluster.vms is None else np.resize(cluster.vms, len(fleet.live))
    period = task.site.period_hours
    tallies = [votes.tally(own, vms, hours, period, masks) for own, masks in zip(by_seed, kinds, strict=True)]
    return np.stack(tallies).clip(None if task.heeds_down_votes else 0, np.inf)


def advised(forecast: Forecast, tally: Array) -> Forecast:
    base, margin = votes.applied(forecast.base, forecast.margin, tally)
    return forecast._replace(base=base, margin=margin)
