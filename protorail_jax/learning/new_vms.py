"""Scenarios for VMs with little or no history: the real hours of VMs of their service and likely kind."""

import jax
import jax.numpy as jnp

from protorail_jax.core.arrays import Array
from protorail_jax.core.fleet import HOURS_PER_DAY
from protorail_jax.model.prototypes import nearest, squared_distances
from protorail_jax.model.signature import SIZE, signature
from protorail_jax.policy import WARM_HOURS, Recent, Scenarios

DRAWS = 47  # lenders for each VM. They take turns by the hour, so the count shares no factor with a day
STRANGERS = 1.0  # all VMs of other services together count for so many of the VM's own service
SIZE_POWER = 3  # a VM of twice or half the size lends an eighth as often
_LEVELS = 10  # of use, by which a VM's few hours are compared with a kind's


def _likelihoods(peaks: Array, live: Array, member: Array) -> Array:
    """[V, K] how well each kind explains each VM's [V, W] hourly `peaks`. `member` is [V, K]."""
    level = jnp.minimum(_LEVELS * jnp.sqrt(peaks), _LEVELS - 1).astype(int)
    counts = jnp.stack([(live & (level == each)).sum(axis=1, dtype=float) for each in range(_LEVELS)], axis=1)
    of_kinds = member.T @ counts + 1
    fit = counts @ jnp.log(of_kinds / of_kinds.sum(axis=1, keepdims=True)).T
    # Hours that follow each other are much alike, so n of them count as √n.
    fit = fit / jnp.sqrt(counts.sum(axis=1, keepdims=True).clip(1))
    return jax.nn.softmax(fit, where=member.any(axis=0))


def lenders(prototypes: Array, alive: Array, recent: Recent, lends: Array) -> Array:
    """[V, W] for each VM and past hour, a VM that it may behave like; -1 at a time of day that it has seen.

    Args:
        prototypes: [K, M] one seed's kinds.
        alive: [K] bool, which slots hold one.
        recent: The VMs' usage, sizes and services.
        lends: [V] bool, the VMs that have enough history. At least one must.
    """
    peaks, service = recent.cpu.max(axis=2), jnp.asarray(recent.service)
    size = jnp.maximum(recent.vcpus, 0.1)
    signatures = signature(peaks.T, recent.live.T, recent.hour_of_week)
    kind = nearest(squared_distances(signatures, prototypes[:, :SIZE]), alive)
    likelihoods = _likelihoods(peaks, recent.live, jax.nn.one_hot(kind, len(alive)) * lends[:, None])

    def draw(own: tuple[Array, ...]) -> Array:
        own_service, own_size, likelihood, key = own
        alike = lends * (jnp.minimum(size, own_size) / jnp.maximum(size, own_size)) ** SIZE_POWER
        prior = alike * (((service == own_service) & (service >= 0)) + STRANGERS / alike.sum())
        return jax.random.choice(key, len(kind), (DRAWS,), p=prior * likelihood[kind])

    keys = jax.random.split(jax.random.key(0), len(kind))
    drawn, hours = (
        jax.lax.map(draw, (service, size, likelihoods, keys), batch_size=256),
        jnp.arange(peaks.shape[1]),
    )
    was_seen = jnp.asarray(recent.live).reshape(len(kind), -1, HOURS_PER_DAY).any(axis=1)
    return jnp.where(was_seen[:, hours % HOURS_PER_DAY], -1, drawn[:, hours % DRAWS])


def with_borrowed_hours(prototypes: Array, alive: Array, history: Scenarios, recent: Recent) -> Scenarios:
    """The scenarios of `history`, in which a VM with under a day of its own borrows the times that it lacks.

    A lender's hour stays in its place, so the new VM bursts together with the fleet as its lenders did.
    """
    vcpus, is_known = jnp.asarray(recent.vcpus)[:, None, None], recent.live.sum(axis=1) >= WARM_HOURS
    lends = is_known & (recent.vcpus > 0)
    lender = lenders(prototypes, alive, recent, lends | ~lends.any())
    borrowed = (history.cores / vcpus.clip(1e-6))[lender, jnp.arange(lender.shape[1])] * vcpus
    borrows = (lender >= 0) & ~is_known[:, None] & lends.any()
    return history._replace(cores=jnp.where(borrows[..., None], borrowed, history.cores), top=None)
