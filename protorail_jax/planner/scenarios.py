"""Scenarios: what each VM may use, taken from what all of them used together in each past slot."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp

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
    """[V, W] the hour that stands for each, and whether that is at the same time of day.

    An hour that a VM missed takes its latest at the same time of day, or else its latest of all.
    """
    hour = jnp.arange(live.shape[1])
    seen = jnp.where(live, hour, -1)
    same_time = jnp.tile(seen.reshape(len(live), -1, HOURS_PER_DAY).max(axis=1), len(hour) // HOURS_PER_DAY)
    latest = seen.max(axis=1, keepdims=True).clip(0)
    return jnp.where(live, hour, jnp.where(same_time >= 0, same_time, latest)), same_time >= 0


def _peers_use(cpu: Array, settled: Array, peers: Array, fallback: Numeric) -> Array:
    """[V, W] the mean hourly peak of the settled VMs that share a label, else of all settled VMs."""
    peaks = jnp.where(settled[:, None], cpu.max(axis=2), 0)
    total, count = (jax.ops.segment_sum(each, peers, len(peers))[peers] for each in (peaks, 1.0 * settled))
    overall = jnp.where(settled.any(), peaks.sum(axis=0) / settled.sum().clip(1), fallback)
    of_peers = jnp.where(count[:, None] > 0, total / count[:, None].clip(1), overall)
    return jnp.where(peers[:, None] >= 0, of_peers, fallback)


def scenarios_of(
    cpu: Array, live: Array, vcpus: Array, beliefs: Beliefs = Beliefs(), tuning: Tuning = Tuning()
) -> Scenarios:
    """Builds scenarios from history. Hours that a VM missed are filled from its other hours and its peers.

    Args:
        cpu: [V, W, N] use as a share of the vCPUs, oldest first. W must be a multiple of 24.
        live: [V, W] bool, the hours for which each VM has data.
        vcpus: [V] each VM's size now; 0 if it is not live.
    """
    chex.assert_rank([cpu, live, vcpus], [3, 2, 1])
    chex.assert_shape(live, (len(vcpus), cpu.shape[1]))
    chex.assert_is_divisible(live.shape[1], HOURS_PER_DAY)
    source, in_phase = _stand_ins(live)
    own, hours_seen = (
        jnp.take_along_axis(cpu, source[..., None], axis=1, mode="promise_in_bounds"),
        live.sum(axis=1),
    )
    settled, peers = (hours_seen >= HOURS_PER_DAY) & (vcpus > 0), jnp.broadcast_to(beliefs.peers, vcpus.shape)
    prior = _peers_use(own, settled, peers, tuning.new_share)
    unknown = jnp.where(in_phase, 0, PRIOR_HOURS / (PRIOR_HOURS + hours_seen[:, None]))
    share = (1 - unknown)[..., None] * own + (unknown * prior)[..., None]
    share = jnp.minimum(share + jnp.broadcast_to(beliefs.extra, vcpus.shape)[:, None, None], 1)
    age = jnp.arange(live.shape[1], 0, -1)
    age = jnp.where(live.any(axis=0) | ~live.any(), age, jnp.inf)
    top = _burst(share.max(axis=(1, 2))) * vcpus
    return Scenarios(share * vcpus[:, None, None], age, top, beliefs.surprise)


def _burst(highest_share: Array) -> Array:
    return jnp.minimum(1.5 * highest_share + 0.15, 1)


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
    top = _burst(highest / vcpus.clip(1e-6)) * vcpus if own.top is None else own.top
    return own._replace(cores=cores, top=jnp.clip(top, highest, vcpus))
