"""Which VMs move together: a low-rank model of the covariance of their use."""

import numpy as np
import scipy.linalg

from protorail_jax.core.fleet import Fleet


def _principal_factors(deviation: np.ndarray, rank: int) -> np.ndarray:
    """[V, rank] from [V, W], the weakest first. It decomposes the smaller of the two Gram matrices."""
    varying, width = np.flatnonzero(deviation.any(axis=1)), deviation.shape[1]
    if len(varying) >= width:
        _, directions = scipy.linalg.eigh(deviation.T @ deviation, subset_by_index=(width - rank, width - 1))
        return deviation @ directions
    factors, vms = np.zeros((len(deviation), rank)), len(varying)
    if kept := min(rank, vms):
        rows = deviation[varying]
        variances, directions = scipy.linalg.eigh(rows @ rows.T, subset_by_index=(vms - kept, vms - 1))
        factors[varying, -kept:] = directions * np.sqrt(np.maximum(variances, 0))
    return factors


def comovement(fleet: Fleet, hour: int, window: int, rank: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Mean [V], factors [V, rank] and leftover variance [V] of the cores used in the window before `hour`.

    Sample covariance ≈ factors · factorsᵀ + diag(leftover), exactly so once `rank` reaches `window`.
    Past shares are taken at today's sizes, and an hour that a VM missed counts as its mean.
    """
    span = slice(max(hour - window, 0), hour)
    live = fleet.live[:, span]
    count, vcpus = live.sum(axis=1), fleet.vcpus[:, hour]
    deviation = fleet.cpu[:, span].astype(np.float64)  # changed in place, since this runs for every hour
    share = deviation.sum(axis=1) / np.maximum(count, 1)
    deviation -= share[:, None]
    deviation[~live] = 0
    deviation *= (vcpus / np.sqrt(np.maximum(count - 1, 1)))[:, None]
    mean = share * vcpus
    factors = np.zeros((len(mean), rank))
    if kept := min(rank, deviation.shape[1]):
        factors[:, :kept] = _principal_factors(deviation, kept)
    leftover = np.einsum("vw,vw->v", deviation, deviation) - np.square(factors).sum(axis=1)
    return mean, factors, np.maximum(leftover, 0)
