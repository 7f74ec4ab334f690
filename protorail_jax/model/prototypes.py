"""Prototype distances, and the policy over them in both of the paper's forms."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from protorail_jax.core.arrays import Array, Tree
from protorail_jax.model.encoders import Encoder, Observation
from protorail_jax.model.heads import QUADRATIC, WEIGHT_SCALE, Head


class Params(NamedTuple):
    """The model's trainable parameters."""

    encoder: Tree  # the linen variables
    prototypes: Array  # [K, M]
    weights: Tree  # of the head; for the quadratic one [K], the paper's b_k over WEIGHT_SCALE
    bias: Array  # []


def params_of(parameters: dict[str, Tree]) -> Params:
    """The trainable part of a policy's `parameters`, which also hold `alive`."""
    return Params(*(parameters[name] for name in Params._fields))


class Outputs(NamedTuple):
    """All that the model computes for B examples."""

    embedding: Array  # [B, M]
    distances: Array  # [B, K] squared, to each prototype slot
    prototype: Array  # [B] the nearest live slot; 0 for a head without prototypes
    logit: Array  # [B]
    rate: Array  # [B] before any caution


class Quadratic(NamedTuple):
    """logit(h) = curvature · |h|² + linear · h + constant."""

    curvature: Array  # []
    linear: Array  # [M]
    constant: Array  # []


def embed(encoder: Encoder, params: Params, observation: Observation) -> Array:
    """Runs `encoder` with `params.encoder` on an `observation`, and returns the [B, M] embeddings f(τ)."""
    chex.assert_rank(observation.summary, 2)
    return jnp.asarray(encoder.apply(params.encoder, observation))


def squared_distances(embeddings: Array, prototypes: Array) -> Array:
    """Returns [..., K] squared Euclidean distances from [..., M] embeddings to [K, M] prototypes."""
    chex.assert_shape(prototypes, (None, embeddings.shape[-1]))
    return jnp.square(embeddings[..., None, :] - prototypes).sum(axis=-1)


def check_alive(alive: Array, slots: int) -> None:
    """Asserts that `alive` has a bool for each of the prototype `slots`."""
    chex.assert_shape(alive, (slots,))
    chex.assert_type(alive, bool)


def nearest(distances: Array, alive: Array) -> Array:
    """Returns [...] the slot of the closest live prototype.

    Args:
        distances: [..., K] from `squared_distances`.
        alive: [K] bool, which slots hold a prototype.
    """
    check_alive(alive, distances.shape[-1])
    return jnp.argmin(jnp.where(alive, distances, jnp.inf), axis=-1)


def outputs_of(params: Params, alive: Array, embeddings: Array, head: Head) -> Outputs:
    """The model from [B, M] `embeddings` onward."""
    check_alive(alive, len(params.prototypes))
    distances = squared_distances(embeddings, params.prototypes)
    logit = params.bias + head.logits(params.weights, embeddings, distances, alive)
    chex.assert_shape(logit, embeddings.shape[:-1])
    prototype = nearest(distances, alive) if len(alive) else jnp.zeros(logit.shape, int)
    return Outputs(embeddings, distances, prototype, logit, jax.nn.sigmoid(logit))


def forward(encoder: Encoder, head: Head, params: Params, alive: Array, observation: Observation) -> Outputs:
    """Runs the whole model. `alive` [K] says which slots hold a prototype."""
    return outputs_of(params, alive, embed(encoder, params, observation), head)


def rates(params: Params, alive: Array, embeddings: Array, head: Head = QUADRATIC) -> Array:
    """Returns the policy's [...] rates in [0, 1]: the sigmoid of the head's logits (Eq. 5 by default).

    Args:
        alive: [K] bool, which slots hold a prototype.
        embeddings: [..., M] from `embed`.
        head: The head that `params` were trained with.
    """
    return outputs_of(params, alive, embeddings, head).rate


def quadratic_form(params: Params, alive: Array) -> Quadratic:
    """Folds the quadratic head of `params` and its `alive` [K] prototypes into one form (Eq. 10)."""
    check_alive(alive, len(params.prototypes))
    b = WEIGHT_SCALE * params.weights * alive
    return Quadratic(
        curvature=-b.sum(),
        linear=2 * (b[:, None] * params.prototypes).sum(axis=0),
        constant=params.bias - (b * jnp.square(params.prototypes).sum(axis=-1)).sum(),
    )


def quadratic_rates(form: Quadratic, embeddings: Array) -> Array:
    """Returns the same [...] rates as `rates`, from a `quadratic_form` and [..., M] embeddings."""
    chex.assert_shape(form.linear, embeddings.shape[-1:])
    return jax.nn.sigmoid(((form.curvature * embeddings + form.linear) * embeddings).sum(-1) + form.constant)
