"""Which VMs move together: a low-rank model of the covariance of their use."""

from collections.abc import Iterator

import numpy as np
import scipy.linalg

from protorail_jax.core.fleet import HOURS_PER_DAY, Fleet

Moments = tuple[np.ndarray, np.ndarray, np.ndarray]


def _strongest(gram: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    return scipy.linalg.eigh(gram, subset_by_index=(len(gram) - count, len(gram) - 1))


def _principal_factors(deviation: np.ndarray, rank: int) -> np.ndarray:
    """[V, rank] from [V, W], the weakest first. It decomposes the smaller of the two Gram matrices."""
    varying = np.flatnonzero(deviation.any(axis=1))
    if len(varying) >= deviation.shape[1]:
        return deviation @ _strongest(deviation.T @ deviation, rank)[1]
    factors = np.zeros((len(deviation), rank))
    if kept := min(rank, len(varying)):
        rows = deviation[varying]
        variances, directions = _strongest(rows @ rows.T, kept)
        factors[varying, -kept:] = directions * np.sqrt(np.maximum(variances, 0))
    return factors


def _centred(fleet: Fleet, hour: int, window: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean [V], and [V, W] deviations whose products sum to the covariance."""
    span = slice(max(hour - window, 0), hour)
    live = fleet.live[:, span]
    cores = fleet.cpu[:, span].astype(np.float64) * fleet.vcpus[:, hour, None]
    count = live.sum(axis=1)
    mean = cores.sum(axis=1) / np.maximum(count, 1)
    return mean, (cores - mean[:, None]) * live / np.sqrt(np.maximum(count - 1, 1))[:, None]


def _squares(rows: np.ndarray) -> np.ndarray:
    return np.einsum("vw,vw->v", rows, rows)


def comovement(fleet: Fleet, hour: int, window: int, rank: int) -> Moments:
    """Mean [V], factors [V, rank] and leftover variance [V] of the cores used in the window before `hour`.

    Sample covariance ≈ factors · factorsᵀ + diag(leftover), exactly so once `rank` reaches `window`.
    Past shares are taken at today's sizes, and an hour that a VM missed counts as its mean.
    """
    mean, deviation = _centred(fleet, hour, window)
    factors = np.zeros((len(mean), rank))
    if kept := min(rank, deviation.shape[1]):
        factors[:, :kept] = _principal_factors(deviation, kept)
    return mean, factors, np.maximum(_squares(deviation) - _squares(factors), 0)


def _of_close_hours(fleet: Fleet, hours: np.ndarray, window: int, rank: int) -> Iterator[Moments]:
    """VMs that ran throughout at one size share a Gram matrix, of which each hour takes its part."""
    span, sizes = slice(max(hours[0] - window, 0), hours[-1]), fleet.vcpus[:, hours]
    steady = fleet.live[:, span].all(axis=1) & (sizes == sizes[:, :1]).all(axis=1)
    if not max(rank, 1) < window <= min(hours[0], steady.sum()):
        yield from (comovement(fleet, hour, window, rank) for hour in hours)
        return
    cores = fleet.cpu[steady, span].astype(np.float64) * sizes[steady, :1]
    gram, others = cores.T @ cores, fleet._replace(fine_cpu=None).select(np.flatnonzero(~steady))
    back = np.argsort(np.argsort(~steady, kind="stable"))
    for hour in hours:
        own = slice(hour - hours[0], hour - hours[0] + window)
        other_mean, deviation = _centred(others, hour, window)
        mean, centred = cores[:, own].mean(axis=1), gram[own, own] - gram[own, own].mean(axis=0)
        centred -= centred.mean(axis=1, keepdims=True)
        _, directions = _strongest(centred / (window - 1) + deviation.T @ deviation, rank)
        scaled = (directions - directions.mean(axis=0)) / np.sqrt(window - 1)
        factors = np.vstack([cores[:, own] @ scaled, deviation @ directions])
        variance = np.append((_squares(cores[:, own]) - window * mean**2) / (window - 1), _squares(deviation))
        yield (
            np.append(mean, other_mean)[back],
            factors[back],
            np.maximum(variance - _squares(factors), 0)[back],
        )


def comovements(fleet: Fleet, hours: np.ndarray, window: int, rank: int) -> Iterator[Moments]:
    """`comovement` at each of the ascending hours, up to rounding, in a fraction of the time."""
    for day in np.split(hours, range(HOURS_PER_DAY, len(hours), HOURS_PER_DAY)):
        yield from _of_close_hours(fleet, day, window, rank)
