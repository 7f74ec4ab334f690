"""Google's host-level predictor (Bashir et al., EuroSys 2021): a host's mean use plus N standard deviations.

A VM reserves its mean, and the host holds back the rest, so peaks that do not coincide are not added up.
"""

import dataclasses
from typing import Any

import numpy as np

from protorail_jax.core.comovement import comovements
from protorail_jax.core.fleet import Fleet
from protorail_jax.policy import Covariance, Forecast, Policy, Task, is_warm


@dataclasses.dataclass(frozen=True)
class NSigma(Policy):
    sigmas: float = 5.0
    # The original has about 120 five-minute samples. On hourly peaks that many take most of a week.
    window_hours: int = 168
    rank: int = 8  # of the covariance; exact at `window_hours`, and that many times slower

    why_not_deployable = "it admits a VM by the peak that it predicts for the whole host, so a VM has no rate"

    @property
    def caution_range(self) -> tuple[float, float]:
        return 0.1, 2.0

    @property
    def _hour_by_hour(self) -> bool:
        return type(self).forecast is NSigma.forecast

    def forecast(self, state: Any, fleet: Fleet, hours: np.ndarray, task: Task) -> Forecast:
        fleet, hours = fleet.without_gaps(hours)
        if fleet.fine_cpu is not None:  # one sample of each hour, taking the slots in turn
            hour = np.arange(fleet.cpu.shape[1])
            fleet = fleet._replace(cpu=fleet.fine_cpu[:, hour, 7 * hour % fleet.fine_cpu.shape[2]])
        moments = comovements(fleet, hours, self.window_hours, self.rank)
        mean, factors, own = (np.stack(field).astype(np.float32) for field in zip(*moments, strict=True))
        warm = is_warm(fleet, hours, self.window_hours)
        rate = np.where(warm, mean / np.maximum(fleet.vcpus[:, hours].T, 1e-3), 1)
        return Forecast(
            rate, 0.0, covariance=Covariance(factors * warm[..., None], own * warm), sigmas=self.sigmas
        )
