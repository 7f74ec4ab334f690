"""From the model's rates to the ones that are emitted."""

from typing import NamedTuple

import numpy as np

from protorail_jax.core.arrays import Array, Numeric
from protorail_jax.core.fleet import HOURS_PER_DAY, Fleet
from protorail_jax.settings import GuardOptions

# Each overrules the later ones.
GUARDRAILS = ("pinned", "at_cap", "little_history", "sustained_use", "floor", "dead_band", "slow_decrease")
AT_CAP = 0.95  # a guest that is always busy shows a little under 100%


class Guarded(NamedTuple):
    rate: np.ndarray
    guardrail: np.ndarray  # the name of the one that set the rate; "" for none


def sustained_use(fleet: Fleet, hour: int, vcpus: np.ndarray, period_hours: int) -> np.ndarray:
    """[V] use in the day before `hour`, or the period if longer, as a share of today's `vcpus`.

    It is the median; for a period under a day, which may lie in the VM's quiet hours, the lower quartile.
    It is 1 for a VM whose median is at its cap, as its demand is unknown, and 0 for one with no row.
    """
    window = slice(max(hour - max(HOURS_PER_DAY, period_hours), 0), hour)
    use = fleet.samples[:, window]
    cores = np.where(fleet.live[:, window, None], use * fleet.vcpus[:, window, None], np.inf)
    if not cores.size:
        return np.zeros(len(vcpus))
    samples = fleet.live[:, window].sum(axis=1) * use.shape[2]
    shares = np.sort(cores.reshape(len(cores), -1)) / np.maximum(vcpus, 1e-6, dtype=float)[:, None]
    median, quartile = (
        np.where(samples > 0, shares[np.arange(len(shares)), samples // part], 0) for part in (2, 4)
    )
    return np.where(median >= AT_CAP, 1.0, median if period_hours >= HOURS_PER_DAY else quartile)


def damped(
    advised: np.ndarray, previous: np.ndarray, options: GuardOptions, periods: float = 1
) -> np.ndarray:
    """Small changes wait, falls come in steps, and rises come at once. `previous` is NaN for a new VM.

    A step is in proportion to the `periods` that have passed, up to one, so a retry takes none.
    """
    stepped = np.fmax(advised, previous * (1 - options.max_decrease) ** min(periods, 1))
    return np.where(np.abs(advised - previous) <= options.dead_band * previous, previous, stepped)


def floor_of(vcpus: np.ndarray, options: GuardOptions) -> np.ndarray:
    return np.clip(options.min_cores / np.maximum(vcpus, 1e-6), options.min_rate, 1)


def guard(
    advised: np.ndarray,
    previous: np.ndarray,
    floor: np.ndarray,
    sustained: np.ndarray,
    pinned: np.ndarray,
    little_known: np.ndarray,
    options: GuardOptions,
    periods: float,
) -> Guarded:
    """[V] each. Floors and full requests overrule the previous rate."""
    least = np.maximum(floor, sustained)
    wanted = np.maximum(advised, least)
    rate = np.where(pinned | little_known, 1.0, np.maximum(damped(wanted, previous, options, periods), least))
    causes = {
        "pinned": pinned,
        "at_cap": sustained == 1,
        "little_history": little_known,
        "": rate == advised,
        "sustained_use": rate == sustained,
        "floor": rate == floor,
        "dead_band": np.abs(wanted - previous) <= options.dead_band * previous,
    }
    return Guarded(rate, np.select(list(causes.values()), list(causes), "slow_decrease"))


def pooled(rates: Numeric, vcpus: Array) -> Array:
    """The one rate that reserves as much as [..., V] `rates` do: Σ rate × vCPUs / Σ vCPUs."""
    return (rates * vcpus).sum(axis=-1) / vcpus.sum(axis=-1).clip(1e-6)
