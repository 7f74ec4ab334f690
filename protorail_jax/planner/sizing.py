"""How many hosts: the fewest for a fresh placement, and when a running one should open or free a host."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from protorail_jax.core.arrays import Array, Numeric
from protorail_jax.planner import moves
from protorail_jax.planner.moves import NO_HOST, Plan, Problem
from protorail_jax.planner.risk import host_peaks, hot_odds
from protorail_jax.planner.scenarios import Scenarios
from protorail_jax.planner.tuning import Tuning

POLISH_MOVES = 6  # for each host, after a fresh placement
SURGE = 1.03  # arrivals that add so much load get hosts at once, before they are placed


class Target(NamedTuple):
    """What the hosts must achieve."""

    line: Array  # [H] cores
    risk: Numeric
    caution: Numeric = 1.0


def vms_on(host: Array, hosts: int) -> Array:
    return jax.ops.segment_sum(jnp.ones_like(host), host, hosts)


def hot_rate(
    scenarios: Scenarios, peaks: Array, vms: Array, target: Target, tuning: Tuning, scale: Numeric = 1.0
) -> Array:
    """The estimate over the hosts in use. No host can help a VM that is hot alone, so it is left out."""
    odds = hot_odds(scenarios, peaks, target.line, target.caution * scale, tuning)
    return jnp.where(vms > 1, odds, 0).sum() / (vms > 0).sum().clip(1)


def _too_hot_pooled(scenarios: Scenarios, capacity: Array, target: Target, tuning: Tuning) -> Array:
    """[H] whether one large host with each of these lines would be over the budget."""
    vms, hours, _ = scenarios.cores.shape
    capped = jnp.minimum(scenarios.cores.reshape(vms, -1), target.line.max() / target.caution)
    pooled = (jnp.ones(vms) @ capped).reshape(hours, -1).max(axis=1)
    pooled = jnp.broadcast_to(pooled, (len(target.line), hours))
    return hot_odds(scenarios, pooled, capacity, target.caution, tuning) > target.risk


def _lower_bound(scenarios: Scenarios, problem: Problem, target: Target, tuning: Tuning) -> Array:
    """The first hosts of the table that would do if they were one large host."""
    too_hot = _too_hot_pooled(scenarios, jnp.cumsum(target.line), target, tuning)
    too_small = jnp.cumsum(1.0 * problem.memory_limit) < (1.0 * problem.memory).sum()
    return 1 + (too_hot | too_small).sum()


def fewest_hosts(
    problem: Problem,
    scenarios: Scenarios,
    line: Array,
    risk: Numeric,
    key: Array,
    caution: Numeric = 1.0,
    tuning: Tuning = Tuning(),
) -> tuple[Plan, Array]:
    """Places all VMs afresh on as few hosts as keep the estimated risk in budget, taking hosts in order.

    Args:
        problem: From `problem_of`.
        scenarios: Those that `problem` was built from.
        line: [H] the use in cores above which each host is hot.
        risk: The share of host-hours that may be hot.
        key: Varies the order in which VMs are placed.
        caution: Multiplies the load in the estimate.
        tuning: The planner's constants.

    Returns:
        The plan and its estimated share of hot hours, which is above `risk` only if all H hosts were too few.
    """
    problem, target = jax.tree.map(jnp.asarray, problem), Target(jnp.asarray(line), risk, caution)
    index, noise = jnp.arange(len(line)), moves.order_noise(key, len(problem.live))
    nowhere = jnp.full(len(problem.live), NO_HOST)

    def attempt(carry: tuple[Array, Plan, Array]) -> tuple[Array, Plan, Array]:
        packed, open = moves.place_waiting(
            moves.packed_of(problem, nowhere), problem, index < carry[0], noise
        )
        host = moves.descend(packed, problem, open, POLISH_MOVES * open.sum(), tuning.least_gain)[0].host
        rate = hot_rate(
            scenarios, host_peaks(scenarios, host, len(line)), vms_on(host, len(line)), target, tuning
        )
        # Far from the budget, a large cluster takes longer strides.
        stride = jnp.where(rate > 10 * risk, 1 + open.sum() // 40, 1)
        return open.sum() + stride, Plan(host, open), rate

    def too_hot(carry: tuple[Array, Plan, Array]) -> Array:
        return (carry[2] > risk) & ~carry[1].open.all()

    start = _lower_bound(scenarios, problem, target, tuning), Plan(nowhere, index < 0), jnp.float32(jnp.inf)
    return lax.while_loop(too_hot, attempt, start)[1:]


class Review(NamedTuple):
    """What a running placement remembers between two looks at its risk."""

    open: Array  # [H] bool. A host that is closed and still has VMs is being drained
    strained_hours: Array  # [] for which the estimate has been too high
    calm_hours: Array  # [] for which one host fewer would have done


def review(
    last: Review,
    host: Array,
    problem: Problem,
    scenarios: Scenarios,
    target: Target,
    hours: Numeric,
    tuning: Tuning,
) -> Review:
    """Opens hosts, or picks one to drain, `hours` after the `last` review. Arrivals have no host yet."""
    index, mean = (
        jnp.arange(len(last.open)),
        scenarios.cores.mean(axis=2) @ scenarios.weights(tuning.half_life_hours),
    )
    peaks, vms = host_peaks(scenarios, host, len(index)), vms_on(host, len(index))
    growth = mean.sum() / jnp.where(host == NO_HOST, 0, mean).sum().clip(1e-6)
    in_service = last.open | (vms > 0)
    capacity = (target.line * in_service).sum()

    def estimate_with(change: Numeric) -> Array:
        """The estimate with the arrivals, if the load were spread evenly over the changed capacity."""
        scale = growth * (target.line * (vms > 0)).sum() / jnp.maximum(capacity + change, 1e-6)
        return hot_rate(scenarios, peaks, vms, target, tuning, scale)

    strained = estimate_with(0) > tuning.open_above * target.risk
    strained_hours = jnp.where(strained, last.strained_hours + hours, 0)
    spare = jnp.cumsum(target.line * ~in_service) - target.line  # capacity opened before each closed host
    for_arrivals = lax.cond(  # an estimate for each host is costly, and seldom needed
        strained & (growth > SURGE),
        lambda: (jax.vmap(estimate_with)(spare) > target.risk) & (spare < (growth - 1) * capacity),
        lambda: jnp.zeros(len(index), bool),
    )
    strained_too_long = strained_hours >= tuning.patience_hours
    draining = in_service & ~last.open
    next_host = index == jnp.argmax(~in_service)
    opened = ~in_service & (for_arrivals | strained_too_long & ~draining.any() & next_host)
    # With no two VMs on a host there is no estimate to scale, so the pooled load sizes the hosts.
    opened |= ~in_service & lax.cond(
        (growth > SURGE) & (vms <= 1).all(),
        lambda: _too_hot_pooled(scenarios, (capacity + spare).clip(1e-6), target, tuning),
        lambda: jnp.zeros(len(index), bool),
    )

    fewest = index == jnp.argmin(jnp.where(last.open, vms, len(host) + 1))
    leaving = jnp.where(draining.any(), draining, fewest)
    without = estimate_with(-(target.line * leaving).sum())
    memory_fits = (1.0 * problem.memory).sum() <= 0.95 * (
        1.0 * problem.memory_limit * (in_service & ~leaving)
    ).sum()
    calm = (
        (without <= tuning.free_below * target.risk) & memory_fits & ~draining.any() & (last.open.sum() > 1)
    )
    calm_hours = jnp.where(calm, last.calm_hours + hours, 0)
    drained = fewest & (calm_hours >= 2 * tuning.patience_hours)
    kept = draining & ((without > tuning.open_above * target.risk) | ~memory_fits)
    changed = (opened | drained | kept).any()
    open = (last.open | opened | kept) & ~drained
    # After a change the moves need time to act on it.
    return Review(
        open,
        jnp.where(
            changed,
            -tuning.patience_hours,
            jnp.where(last.strained_hours < 0, last.strained_hours + hours, strained_hours),
        ),
        jnp.where(changed, 0, calm_hours),
    )
