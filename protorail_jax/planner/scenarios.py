"""Scenarios: what each VM may use, taken from what all of them used together in each past slot."""

import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax import lax

from protorail_jax.core.arrays import Array, Numeric
from protorail_jax.core.errors import InputError
from protorail_jax.core.fleet import HOURS_PER_DAY
from protorail_jax.planner.tuning import Tuning
from protorail_jax.policy import Beliefs, Recent, Scenarios

PRIOR_HOURS = 2.0  # a new VM's prior counts for so many hours of its own history

Forecaster = Callable[[Scenarios, Recent], Scenarios]  # `Policy.scenarios`, with its parameters bound


def single_scenario(cores: Array) -> Scenarios:
    """Builds one scenario in which each VM uses its [V] reserved `cores`, for a policy of only rates."""
    chex.assert_rank(cores, 1)
    return Scenarios(cores[:, None, None], jnp.zeros(1))


def _stand_ins(live: Array) -> tuple[Array, Array]:
    """[V, 24] the hour that stands for a missed one at each time of day, and whether it is at that time.

    It is the VM's latest hour at the same time of day, or else its latest of all. `live` is [V, days, 24].
    """
    # Day by day, since XLA does not vectorise a maximum over a middle axis.
    days = (jnp.where(live[:, day], day, -1) for day in range(live.shape[1]))
    same_time = functools.reduce(jnp.maximum, days) * HOURS_PER_DAY + jnp.arange(HOURS_PER_DAY)
    return jnp.where(same_time >= 0, same_time, same_time.max(axis=1, keepdims=True).clip(0)), same_time >= 0


def _peers_use(cpu: Array, settled: Array, peers: Array, fallback: Numeric) -> Array:
    """[V, W] the mean hourly peak of the settled VMs that share a label, else of all settled VMs."""
    peaks = jnp.where(settled[:, None], cpu.max(axis=2), 0)
    total, count = (jax.ops.segment_sum(each, peers, len(peers))[peers] for each in (peaks, 1.0 * settled))
    overall = jnp.where(settled.any(), peaks.sum(axis=0) / settled.sum().clip(1), fallback)
    of_peers = jnp.where(count[:, None] > 0, total / count[:, None].clip(1), overall)
    return jnp.where(peers[:, None] >= 0, of_peers, fallback)


@jax.jit
def scenarios_of(
    cpu: Array, live: Array, vcpus: Array, beliefs: Beliefs = Beliefs(), tuning: Tuning = Tuning()
) -> Scenarios:
    """Builds scenarios from history. Hours that a VM missed are filled from its other hours and its peers.

    Args:
        cpu: [V, W, N] use as a share of the vCPUs, oldest first. W must be a multiple of 24.
        live: [V, W] bool, the hours for which each VM has data.
        vcpus: [V] each VM's size now; 0 if it is not live.
        beliefs: What a policy adds to history.
        tuning: The planner's constants.
    """
    chex.assert_rank([cpu, live, vcpus], [3, 2, 1])
    chex.assert_shape(live, (len(vcpus), cpu.shape[1]))
    chex.assert_is_divisible(live.shape[1], HOURS_PER_DAY)
    (vms, hours, slots), hours_seen = cpu.shape, live.sum(axis=1)
    peers, extra = (jnp.broadcast_to(each, vcpus.shape) for each in (beliefs.peers, beliefs.extra))

    def by_day(hourly: Array) -> Array:
        """[V, days, 24 × N], which a CPU takes in vectors."""
        filled = jnp.broadcast_to(hourly, (*hourly.shape[:2], slots))
        return filled.reshape(vms, -1, HOURS_PER_DAY * slots)

    source, in_phase = _stand_ins(live.reshape(vms, -1, HOURS_PER_DAY))
    unknown = by_day(jnp.where(in_phase, 0, PRIOR_HOURS / (PRIOR_HOURS + hours_seen[:, None]))[..., None])
    seen = by_day(live[..., None])

    def blended(with_peers: bool) -> Array:
        stand_in = jnp.take_along_axis(cpu, source[..., None], axis=1, mode="promise_in_bounds")
        own = jnp.where(seen, cpu.reshape(seen.shape), by_day(stand_in))
        prior: Numeric = tuning.new_share
        if with_peers:
            settled = (hours_seen >= HOURS_PER_DAY) & (vcpus > 0)
            prior = by_day(_peers_use(own.reshape(cpu.shape), settled, peers, prior)[..., None])
        share = (1 - unknown) * own + unknown * prior + extra[:, None, None]
        return jnp.minimum(share, 1) * vcpus[:, None, None]

    needs_peers = jnp.any((peers >= 0) & (vcpus > 0) & ~in_phase.all(axis=1))
    cores = lax.cond(needs_peers, lambda: blended(True), lambda: blended(False)).reshape(cpu.shape)
    has_data = live.astype(jnp.uint8).max(axis=0) > 0  # `any` is far slower down a column
    age = jnp.where(has_data | ~has_data.any(), jnp.arange(hours, 0, -1), jnp.inf)
    return Scenarios(cores, age, _burst(cores, vcpus), beliefs.surprise)


def _burst(cores: Array, vcpus: Array) -> Array:
    """[V] the cores that each VM uses in a surprise: well above its highest in the scenarios."""
    return jnp.minimum(1.5 * cores.max(axis=(1, 2)) + 0.15 * vcpus, vcpus)


def scenarios_from(recent: Recent, forecaster: Forecaster | None, tuning: Tuning = Tuning()) -> Scenarios:
    """History's scenarios, or a forecaster's. Those get the advice too, and are held to each VM's size."""
    if forecaster is None:
        return scenarios_of(recent.cpu, recent.live, recent.vcpus, recent.beliefs, tuning)
    history = scenarios_of(recent.cpu, recent.live, recent.vcpus, recent.beliefs._replace(extra=0.0), tuning)
    own, vcpus = forecaster(history, recent), recent.vcpus
    shape, of_weights = jnp.shape(own.cores), jnp.shape(own.weight)
    if (
        len(shape) != 3
        or shape[:2] != (len(vcpus), *jnp.shape(own.age))
        or of_weights not in ((), shape[1:2])
    ):
        raise InputError(
            f"`scenarios` gave cores of shape {shape}, age of {jnp.shape(own.age)} and weight of "
            f"{of_weights}; for {len(vcpus)} VMs they must be [{len(vcpus)}, W, N], [W] and [W]."
        )
    advised = (recent.beliefs.extra * vcpus)[:, None, None]
    cores = jnp.clip(own.cores + advised, 0, vcpus[:, None, None])
    highest = cores.max(axis=(1, 2))
    top = _burst(cores, vcpus) if own.top is None else own.top
    return own._replace(cores=cores, top=jnp.clip(top, highest, vcpus))
