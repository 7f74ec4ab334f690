"""How a trace is cut in time and into clusters, and the checks that it can be replayed at all."""

from typing import NamedTuple

import numpy as np

from protorail_jax.core.errors import InputError
from protorail_jax.core.fleet import HOURS_PER_WEEK, Fleet
from protorail_jax.core.padding import padded_fleet, round_size
from protorail_jax.policy import WARM_HOURS
from protorail_jax.settings import SiteOptions
from protorail_jax.telemetry.trace import Trace

LEAST_TRAINING_HOURS = WARM_HOURS + 12
REPLAYS = 4  # of calibration


class Fold(NamedTuple):
    """Observed hours, by index. Training has all that come before calibration."""

    calibration: np.ndarray
    test: np.ndarray


def _period_length(observed: int) -> int:
    return HOURS_PER_WEEK if observed >= 3 * HOURS_PER_WEEK else observed // 4


def _calibration(trace: Trace, past: np.ndarray, length: int, remedy: str) -> np.ndarray:
    """The last `length` hours of the past, or its later half if that is less."""
    length = min(length, len(past) // 2)
    if len(past) - length < LEAST_TRAINING_HOURS or length < 12:
        raise InputError(
            f"{trace.label}: too little history. {len(trace.fleet.observed_hours())} hours have data, "
            f"which leaves {len(past)} to train and calibrate on; {remedy}.{trace.coarseness()}"
        )
    return past[-length:]


def folds_of(trace: Trace, count: int) -> list[Fold]:
    """Rolling origins, oldest first; the last test ends with the data."""
    observed = trace.fleet.observed_hours()
    length = _period_length(len(observed))
    remedy = (
        "give at least 4 days, better 3 weeks"
        if count == 1
        else f"give more data or use fewer than --folds={count}"
    )
    starts = [max(len(observed) - back * length, 0) for back in range(count, 0, -1)]
    return [
        Fold(_calibration(trace, observed[:start], length, remedy), observed[start : start + length])
        for start in starts
    ]


def final_calibration(trace: Trace) -> np.ndarray:
    """The hours that calibrate a model which is trained on all the data."""
    observed = trace.fleet.observed_hours()
    return _calibration(trace, observed, HOURS_PER_WEEK, "give at least 3 days, better 2 weeks")


def calibration_replays(fleet: Fleet, hours: np.ndarray) -> list[np.ndarray]:
    """The calibration `hours`, and earlier stretches as long, each about half a stretch before the next.

    One replay would rest on one week's bursts, and on the load at the hour when its VMs were packed.
    These start at four times of day, six hours apart.
    """
    observed = fleet.before(hours[-1] + 1).observed_hours()
    first = len(observed) - len(hours)
    room = max(first - WARM_HOURS, 0)
    step = max(min(len(hours) // 2, room // (REPLAYS - 1)) - 6, 0) // 12 * 12 + 6
    backs = [back for back in range(step, REPLAYS * step, step) if back <= room]
    return [hours, *(observed[first - back :][: len(hours)] for back in backs)]


def check_fits(trace: Trace, site: SiteOptions) -> None:
    """Refuses a VM that is larger than a host."""
    for sizes, most, unit, flag in (
        (trace.fleet.vcpus, site.host_cores, "vCPUs", "host_cores"),
        (trace.fleet.memory_gb, site.host_memory_gb, "GB of memory", "host_memory_gb"),
    ):
        largest = sizes.max(axis=1)
        if largest.max() > np.float32(most):
            raise InputError(
                f"{trace.label}: VM {trace.vm_ids[largest.argmax()]!r} has {largest.max():g} {unit}, "
                f"more than a host's {most:g}; raise --{flag} or leave that VM out."
            )


def split_clusters(fleet: Fleet, most_live: int) -> list[np.ndarray]:
    """VM indices of each cluster. One with more live VMs than `most_live` is dealt into equal parts."""
    clusters = []
    for name in np.unique(fleet.cluster):
        members = np.flatnonzero(fleet.cluster == name)
        parts = max(-(-int(fleet.live[members].sum(axis=0).max()) // most_live), 1)
        # Shuffled, since ids often follow services and a part should mirror the whole.
        dealt = np.random.default_rng(0).permutation(members)
        clusters += [np.sort(dealt[part::parts]) for part in range(parts)]
    return clusters


def cluster_fleet(fleet: Fleet, members: np.ndarray, alone: bool) -> Fleet:
    """The members' fleet. Among several clusters it is padded, so that few sizes compile."""
    return fleet if alone else padded_fleet(fleet, members, round_size(len(members)))
