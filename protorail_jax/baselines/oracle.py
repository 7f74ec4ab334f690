"""The bound that no real policy can reach: it knows each period's peak, or the planner's days ahead."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from protorail_jax.core.fleet import HOURS_PER_DAY, Fleet
from protorail_jax.policy import Forecast, Policy, Recent, Scenarios, Task
from protorail_jax.settings import SiteOptions


@dataclasses.dataclass(frozen=True)
class Oracle(Policy):
    kind = "bound"
    why_not_deployable = "it reads each period's peak ahead, which nobody can in production"

    @property
    def caution_range(self) -> tuple[float, float]:
        return 1.0, 12.0  # under sticky placement, knowing one period is not enough

    def forecast(self, state: Any, fleet: Fleet, hours: np.ndarray, task: Task) -> Forecast:
        period = task.site.period_hours
        ends = hours + period - (hours - hours[0]) % period
        peaks = [fleet.cpu[:, hour:end].max(axis=1) for hour, end in zip(hours, ends, strict=True)]
        return Forecast(base=0.0, margin=np.stack(peaks))

    def hours_ahead(self, site: SiteOptions) -> int:
        """As long as a placement must last: the days until every VM could have moved, up to a week."""
        return HOURS_PER_DAY * int(np.ceil(1 / max(site.moves_per_day, 1 / 7)))

    def scenarios(self, parameters: None, history: Scenarios, recent: Recent) -> Scenarios:
        cores = recent.cpu * recent.vcpus[:, None, None]
        distance = jnp.where(recent.live.any(axis=0), jnp.arange(cores.shape[1]), jnp.inf)
        return Scenarios(cores, distance, top=cores.max(axis=(1, 2)), surprise=0.0)
