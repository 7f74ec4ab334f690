"""Rates that a VM takes only when it starts, as on KubeVirt."""

from collections.abc import Callable

import jax
import numpy as np
import scipy.constants

from protorail_jax.core.arrays import Numeric
from protorail_jax.core.fleet import HOURS_PER_DAY, Fleet
from protorail_jax.policy import Forecast
from protorail_jax.settings import SiteOptions


def at_restarts(
    forecast_at: Callable[[np.ndarray], Forecast], fleet: Fleet, hours: np.ndarray, site: SiteOptions
) -> Forecast:
    """The rates in force at the `hours`, if each VM restarts every `site.restart_days`, in turn.

    Those of the first hour come from earlier restarts. A change of caution is not delayed.
    """
    if not site.restart_days:
        return forecast_at(hours)
    period, between = site.period_hours, round(site.restart_days * HOURS_PER_DAY)
    lead = min(-(-between // period), hours[0] // period) * period
    span, vms = np.arange(hours[0] - lead, hours[-1] + 1), np.arange(len(fleet.live))
    plain, live = forecast_at(span), fleet.live[:, span].T
    turn = (vms * scipy.constants.golden % 1 * between).astype(int)  # spreads any number of VMs evenly
    starts = ((span[:, None] + turn) % max(between, 1) == 0) | (live & ~np.roll(live, 1, axis=0))
    decided = np.maximum.accumulate(np.where(starts, (span - span[0])[:, None], 0))
    # Between two runs of the job, a VM that was there at the last one has that run's patch.
    of_last_run = decided // period * period
    decided = np.where(live[of_last_run, vms], of_last_run, decided)[hours - span[0]]

    def delayed(values: Numeric) -> np.ndarray:
        return np.broadcast_to(values, (*np.shape(values)[:-2], *live.shape))[..., decided, vms]

    covariance = jax.tree.map(lambda field: field[hours - span[0]], plain.covariance)
    return Forecast(
        delayed(plain.base), delayed(plain.margin), delayed(plain.floor), covariance, plain.sigmas
    )
