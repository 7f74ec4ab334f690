"""What the learners that act in a simulator share, in any domain: DAgger, DDPG, MARL and grid search."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from protorail_jax.baselines.environment import Environment
from protorail_jax.core.arrays import Array, Numeric
from protorail_jax.core.devices import jit_small_steps, sharded_vmap
from protorail_jax.learning.examples import Examples
from protorail_jax.model.encoders import Observation

NO_ACTION = -1.0  # the previous action of an agent that has had none


class Problem(NamedTuple):
    examples: Examples
    environment: Environment | None = None
    budget: Numeric = 0.001  # the share of events in exposure that may be risked


@dataclasses.dataclass(frozen=True)
class Learner:
    """`train` and `act` are pure, and written for one seed. Hashable, so that equal learners compile once."""

    def train(self, key: Array, problem: Problem) -> Any:
        """The parameters."""
        raise NotImplementedError

    def act(self, params: Any, observation: Observation, previous: Array) -> Array:
        """[B] actions in [0, 1]. `previous` [B] is each agent's own last action, or NO_ACTION."""
        raise NotImplementedError

    def fit(self, problem: Problem, seeds: Sequence[int]) -> Any:
        """Parameters with a leading seed axis."""
        return _fit(self, np.asarray(seeds, np.int32), problem)


@jit_small_steps(static="learner")
def _fit(learner: Learner, seeds: Array, problem: Problem) -> Any:
    return sharded_vmap(lambda seed, shared: learner.train(jax.random.key(seed), shared))(seeds, problem)
