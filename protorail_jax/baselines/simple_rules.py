"""Rules that need a line or two: one ratio for all VMs, or a mean of each VM's recent use."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from protorail_jax.core.fleet import HOURS_PER_WEEK
from protorail_jax.policy import Forecast, History, Policy, Present, has_history, scaled


@dataclasses.dataclass(frozen=True)
class Static(Policy):
    """One rate for every VM, as OpenStack Nova and KubeVirt have."""

    rate: float = 0.25

    _effort = "moderate"

    @property
    def caution_range(self) -> tuple[float, float]:
        return 0.08 / self.rate, 1 / self.rate

    def rates(self, parameters: None, history: History, present: Present) -> Forecast:
        return Forecast(base=0.0, margin=self.rate)


@dataclasses.dataclass(frozen=True)
class FixedRate(Policy):
    """One rate at any caution: a ratio as an operator runs it today."""

    rate: float

    _effort = "moderate"

    def rates(self, parameters: None, history: History, present: Present) -> Forecast:
        return Forecast(base=self.rate, margin=0.0)


@dataclasses.dataclass(frozen=True)
class FullRequest(FixedRate):
    """No oversubscription."""

    rate: float = 1.0


@dataclasses.dataclass(frozen=True)
class MovingAverage(Policy):
    window_hours: int = 24

    _effort = "moderate"

    @property
    def caution_range(self) -> tuple[float, float]:
        return 0.8, 24.0

    @property
    def history_hours(self) -> int:
        return self.window_hours

    def rates(self, parameters: None, history: History, present: Present) -> Forecast:
        mean = history.samples.mean(axis=1).sum(axis=0) / jnp.maximum(history.live.sum(axis=0), 1)
        return scaled(mean, has_history(history, present))


@dataclasses.dataclass(frozen=True)
class FromHistory(MovingAverage):
    """The planner's scenarios, with nothing learned. Where only a rate will do, it is the week's mean."""

    window_hours: int = HOURS_PER_WEEK

    plans_on_history = True


@dataclasses.dataclass(frozen=True)
class Reactive(Policy):
    """The last hour's use, as load balancers decide. A VM without one counts at `new_share`."""

    new_share: float = 0.4

    @property
    def caution_range(self) -> tuple[float, float]:
        return 0.8, 12.0

    @property
    def history_hours(self) -> int:
        return 1

    def rates(self, parameters: None, history: History, present: Present) -> Forecast:
        known = history.live[-1]
        return scaled(history.samples[-1].mean(axis=0), known)._replace(
            base=jnp.where(known, 0, np.float32(self.new_share))
        )
