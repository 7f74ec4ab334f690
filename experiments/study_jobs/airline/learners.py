"""Learners on a table of examples. Imitation is the one trainer, with a linear head on the encoder.

`bc` is that with Eq. 6 or another loss, `gail` with Eq. 7, and `lstm` with an LSTM and squared error.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from protorail_jax.baselines.learner import NO_ACTION, Learner, Problem
from protorail_jax.core.arrays import Array
from protorail_jax.core.devices import jit_small_steps
from protorail_jax.learning.examples import UsageSequences
from protorail_jax.learning.trainer import Trainer, init_seeds, train_until
from protorail_jax.model import prototypes
from protorail_jax.model.encoders import Observation
from protorail_jax.model.prototypes import Params


@dataclasses.dataclass(frozen=True)
class Imitator(Learner):
    trainer: Trainer

    def fit(self, problem: Problem, seeds: Sequence[int]) -> Params:
        states, gates = init_seeds(self.trainer, seeds, problem.examples)
        return train_until(self.trainer, states, gates, self.trainer.steps, problem.examples).params

    def act(self, params: Params, observation: Observation, previous: Array) -> Array:
        embeddings = prototypes.embed(self.trainer.encoder, params, observation)
        return prototypes.rates(params, np.zeros(0, bool), embeddings, self.trainer.head)


def actions(
    learner: Learner, params: Any, summary: Array, present: Array, sequences: UsageSequences | None = None
) -> np.ndarray:
    """[S, T, E] along a [T, E, F] table, in which entities act where they are `present` [T, E]."""
    table = jax.device_put((summary, present, sequences))
    seeds = range(len(jax.tree.leaves(params)[0]))
    return np.stack([_act_along(learner, params, seed, *table) for seed in seeds])


@jit_small_steps(static="learner")
def _act_along(
    learner: Learner, params: Any, seed: Array, summary: Array, present: Array, sequences: Any
) -> Array:
    own, entities = jax.tree.map(lambda leaf: leaf[seed], params), jnp.arange(summary.shape[1])

    def at(previous: jax.Array, time: Array) -> tuple[jax.Array, Array]:
        sequence = None if sequences is None else sequences.gather(jnp.full_like(entities, time), entities)
        action = learner.act(own, Observation(summary[time], sequence), previous)
        return jnp.where(present[time], action, NO_ACTION), action

    return jax.lax.scan(at, jnp.full(len(entities), NO_ACTION), jnp.arange(len(summary)))[1]
