"""Eq. 7: adversarial imitation, with a discriminator on (history, action) pairs.

An action does not change the history that follows, so the two occupancy measures differ only in the action
given the history. The policy can then follow the discriminator's own gradient, with no rollouts.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from protorail_jax.core.arrays import Array
from protorail_jax.learning.examples import Batch
from protorail_jax.learning.objectives import Objective
from protorail_jax.model.mlp import Mlp

_EDGE = 0.005  # an expert's action of 0 or 1 has no logit


class Discriminator(NamedTuple):
    params: Any
    optimiser: Any
    key: jax.Array  # raw key data, for the policy's next noise


@dataclasses.dataclass(frozen=True)
class Adversarial(Objective):
    """Eq. 7: the policy learns to fool a discriminator that tells its actions from the expert's.

    Both sides' logits get the same noise, or the discriminator would always recognise a deterministic policy.
    """

    noise: float = 0.7  # its standard deviation, in logits
    learning_rate: float = 0.01  # of the discriminator

    # It learns a VM's usual load, which lies below its mean, so it needs more caution than cloning.
    caution_range = (0.8, 64.0)

    @property
    def _adam(self) -> optax.GradientTransformation:
        return optax.adam(self.learning_rate, b1=0.5, b2=0.99)

    def _expert_odds(self, params: Any, logits: Array, batch: Batch, key: Array) -> Array:
        """[B] the log odds that these actions are the expert's."""
        noisy = logits + self.noise * jax.random.normal(key, logits.shape)
        return jnp.asarray(Mlp().apply(params, batch.observation.summary, noisy))[:, 0]

    def init(self, key: Array, batch: Batch) -> Discriminator:
        params_key, key = jax.random.split(key)
        params = Mlp().init(params_key, batch.observation.summary, batch.target)
        return Discriminator(params, self._adam.init(params), jax.random.key_data(key))

    def update(self, state: Discriminator, logits: Array, batch: Batch, key: Array) -> Discriminator:
        noise_key, key = jax.random.split(key)
        expert = jax.scipy.special.logit(jnp.clip(batch.target, _EDGE, 1 - _EDGE))

        def confusion(params: Any) -> Array:
            # One draw of noise for both, so that the gradient vanishes where the policy is the expert.
            real, made = (self._expert_odds(params, side, batch, noise_key) for side in (expert, logits))
            return jnp.mean(jax.nn.softplus(-real) + jax.nn.softplus(made))

        updates, optimiser = self._adam.update(jax.grad(confusion)(state.params), state.optimiser)
        return Discriminator(optax.apply_updates(state.params, updates), optimiser, jax.random.key_data(key))

    def per_example(self, state: Discriminator, logits: Array, batch: Batch) -> Array:
        """The non-saturating form, which has the fixed point of Eq. 7 and a gradient far from it."""
        odds = self._expert_odds(state.params, logits, batch, jax.random.wrap_key_data(state.key))
        return jax.nn.softplus(-odds)
