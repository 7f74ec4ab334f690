"""The prototype terms, Eq. 2 to 4, each with its advice gates (Eq. 11) inside the sum."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from protorail_jax.core.arrays import Array, Numeric
from protorail_jax.model.prototypes import check_alive, nearest, squared_distances


class Gates(NamedTuple):
    """The factors Φ by which feedback scales parts of the loss (Eq. 11). All ones means no feedback."""

    prototype: Array  # [K] on Eq. 2 and 4, and under LearnedKinds on the odds of its members' rates
    pair: Array  # [K, K] on Eq. 3; read above the diagonal
    action: Array  # [E] on each entity's imitation loss, or under LearnedKinds or HostLoss on its odds


class Terms(NamedTuple):
    """The four terms of the loss (Eq. 8), or their weights w1 to w4."""

    representative: Numeric
    diversity: Numeric
    interpretable: Numeric
    imitation: Numeric


def neutral_gates(slots: int, entities: int) -> Gates:
    """Returns gates of all ones, which change nothing, for K prototype `slots` and E `entities`."""
    return Gates(jnp.ones(slots), jnp.ones((slots, slots)), jnp.ones(entities))


def _mean_over(values: Array, counted: Array) -> Array:
    return jnp.where(counted, values, 0).sum() / jnp.maximum(counted.sum(), 1)


def representative(distances: Array, alive: Array, gate: Array) -> Array:
    """Eq. 2: the mean squared distance from a prototype to the examples that are nearest to it.

    It is averaged over the prototypes that have such examples in the batch.

    Args:
        distances: [B, K] squared distances from examples to prototypes.
        alive: [K] bool, which slots hold a prototype.
        gate: [K] `Gates.prototype`.
    """
    chex.assert_shape(distances, (None, len(alive)))
    chex.assert_equal_shape([alive, gate])
    member = jax.nn.one_hot(nearest(distances, alive), len(alive))
    members = member.sum(axis=0)
    return _mean_over(gate * (member * distances).sum(axis=0) / jnp.maximum(members, 1), members > 0)


def diversity(prototypes: Array, alive: Array, gate: Array) -> Array:
    """Eq. 3: minus the mean squared distance between two live prototypes, which pushes them apart.

    Args:
        prototypes: [K, M].
        alive: [K] bool, which slots hold a prototype.
        gate: [K, K] `Gates.pair`.
    """
    check_alive(alive, len(prototypes))
    chex.assert_shape(gate, (len(alive), len(alive)))
    return -_mean_over(
        gate * squared_distances(prototypes, prototypes), jnp.triu(alive[:, None] & alive, k=1)
    )


def interpretable(distances: Array, alive: Array, gate: Array) -> Array:
    """Eq. 4: the mean squared distance from a live prototype to its nearest example in the batch.

    The arguments are those of `representative`.
    """
    chex.assert_shape(distances, (None, len(alive)))
    chex.assert_equal_shape([alive, gate])
    return _mean_over(gate * distances.min(axis=0), alive)
