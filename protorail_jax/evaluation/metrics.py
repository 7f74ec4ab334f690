"""From hourly outcomes to the columns of results.csv."""

import numpy as np
import scipy.special

from protorail_jax.core.arrays import Array
from protorail_jax.core.fleet import HOURS_PER_DAY, Fleet
from protorail_jax.evaluation.protocol import split_clusters
from protorail_jax.settings import SiteOptions
from protorail_jax.simulator.hour import Outcome

_RESAMPLES = 1000


def summarise(outcome: Outcome, live_vm_hours: int) -> dict[str, Array]:
    """[L] columns from [L, T] outcomes."""
    host_hours, hot = outcome.hosts.sum(axis=1), outcome.hot.sum(axis=1)
    return {
        "hosts_mean": outcome.hosts.mean(axis=1),
        "hosts_peak": outcome.hosts.max(axis=1),
        "hot_rate": hot / host_hours,
        "saved_cores": outcome.saved_cores.mean(axis=1, dtype=np.float64),
        "moved_per_day": outcome.moves.sum(axis=1) * HOURS_PER_DAY / live_vm_hours,
        "host_hours": host_hours,
        "hot_host_hours": hot,
        "severity_cores": outcome.over_cores.sum(axis=1, dtype=np.float64) / np.maximum(hot, 1),
        "memory_bound": outcome.memory_bound.sum(axis=1) / host_hours,
    }


def hot_rate_interval(hot: np.ndarray, hosts: np.ndarray, confidence: float = 0.95) -> tuple[float, float]:
    """An interval for the hot rate, from [T] hot hosts and hosts in use (means over seeds will do).

    Hot hours come in runs, so whole days are resampled (a circular block bootstrap). That alone would give
    no width when nothing was hot, so the interval is never narrower than the exact one for independent hours.
    """
    block = max(min(HOURS_PER_DAY, len(hot) // 4), 1)
    starts = np.random.default_rng(0).integers(0, len(hot), (_RESAMPLES, -(-len(hot) // block), 1))
    picked = ((starts + np.arange(block)) % len(hot)).reshape(_RESAMPLES, -1)[:, : len(hot)]
    tail = (1 - confidence) / 2
    low, high = np.quantile(
        hot[picked].sum(axis=1) / np.maximum(hosts[picked].sum(axis=1), 1), [tail, 1 - tail]
    )
    events, calm = hot.sum(), hosts.sum() - hot.sum()
    exact_low = scipy.special.betaincinv(events, calm + 1, tail) if events else 0.0
    exact_high = scipy.special.betaincinv(events + 1, calm, 1 - tail) if calm else 1.0
    return float(min(low, exact_low)), float(max(high, exact_high))


def pooled_floor(fleet: Fleet, hours: np.ndarray, site: SiteOptions, risk: float) -> float:
    """The hosts needed if each cluster were one large host: its summed use at the budget's quantile."""
    cores = 0.0
    for members in split_clusters(fleet, site.max_cluster_vms):
        cells = np.ix_(members, hours)
        load = np.einsum("vtn,vt->tn", fleet.samples[cells], fleet.vcpus[cells]).max(axis=1)
        cores += float(np.quantile(load, 1 - risk))
    return cores / (site.hot_threshold * site.host_cores)
