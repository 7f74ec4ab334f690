"""Policies that wrap another, so that the back-test scores its rates as they are deployed."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from protorail_jax.core.arrays import Tree
from protorail_jax.core.fleet import Fleet
from protorail_jax.core.history import History, Present
from protorail_jax.evaluation import guardrails
from protorail_jax.policy import Forecast, Policy, Task, scaled
from protorail_jax.settings import GuardOptions
from protorail_jax.simulator.workload import new_periods


@dataclasses.dataclass(frozen=True)
class Wrapped(Policy):
    """Does what `inner` does."""

    inner: Policy

    kind = "learner"

    @property
    def caution_range(self) -> tuple[float, float]:
        return self.inner.caution_range

    @property
    def history_hours(self) -> int:
        return self.inner.history_hours

    @property
    def why_not_deployable(self) -> str | None:
        return self.inner.why_not_deployable

    @property
    def interactive(self) -> bool:
        return self.inner.interactive

    def fit(self, past: Fleet, task: Task) -> Any:
        return self.inner.fit(past, task)

    def refit(self, state: Any, past: Fleet, task: Task) -> Any:
        return self.inner.refit(state, past, task)

    def parameters(self, state: Any) -> Tree:
        return self.inner.parameters(state)

    def rates(self, parameters: Tree, history: History, present: Present) -> Forecast:
        return self.inner.rates(parameters, history, present)


@dataclasses.dataclass(frozen=True, eq=False)
class Fitted(Wrapped):
    """Holds one seed's trained parameters, so that calibration alone runs."""

    trained: Tree

    def fit(self, past: Fleet, task: Task) -> None:
        return None

    def refit(self, state: None, past: Fleet, task: Task) -> None:
        return None

    @property
    def _hour_by_hour(self) -> bool:
        return True

    def forecast(self, state: None, fleet: Fleet, hours: np.ndarray, task: Task) -> Forecast:
        return self.inner._rates_over(
            jax.tree.map(lambda leaf: leaf[None], self.trained), fleet, hours, task.memo
        )


class _Deployed(NamedTuple):
    state: Any


def unwrapped(policy: Policy, state: Any) -> tuple[Policy, Any]:
    while isinstance(policy, Wrapped):
        policy, state = policy.inner, state.state if isinstance(state, _Deployed) else state
    return policy, state


@dataclasses.dataclass(frozen=True)
class Damped(Wrapped):
    """The guardrails that need no user's input, once a period, as a job with `--previous` applies them.

    Calibration sees the plain rates, as it does in `train`. The rates are damped at caution 1 and then
    scaled, and sustained use is damped apart, as their floor. That differs from a job for rates near 1,
    while the caution moves, and by up to the dead band for a rate that crosses its floor.
    """

    options: GuardOptions = dataclasses.field(default_factory=GuardOptions)

    def refit(self, state: Any, past: Fleet, task: Task) -> _Deployed:
        return _Deployed(self.inner.refit(state, past, task))

    def parameters(self, state: Any) -> Tree:
        return self.inner.parameters(state.state if isinstance(state, _Deployed) else state)

    def forecast(self, state: Any, fleet: Fleet, hours: np.ndarray, task: Task) -> Forecast:
        if not isinstance(state, _Deployed):
            return self.inner.forecast(state, fleet, hours, task)
        plain, live = self.inner.forecast(state.state, fleet, hours, task), fleet.live[:, hours].T
        shape = (len(task.seeds), *live.shape)
        rates, known = np.broadcast_to(plain.rate(1), shape).copy(), np.broadcast_to(plain.base < 1, shape)
        previous = np.full(rates[:, 0].shape, np.nan)
        floor = np.broadcast_to(plain.floor, live.shape).astype(float)
        floor_before = np.full(len(live.T), np.nan)
        for t in np.flatnonzero(new_periods(hours, task.site.period_hours)):
            rates[:, t] = np.where(known[:, t], guardrails.damped(rates[:, t], previous, self.options), 1)
            previous = np.where(live[t], rates[:, t], previous)
            use = guardrails.sustained_use(fleet, hours[t], fleet.vcpus[:, hours[t]], task.site.period_hours)
            use = np.maximum(use, guardrails.damped(use, floor_before, self.options))
            floor[t], floor_before = np.maximum(floor[t], use), np.where(live[t], use, floor_before)
        return scaled(rates, known)._replace(floor=floor)


@dataclasses.dataclass(frozen=True)
class Pooled(Wrapped):
    """One rate for all of a cluster's VMs, as an OpenStack aggregate with one allocation ratio has."""

    @property
    def caution_range(self) -> tuple[float, float]:
        """Busy VMs then share hosts at the mean rate, which takes far more caution."""
        least, most = self.inner.caution_range
        return least, 4 * most

    def rates(self, parameters: Tree, history: History, present: Present) -> Forecast:
        own = self.inner.rates(parameters, history, present)
        return Forecast(
            guardrails.pooled(own.base, present.vcpus), guardrails.pooled(own.margin, present.vcpus)
        )
