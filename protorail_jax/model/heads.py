"""Heads: from an embedding and its distances to the prototypes, to the logit of a rate."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from protorail_jax.core.arrays import Array, Tree

# Distances in the bounded embedding are small; this lets weights of order 1 span the logits that rates need.
WEIGHT_SCALE = 16.0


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
class QuadraticHead(Head):
    """Eq. 5: a linear layer over the similarities, which is a quadratic form in the embedding (Eq. 10)."""

    def init(self, key: Array, embedding_size: int, alive: Array) -> Array:
        return 0.02 * jax.random.normal(key, alive.shape) * alive

    def contributions(self, weights: Array, distances: Array, alive: Array) -> Array:
        """[..., K] the terms of Eq. 9; with the bias they sum to the logit."""
        return -WEIGHT_SCALE * weights * alive * distances

    def logits(self, weights: Array, embeddings: Array, distances: Array, alive: Array) -> Array:
        return self.contributions(weights, distances, alive).sum(axis=-1)


@dataclasses.dataclass(frozen=True)
class LinearHead(Head):
    """No prototypes: a linear layer on the embedding, as in plain behaviour cloning."""

    has_prototypes = False

    def init(self, key: Array, embedding_size: int, alive: Array) -> Array:
        return jnp.zeros(embedding_size)

    def logits(self, weights: Array, embeddings: Array, distances: Array, alive: Array) -> Array:
        return WEIGHT_SCALE * embeddings @ weights


QUADRATIC = QuadraticHead()
HEADS = {"quadratic": QuadraticHead, "linear": LinearHead}
