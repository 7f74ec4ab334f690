"""The recommenders of VPA, KRR, Koordinator and Crane: a percentile of used cores, times a margin.

Percentiles are exact, over the samples of --step_minutes; the originals round up to histogram buckets.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import lax

from protorail_jax.core.arrays import Array
from protorail_jax.core.columns import by_columns, over_rows
from protorail_jax.core.history import History, Present
from protorail_jax.policy import Forecast, Policy, has_history, scaled


def weighted_percentile(values: Array, weights: Array, share: float) -> Array:
    """[V] from [W, N, V] integers and their weights: the least with `share` of the weight at or under it.

    Bisection on the value, because sorting every window is an order of magnitude slower in XLA.
    """
    rows = [each.reshape(-1, values.shape[-1]) for each in jnp.broadcast_arrays(values, weights)]
    values, weights = lax.optimization_barrier(rows)  # or XLA works them out anew for each use
    total = over_rows(jnp.add, lambda weight: weight, weights)
    needed = share * total * (1 - 1e-6)  # rounding must not skip an exact tie

    def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) // 2
        enough = (
            over_rows(jnp.add, lambda value, weight: jnp.where(value <= middle, weight, 0), values, weights)
            >= needed
        )
        return jnp.where(enough, low, jnp.minimum(middle + 1, high)), jnp.where(enough, middle, high)

    highest = over_rows(jnp.maximum, lambda value: value, values)
    return lax.while_loop(lambda bounds: jnp.any(bounds[0] < bounds[1]), halve, (0 * highest, highest))[1]


@dataclasses.dataclass(frozen=True)
class Percentile(Policy):
    share: float
    margin: float
    window_hours: int
    half_life_hours: float = np.inf
    least_cores: float = 0.0

    _effort = "moderate"

    @property
    def caution_range(self) -> tuple[float, float]:
        return 0.45, 6.0

    @property
    def history_hours(self) -> int:
        return self.window_hours

    def weights(self, millicores: Array, live: Array) -> Array:
        """[W, 1 or N, V]."""
        decay = 0.5 ** (jnp.arange(self.window_hours)[::-1, None] / self.half_life_hours)
        return (decay * live)[:, None]

    def _millicores(self, samples: Array, vcpus: Array, live: Array) -> Array:
        used = jnp.rint(samples * vcpus[:, None] * 1000).astype(jnp.int32)
        return weighted_percentile(used, self.weights(used, live), self.share)

    def rates(self, parameters: None, history: History, present: Present) -> Forecast:
        cores = by_columns(self._millicores, history.samples, history.vcpus, history.live) / 1000
        rate = jnp.maximum(self.margin * cores, self.least_cores) / jnp.maximum(present.vcpus, 1e-3)
        return scaled(rate, has_history(history, present))


@dataclasses.dataclass(frozen=True)
class PercentileOfUse(Percentile):
    """Each sample weighs as much as it uses, and at least 1e-5 cores, as in Crane's histogram."""

    def weights(self, millicores: Array, live: Array) -> Array:
        return super().weights(millicores, live) * jnp.maximum(millicores, 0.01)


VPA = Percentile(share=0.90, margin=1.15, window_hours=192, half_life_hours=24, least_cores=0.025)
KRR = Percentile(share=0.95, margin=1.0, window_hours=336, least_cores=0.01)
KOORDINATOR = Percentile(share=0.95, margin=1.10, window_hours=168, half_life_hours=12)
CRANE = PercentileOfUse(share=0.99, margin=1.15, window_hours=168)
