"""A host's risk in two forms: a smooth cost that guides moves, and an estimate of the share of hot hours."""

import chex
import jax
import jax.numpy as jnp

from protorail_jax.core.arrays import Array, Numeric
from protorail_jax.planner.scenarios import Scenarios
from protorail_jax.planner.tuning import Tuning


def slot_weights(scenarios: Scenarios, tuning: Tuning) -> Array:
    """[K] for K = W × N scenarios."""
    weight = (1 - tuning.recent_weight) * scenarios.weights(tuning.half_life_hours)
    weight += tuning.recent_weight * scenarios.weights(1.0)
    slots = scenarios.cores.shape[2]
    return jnp.repeat(weight / slots, slots)


def pressure(scenarios: Scenarios, theta: Numeric, tuning: Tuning) -> Array:
    """[V, K] log E[exp(θ × use)] in each scenario. VMs' pressures add up on a host, surprises included."""
    plain = theta * scenarios.cores.reshape(len(scenarios.cores), -1)
    if scenarios.top is None:
        return plain
    top, odds = theta * scenarios.top[:, None], jnp.reshape(tuning.surprise * scenarios.surprise, (-1, 1))
    as_then = jnp.exp(plain - top)  # at most 1, so nothing overflows
    any_time = (as_then @ slot_weights(scenarios, tuning))[:, None]
    mixed = (1 - tuning.shuffled - odds) * as_then + tuning.shuffled * any_time + odds
    return jnp.where(top > 0, top + jnp.log(mixed), 0)


def host_peaks(scenarios: Scenarios, host: Array, hosts: int) -> Array:
    """Returns [H, W] the peak load in cores that each host would have had in each past hour.

    Args:
        scenarios: What the V VMs may use.
        host: [V] each VM's host, -1 for none.
        hosts: H, the number of hosts.
    """
    chex.assert_shape(host, scenarios.cores.shape[:1])
    return jax.ops.segment_sum(scenarios.cores, host, hosts).max(axis=2)


def hot_odds(
    scenarios: Scenarios, peaks: Array, line: Numeric, caution: Numeric = 1.0, tuning: Tuning = Tuning()
) -> Array:
    """Estimates [H] the share of hours in which each host will be hot.

    Near misses count in part, so that a few weeks can tell 1% from 0.1%. A `single_scenario` gives 0 or 1.

    Args:
        scenarios: Give each hour its weight.
        peaks: [H, W] cores, from `host_peaks`.
        line: [H] the use in cores above which each host is hot.
        caution: Multiplies the load.
        tuning: The planner's constants.
    """
    chex.assert_shape(peaks, (None, len(scenarios.age)))
    share = caution * peaks / jnp.reshape(line, (-1, 1))
    if scenarios.top is None:
        return 1.0 * (share[:, 0] > 1)
    odds = jax.nn.sigmoid((tuning.load_factor * share - 1) / tuning.softness)
    return odds @ scenarios.weights(tuning.estimate_half_life_hours)
