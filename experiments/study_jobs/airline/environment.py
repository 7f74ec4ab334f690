"""The airline domain for the interactive learners: every carrier is an agent, and a step is a quarter."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from protorail_jax.baselines.environment import Feedback, Scene
from protorail_jax.core.arrays import Array, Numeric

from .simulator import Market, settle


class AirlineEnvironment(NamedTuple):
    """The reward is §4.2's: profit − cost. The state is the step, since no action changes a later quarter."""

    market: Market  # [T, E]
    dollars: Numeric  # [] the unit of rewards

    def _scene(self, time: Array) -> Scene:
        carriers = self.market.boardings.shape[1]
        return Scene(time, jnp.arange(carriers), jnp.zeros((carriers, 0)))

    def reset(self, key: Array) -> tuple[Array, Scene]:
        time = jax.random.randint(key, (), 0, len(self.market.boardings))
        return time, self._scene(time)

    def step(self, state: Array, action: Array) -> tuple[Array, Scene, Feedback]:
        market = jax.tree.map(lambda table: jnp.asarray(table)[state], self.market)
        denied, cost, profit = settle(market, action)
        time = (state + 1) % len(self.market.boardings)
        feedback = Feedback(profit / self.dollars, cost / self.dollars, denied.sum(), market.boardings.sum())
        return time, self._scene(time), feedback
