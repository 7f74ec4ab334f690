"""The trade between hosts and risk: caution grids, calibration, and comparison at equal risk."""

from typing import NamedTuple

import numpy as np
import scipy.optimize

from protorail_jax.policy import Policy
from protorail_jax.settings import SiteOptions

CAUTIONS = 20
# Factors on the load of the planner's scenarios. Hosts are whole, so finer steps would repeat placements.
PLANNER_CAUTIONS = np.array([0.8, 0.86, 0.9, 0.94, 0.97, 1.0, 1.03, 1.06, 1.1, 1.15, 1.22, 1.32])


class Calibration(NamedTuple):
    caution: float
    met: bool  # False: even the most caution passed the budget on the calibration hours


def caution_grid(policy: Policy, site: SiteOptions) -> np.ndarray:
    """Ascending cautions over the policy's range. They include 1, as shipped, and lie densest there."""
    least, most = policy.caution_range
    site_margin = site.admit_share / site.hot_threshold
    ends = np.arcsinh(2 * np.log([least * min(site_margin, 1), most * max(site_margin, 1)]))
    steps = np.linspace(ends[0], ends[1], CAUTIONS)
    if ends[0] <= 0 <= ends[1]:
        steps[np.abs(steps).argmin()] = 0
    return np.round(np.exp(np.sinh(steps) / 2), 4)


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


def calibrate(cautions: np.ndarray, hot: np.ndarray, host_hours: np.ndarray, risk: float) -> Calibration:
    """The least caution that keeps the budget, from the hot and all host-hours at each.

    It aims about one hot host-hour lower, since the least caution that passed is partly the luckiest.
    """
    allowed = risk * host_hours.mean()
    hot_rate = monotone(hot / host_hours)
    index = _crossing(hot_rate, risk * allowed / (allowed + 1))
    if index is None:
        return Calibration(float(cautions[-1]), met=bool(hot_rate[-1] <= risk))
    return Calibration(float(np.interp(index, np.arange(len(cautions)), cautions)), met=True)


def unbeaten(hosts: np.ndarray, hot_rate: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The settings that no other beats on both counts, by rising hosts and falling hot rate."""
    order = np.lexsort((hot_rate, hosts))
    hosts, hot_rate = hosts[order], hot_rate[order]
    kept = hot_rate < np.minimum.accumulate(np.append(np.inf, hot_rate[:-1]))
    return hosts[kept], hot_rate[kept]


def hosts_at(hosts: np.ndarray, hot_rate: np.ndarray, risk: float) -> float:
    """Hosts that a swept policy needs for a hot rate of `risk`; NaN if no setting gets there.

    Settings that another beats on both counts are dropped, and the rest are interpolated.
    """
    hosts, hot_rate = unbeaten(hosts, hot_rate)
    index = _crossing(hot_rate, risk)
    return np.nan if index is None else float(np.interp(index, np.arange(len(hosts)), hosts))
