"""A user's policy that reads the hour it decides is refused."""

import dataclasses

import numpy as np
import pytest

import protorail_jax as pr
from protorail_jax.evaluation import look_ahead
from protorail_jax.policy import Beliefs
from protorail_jax.settings import SiteOptions
from protorail_jax.telemetry.synthetic import synthetic_trace

FLEET, HOURS = synthetic_trace(vms=12, days=4).fleet, np.arange(48, 96)


@dataclasses.dataclass(frozen=True)
class Lagged(pr.Policy):
    lag: int
    noise: float = 0.0

    def forecast(self, state, fleet, hours, task):
        return pr.Forecast(self.noise * np.random.default_rng().random(), fleet.cpu[:, hours - self.lag].T)


def test_the_hour_itself_is_refused_and_the_hour_before_is_not():
    for fair in (Lagged(1), Lagged(1, noise=0.1)):
        look_ahead.check("mine", fair, None, FLEET, HOURS, pr.Task())
    with pytest.raises(pr.InputError, match="Policy peek reads the future"):
        pr.backtest(own={"peek": Lagged(0)}, policies=["none"], synthetic_vms=12, synthetic_days=4)


@dataclasses.dataclass(frozen=True)
class OnceADay(Lagged):
    def forecast(self, state, fleet, hours, task):
        return super().forecast(state, fleet, hours - (hours - hours[0]) % 24, task)


@dataclasses.dataclass(frozen=True)
class Believer(pr.Policy):
    lag: int

    plans_on_history = True

    def rates(self, parameters, history, present):
        return pr.Forecast(1.0, 0.0)

    def beliefs(self, state, fleet, hours, task):
        return Beliefs(extra=fleet.cpu[:, hours - self.lag].T)


@pytest.mark.parametrize("policy", [OnceADay, Believer])
def test_a_periods_first_hour_and_the_planners_beliefs_are_checked_too(policy):
    task = pr.Task(SiteOptions(placement="planned"))
    look_ahead.check("mine", policy(1), None, FLEET, HOURS, task)
    with pytest.raises(pr.InputError, match="reads the future"):
        look_ahead.check("mine", policy(0), None, FLEET, HOURS, task)
