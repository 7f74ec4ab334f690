"""The trade between hosts and risk: caution grids, calibration, and comparison at equal risk."""

from typing import NamedTuple

import numpy as np
import scipy.optimize

from protorail_jax.policy import MIN_RATE, Policy
from protorail_jax.settings import SiteOptions

CAUTIONS = 20
# Factors on the load of the planner's scenarios. Hosts are whole, so finer steps would repeat placements.
PLANNER_CAUTIONS = np.array([0.8, 0.86, 0.9, 0.94, 0.97, 1.0, 1.03, 1.06, 1.1, 1.15, 1.22, 1.32])
# A forecaster's scenarios may be further from the truth than history's.
FORECASTER_CAUTIONS = np.array([0.6, 0.7, *PLANNER_CAUTIONS, 1.5, 2.0])
# Calibration aims at this share of the budget, since the next week's hot rate differs from the last ones'.
AIM = 0.6
LEAST_EXPECTED = 10  # hot host-hours that a budget must allow, for the data to tell it from its double
# Hosts share their fleet's heavy days, so no number of them makes up for fewer hours than these.
LEAST_HOURS = 400
# Short of either, caution is multiplied by the shortfall to this power: by 1.17 for a tenth of the data.
SHORTFALL_POWER = 0.07


class Calibration(NamedTuple):
    caution: float
    met: bool  # False: even the most caution passed the budget on the calibration hours
    margin_cost: float = 0.0  # the share of hosts added to those that would just have kept the budget
    never_hot: bool = False  # even the least caution kept the budget


def caution_grid(policy: Policy, site: SiteOptions) -> np.ndarray:
    """Ascending cautions over the policy's range. They include 1, as shipped, and lie densest there."""
    least, most = policy.caution_range
    site_margin = site.admit_share / site.hot_threshold
    ends = np.arcsinh(2 * np.log([least * min(site_margin, 1), most * max(site_margin, 1)]))
    steps = np.linspace(ends[0], ends[1], CAUTIONS)
    if ends[0] <= 0 <= ends[1]:
        steps[np.abs(steps).argmin()] = 0
    return np.round(np.exp(np.sinh(steps) / 2), 4)


def floor_from(policy: Policy, site: SiteOptions) -> float:
    """The caution above which a floor rises under the policy's rates; see `Forecast.rate`."""
    return np.inf if site.placement == "planned" else float(caution_grid(policy, site)[-1])


def floor_grid(first: float) -> np.ndarray:
    """Ascending cautions from `first`, where the floor begins to rise, to full requests."""
    return first * np.geomspace(1, MIN_RATE**-0.5, CAUTIONS)


def monotone(hot_rate: np.ndarray) -> np.ndarray:
    """The closest hot rates that never rise with caution (isotonic regression)."""
    return scipy.optimize.isotonic_regression(hot_rate, increasing=False).x


def _crossing(hot_rate: np.ndarray, risk: float) -> float | None:
    """The fractional index at which falling hot rates first reach `risk`."""
    within = np.flatnonzero(hot_rate <= risk)
    if not len(within):
        return None
    first = within[0]
    if first == 0:
        return 0.0
    # Hot rates fall about exponentially, so a straight line would overstate what the budget costs.
    above, below, wanted = np.log(
        np.array([hot_rate[first - 1], hot_rate[first], risk]) + max(risk, 1e-5) / 10
    )
    return first - 1 + (above - wanted) / (above - below)


def least_caution(cautions: np.ndarray, hot: np.ndarray, host_hours: np.ndarray, risk: float) -> float:
    """That keeps `risk`, from the hot and all host-hours at each caution; the most if none does."""
    index = _crossing(monotone(hot / np.maximum(host_hours, 1)), risk)
    return float(cautions[-1] if index is None else np.interp(index, np.arange(len(cautions)), cautions))


def calibrate(
    cautions: np.ndarray, hot: np.ndarray, host_hours: np.ndarray, risk: float, hours: int, distinct: float
) -> Calibration:
    """A caution that should keep the budget, from the hot and all host-hours of replays at each of them.

    Those are [replays, cautions], the latest replay first. The replays cover so many `hours`, and as they
    overlap, only the share `distinct` of their host-hours are no repeats.
    """
    all_hot, all_hours = hot.sum(axis=0), host_hours.sum(axis=0)
    if not all_hours.all():  # nothing was replayed, so nothing speaks for less than the most caution
        return Calibration(float(cautions[-1]), met=True)

    def hosts(caution: float) -> float:
        return float(np.interp(caution, cautions, all_hours))

    aimed = max(
        least_caution(cautions, all_hot, all_hours, AIM * risk),
        least_caution(cautions, hot[0], host_hours[0], risk),  # calmer weeks do not excuse a rising load
    )
    # Where memory fills the hosts, a replay stays cool at any caution. Less than the policy's own then
    # saves no host, and would be unsafe once the memory is there.
    free = cautions[(cautions <= 1) & (all_hours <= hosts(aimed))].max(initial=aimed)
    shortfall = max(LEAST_EXPECTED / (risk * distinct * hosts(aimed)), LEAST_HOURS / hours, 1)
    caution = float(min(max(aimed * shortfall**SHORTFALL_POWER, free), cautions[-1]))
    cost = max(hosts(caution) / hosts(least_caution(cautions, all_hot, all_hours, risk)) - 1, 0.0)
    return Calibration(caution, bool(monotone(all_hot / all_hours)[-1] <= risk), cost, aimed <= cautions[0])


def unbeaten(hosts: np.ndarray, hot_rate: np.ndarray) -> np.ndarray:
    """Indices of the settings that no other beats on both counts, by rising hosts and falling hot rate."""
    order = np.lexsort((hot_rate, hosts))
    return order[hot_rate[order] < np.minimum.accumulate(np.append(np.inf, hot_rate[order][:-1]))]


def shares_at(hosts: np.ndarray, hot_rate: np.ndarray, risk: float) -> np.ndarray:
    """A weight for each swept setting, which interpolates the two unbeaten ones around `risk`; else NaN."""
    kept = unbeaten(hosts, hot_rate)
    index = _crossing(hot_rate[kept], risk)
    if index is None:
        return np.full(len(hosts), np.nan)
    return np.bincount(kept, np.maximum(1 - np.abs(np.arange(len(kept)) - index), 0), len(hosts))


def hosts_at(hosts: np.ndarray, hot_rate: np.ndarray, risk: float) -> float:
    """Hosts that a swept policy needs for a hot rate of `risk`; NaN if no setting gets there."""
    return float(shares_at(hosts, hot_rate, risk) @ hosts)
