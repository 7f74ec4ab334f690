"""What the model knows of a VM at a decision: summaries of the week before, at several scales.

Scales are fixed, not fitted, so a model carries no statistics of the fleet that it was trained on.
"""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np

from protorail_jax.core.arrays import Array
from protorail_jax.core.fleet import HOURS_PER_DAY, HOURS_PER_WEEK
from protorail_jax.core.history import History, Present
from protorail_jax.model.encoders import Observation
from protorail_jax.model.signature import signature

WINDOW_HOURS = HOURS_PER_WEEK
ANCHORS = 4  # the leading features: the shape of the VM's day, which the encoder passes through
_SPANS = (3, 6, 12, 24, 72, WINDOW_HOURS)
_AGE = np.arange(WINDOW_HOURS, 0, -1)  # [W] hours before the decision


def _level(share: Array) -> Array:
    """Rescales a share by its square root, which spreads out the many VMs that idle at a few percent."""
    return 2 * jnp.sqrt(jnp.maximum(share, 0)) - 0.5


def _weighted_sums(weights: np.ndarray, series: Array) -> Array:
    return jnp.matmul(weights.astype(np.float32), series, precision="highest")


def _day_shape(deviation: Array, spread: Array, count: Array, hour_of_week: Array) -> dict[str, Array]:
    """Correlation with the clock's daily and half-daily waves: near 0 for a VM without a rhythm."""
    shape = {}
    for name, turns in (("day", 1), ("half_day", 2)):
        back, now = (2 * np.pi * turns / HOURS_PER_DAY * hours for hours in (_AGE, hour_of_week))
        even, odd = (
            _weighted_sums(np.stack([np.cos(back), np.sin(back)]), deviation) * 2**0.5 / (count * spread)
        )
        shape[f"{name}_cos"] = even * jnp.cos(now) + odd * jnp.sin(now)
        shape[f"{name}_sin"] = even * jnp.sin(now) - odd * jnp.cos(now)
    return shape


def named_features(history: History, present: Present) -> dict[str, Array]:
    """The [V] values of each feature, by its name and in the order in which the model reads them."""
    cpu, live = history.cpu, history.live.astype(jnp.float32)
    spans = np.stack([span >= _AGE for span in _SPANS])
    same_hour = _AGE % HOURS_PER_DAY == 0
    selections = np.concatenate([spans, same_hour[None]])
    counts = jnp.maximum(_weighted_sums(selections, live), 1)
    # Means are over every sample, and all else is of hourly peaks.
    *means, same_hour_mean = _weighted_sums(selections, history.samples.mean(axis=1)) / counts
    week_count, week_mean, week_peak = counts[len(_SPANS) - 1], means[-1], cpu.max(axis=0)

    mean_peak = week_mean if history.fine_cpu is None else cpu.sum(axis=0) / week_count
    deviation = (cpu - mean_peak) * live
    spread = jnp.sqrt(jnp.square(deviation).sum(axis=0) / week_count + 1e-6)
    features = _day_shape(deviation, spread, week_count, present.hour_of_week)

    def or_week(value: Array, seen: Array) -> Array:
        return _level(jnp.where(seen > 0, value, week_mean))  # a missing hour is not an idle one

    for lag in (1, 2, 23, 24, 25, WINDOW_HOURS):
        features[f"lag_{lag}"] = or_week(cpu[-lag], live[-lag])
    for span, mean in zip(_SPANS, means, strict=True):
        seen = live[-span:].max(axis=0)
        features[f"mean_{span}"] = or_week(mean, seen)
        features[f"peak_{span}"] = or_week(cpu[-span:].max(axis=0), seen)
    features["same_hour_mean"] = _level(same_hour_mean)
    features["same_hour_peak"] = _level(cpu[::HOURS_PER_DAY].max(axis=0))
    features["spread"] = _level(spread)
    features["hourly_change"] = _level(
        (jnp.abs(jnp.diff(cpu, axis=0)) * live[1:] * live[:-1]).sum(axis=0) / week_count
    )
    features["time_near_peak"] = _level((cpu > 0.5 * week_peak).sum(axis=0) / week_count)
    features["seen_last_hour"] = live[-1]
    features["seen_day"] = live[-HOURS_PER_DAY:].mean(axis=0)

    cluster_mean = (history.cluster_cpu * live).sum(axis=0) / week_count
    cluster_deviation = (history.cluster_cpu - cluster_mean) * live
    cluster_spread = jnp.sqrt(jnp.square(cluster_deviation).sum(axis=0) / week_count + 1e-6)
    correlation = (deviation * cluster_deviation).sum(axis=0) / (week_count * spread * cluster_spread)
    features["cluster_correlation"] = 2 * correlation
    features["cluster_swing"] = 4 * correlation * spread
    features["cluster_level"] = jnp.tanh(cluster_deviation[-1] / (2 * cluster_spread))
    features["cluster_trend"] = jnp.tanh((cluster_deviation[-1] - cluster_deviation[-2]) / cluster_spread)
    features["service_lag_1"] = _level(history.service_cpu[-1])
    features["service_lag_24"] = _level(history.service_cpu[-HOURS_PER_DAY])
    features["service_peak"] = _level(history.service_cpu.max(axis=0))

    features["vcpus"] = jnp.log2(jnp.maximum(present.vcpus, 0.01)) / 2 - 1
    features["memory"] = jnp.log2(1 + present.memory_gb) / 4 - 0.5
    features["mem_lag_1"] = _level(history.mem[-1])
    features["mem_mean"] = _level(history.mem[-HOURS_PER_DAY:].mean(axis=0))
    features["net_lag_1"] = jnp.log1p(history.net_kbps[-1]) / 5
    features["net_mean"] = jnp.log1p(history.net_kbps[-HOURS_PER_DAY:].mean(axis=0)) / 5
    clock = 2 * np.pi * present.hour_of_week / HOURS_PER_DAY
    features["clock_cos"], features["clock_sin"] = jnp.cos(clock), jnp.sin(clock)
    features["weekend"] = (present.hour_of_week >= 5 * HOURS_PER_DAY).astype(jnp.float32)
    return features


CONTEXT_FEATURES = 16  # the trailing features: all but the VM's own CPU history
# Features that describe one single hour. Where VMs move together, they identify the hour, so a network could
# memorise when the bursts came.
HOUR_MARKS = ("lag_23", "lag_24", "lag_25", "lag_168", "cluster_level", "cluster_trend")
SERVICE_MARKS = ("service_lag_1", "service_lag_24", "service_peak")  # likewise, but a new VM has no others


@functools.cache
def names() -> list[str]:
    """The model's inputs, in order."""
    found: list[str] = []
    history = History(*np.zeros((len(History._fields) - 1, WINDOW_HOURS, 1)))
    present = Present(*np.zeros((len(Present._fields), 1)))
    jax.eval_shape(lambda *inputs: found.extend(named_features(*inputs)), history, present)
    return found


def indices_of(chosen: tuple[str, ...]) -> tuple[int, ...]:
    """The places of the `chosen` features among the model's inputs."""
    return tuple(map(names().index, chosen))


def summarise(history: History, present: Present) -> Array:
    """[B, F] features."""
    chex.assert_shape(history.cpu, (WINDOW_HOURS, *present.vcpus.shape))
    return jnp.stack(list(named_features(history, present).values()), axis=-1)


def as_sequence(cpu: Array, live: Array) -> Array:
    """[..., 24, 14] from [..., W]: step i holds hour i of each of the seven days, so 24 steps span a week."""
    days = jnp.concatenate([_level(cpu) * live, live.astype(jnp.float32)], axis=-1)
    return days.reshape(*days.shape[:-1], -1, HOURS_PER_DAY).swapaxes(-1, -2)


def observe(history: History, present: Present) -> Observation:
    """Computes the encoders' input for each of V VMs, so that B = V.

    Args:
        history: Their usage in the 168 hours before.
        present: Their sizes and ages now, and the hour of the week.
    """
    sequence = as_sequence(history.cpu.T, history.live.T)
    return Observation(
        summarise(history, present), sequence, signature(history.cpu, history.live, present.hour_of_week)
    )
