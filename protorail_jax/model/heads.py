"""Heads: from an embedding and its distances to the prototypes, to the logit of a rate."""

import dataclasses
from typing import ClassVar

import chex
import jax
import jax.numpy as jnp

from protorail_jax.core.arrays import Array, Tree, namespace

# Distances in the bounded embedding are small; this lets weights of order 1 span the logits that rates need.
WEIGHT_SCALE = 16.0
LEVEL_SCALE = 4.0  # likewise in the mixture, where a rare kind has few examples to steady its weights


@dataclasses.dataclass(frozen=True)
class Head:
    """The base of all heads: maps embeddings and their distances to logits. The model adds a bias."""

    has_prototypes: ClassVar[bool] = True  # without them K is 0, and the loss is imitation alone

    def init(self, key: Array, embedding_size: int, alive: Array) -> Tree:
        """Returns the first weights: an array, or nested dicts of arrays."""
        raise NotImplementedError

    def logits(self, weights: Tree, embeddings: Array, distances: Array, alive: Array) -> Array:
        """Returns [B] logits from [B, M] embeddings, [B, K] squared distances and the [K] bool `alive`."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class AdditiveHead(Head):
    """A head whose logit is one term for each prototype, linear in that prototype's [K, ...] weights.

    Such a head can say what each prototype adds to a rate, and can follow a merge or a split.
    """

    def contributions(self, weights: Array, embeddings: Array, distances: Array, alive: Array) -> Array:
        """[..., K] the terms; with the bias they sum to the logit. NumPy arrays stay on the host."""
        raise NotImplementedError

    def inherited(self, parents: Array) -> Array:
        """The first weights of a prototype that is merged from two `parents`, or split off from one."""
        raise NotImplementedError

    def logits(self, weights: Array, embeddings: Array, distances: Array, alive: Array) -> Array:
        return self.contributions(weights, embeddings, distances, alive).sum(axis=-1)


@dataclasses.dataclass(frozen=True)
class QuadraticHead(AdditiveHead):
    """Eq. 5 and 9: a linear layer over the similarities, which is one quadratic in the embedding (Eq. 10)."""

    def init(self, key: Array, embedding_size: int, alive: Array) -> Array:
        return 0.02 * jax.random.normal(key, alive.shape) * alive

    def contributions(self, weights: Array, embeddings: Array, distances: Array, alive: Array) -> Array:
        chex.assert_equal_shape([weights, alive], custom_message="Give the head that was trained.")
        return -WEIGHT_SCALE * weights * alive * distances

    def inherited(self, parents: Array) -> Array:
        return parents.sum() * (len(parents) > 1)  # a new term weighs 0, so that a split changes no action


@dataclasses.dataclass(frozen=True)
class MixtureHead(AdditiveHead):
    """Each prototype has a quadratic of its own, and an example mixes those that it is near.

    Prototype k gives level + slope · h − curvature × |h − pₖ|², from its [M + 2] weights in that order.
    """

    sharpness: float = 200.0  # a prototype weighs exp(−sharpness × squared distance) in the mix

    def init(self, key: Array, embedding_size: int, alive: Array) -> Array:
        """All start with one slope, so that a rare prototype gains from what others teach the encoder."""
        return jnp.tile(jnp.pad(jnp.full(embedding_size, 0.5), 1), (len(alive), 1))

    def shares(self, distances: Array, alive: Array) -> Array:
        """[..., K] each prototype's weight in the mix. They sum to 1."""
        xp = namespace(distances, alive)
        distances = xp.where(alive, distances, xp.inf)
        nearness = xp.exp(self.sharpness * (distances.min(axis=-1, keepdims=True) - distances))
        return nearness / nearness.sum(axis=-1, keepdims=True)

    def contributions(self, weights: Array, embeddings: Array, distances: Array, alive: Array) -> Array:
        level, slope, curvature = weights[:, 0], weights[:, 1:-1], weights[:, -1]
        own = LEVEL_SCALE * (level + embeddings @ slope.T - curvature * distances)
        return self.shares(distances, alive) * own

    def inherited(self, parents: Array) -> Array:
        return parents.mean(axis=0)


@dataclasses.dataclass(frozen=True)
class LinearHead(Head):
    """No prototypes: a linear layer on the embedding, as in plain behaviour cloning."""

    has_prototypes = False

    def init(self, key: Array, embedding_size: int, alive: Array) -> Array:
        return jnp.zeros(embedding_size)

    def logits(self, weights: Array, embeddings: Array, distances: Array, alive: Array) -> Array:
        return WEIGHT_SCALE * embeddings @ weights


QUADRATIC = QuadraticHead()
HEADS = {"mixture": MixtureHead, "quadratic": QuadraticHead, "linear": LinearHead}
