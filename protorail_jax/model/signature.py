"""A VM's signature: five figures of its week that hardly change by the hour. Kinds are clusters of them."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from protorail_jax.core.arrays import Array
from protorail_jax.core.columns import by_columns, over_rows
from protorail_jax.core.fleet import HOURS_PER_DAY

SIZE = 5
# Levels are compared by their roots. Without this, idle VMs at 1% and at 2% would often make two kinds.
_OFFSET = 0.02
_HALVINGS = 8


class Behaviour(NamedTuple):
    """A signature in plain terms. Levels are of hourly peaks, as shares of the vCPUs."""

    mean: float
    median: float
    p95: float
    rhythm: float  # the daily wave's amplitude over the gap from median to P95; about 1 for a pure wave
    peak_hour: float  # of that wave, UTC


def _percentiles(roots: Array, live: Array) -> Array:
    """[2, V] the median and P95 of [W, V], by bisection: sorting is an order of magnitude slower in XLA."""
    count = over_rows(jnp.add, lambda seen: seen.astype(jnp.float32), live)
    needed, roots = jnp.array([[0.5], [0.95]], roots.dtype) * count, jnp.where(live, roots, jnp.inf)

    def halve(step: Array, guess: Array) -> Array:
        under = over_rows(jnp.add, lambda root: (root <= guess).astype(jnp.float32), roots[:, None])
        return guess + jnp.where(under >= needed, -0.25, 0.25) * 0.5**step

    return lax.fori_loop(0, _HALVINGS, halve, jnp.full_like(needed, 0.5))


def signature(peaks: Array, live: Array, hour_of_week: Array) -> Array:
    """[V, 5] in [-1, 1]: the levels of mean, median and P95, then the daily wave's cosine and sine.

    Args:
        peaks: [W, V] hourly peaks as shares of the vCPUs, oldest first; 0 where a VM has no data.
        live: [W, V] where it has.
        hour_of_week: Of the hour that follows them.
    """
    live, hours, roots = live > 0, jnp.maximum(live.sum(axis=0), 1), jnp.sqrt(peaks + _OFFSET)
    levels: list[Array] = [jnp.sqrt(peaks.sum(axis=0) / hours + _OFFSET)]
    levels += list(by_columns(_percentiles, roots, live))

    deviation = (roots - (roots * live).sum(axis=0) / hours) * live
    back, now = (2 * np.pi / HOURS_PER_DAY * at for at in (np.arange(len(live), 0, -1), hour_of_week))
    waves = np.stack([np.cos(back), np.sin(back)]).astype(np.float32)
    even, odd = 2 * jnp.matmul(waves, deviation, precision="highest") / hours
    wave = [even * jnp.cos(now) + odd * jnp.sin(now), even * jnp.sin(now) - odd * jnp.cos(now)]
    return jnp.stack([level - 0.5 for level in levels] + wave, axis=-1).clip(-1, 1)


def behaviour_of(point: np.ndarray) -> Behaviour:
    """Of one [5] signature."""
    mean, median, p95 = np.clip(np.square(point[:3] + 0.5) - _OFFSET, 0, 1).tolist()
    rhythm = np.hypot(*point[3:]) / max(point[2] - point[1], 0.1)
    peak_hour = np.arctan2(point[4], point[3]) / (2 * np.pi) % 1 * HOURS_PER_DAY
    return Behaviour(mean, median, p95, float(rhythm), float(peak_hour))
