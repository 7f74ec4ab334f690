"""The loop that DDPG and MARL share: explore for an episode, then learn from the replay buffer."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from protorail_jax.baselines import experience
from protorail_jax.baselines.experience import Experience, Tally
from protorail_jax.baselines.learner import Learner, Problem
from protorail_jax.core.arrays import Array, Numeric
from protorail_jax.learning.examples import Examples


class Transitions(NamedTuple):
    """[B] rows of the buffer, with what the examples say of them."""

    rows: Experience
    summary: Array  # [B, F]
    next_summary: Array  # [B, F]
    size: Array  # [B] 0 for an agent that sat out
    reward: Array  # [B] for each unit of size, so that one network serves small and large agents
    discount: Array  # [B] 0 where the agent acts no more


class _Carry(NamedTuple):
    params: Any
    target: Any
    moments: Any
    price: Array
    buffer: Experience


@dataclasses.dataclass(frozen=True)
class OffPolicy(Learner):
    steps: int = 1500
    batch_size: int = 128
    learning_rate: float = 0.003
    price: float = 3.0  # of harm, in the reward; MARL's λ at the start
    discount: float = 0.5
    target_rate: float = 0.02  # how fast the target networks follow
    steps_per_episode: int = 10
    episode_length: int = 4
    team_size: int = 1  # agents whose values and rewards are summed in the loss

    def init(self, key: jax.Array, summary: Array, row: Experience) -> Any:
        raise NotImplementedError

    def explore(self, params: Any, key: Array, summary: Array, previous: Array, done: Array) -> Array:
        """[N] actions, when the share `done` of training has passed."""
        raise NotImplementedError

    def loss(self, params: Any, target: Any, batch: Transitions) -> Array:
        raise NotImplementedError

    def next_price(self, price: Array, tally: Tally, budget: Numeric) -> Array:
        return price

    def _transitions(self, examples: Examples, rows: Experience, price: Array) -> Transitions:
        size = examples.size[rows.time, rows.entity]
        acts_again = examples.size[rows.next_time, rows.entity] > 0
        summary, next_summary = (examples.summary[time, rows.entity] for time in (rows.time, rows.next_time))
        reward = (rows.benefit - price * rows.harm) / jnp.where(size > 0, size, 1)
        return Transitions(rows, summary, next_summary, size, reward, self.discount * acts_again)

    def train(self, key: Array, problem: Problem) -> Any:
        episodes = -(-self.steps // self.steps_per_episode)
        optimiser = experience.adam(self.learning_rate, self.steps)

        def one_round(number: Array, carry: _Carry) -> _Carry:
            episode_key, train_key = jax.random.split(jax.random.fold_in(key, number + 1))

            def behave(key: Array, summary: Array, previous: Array) -> Array:
                return self.explore(carry.params, key, summary, previous, number / episodes)

            steps, tally = experience.episode(problem, behave, episode_key, self.episode_length)
            buffer = experience.remember(carry.buffer, number, steps)
            price = self.next_price(carry.price, tally, problem.budget)

            def update(nets: Any, key: Array) -> tuple[Any, None]:
                params, target, moments = nets
                rows = experience.recall(buffer, number + 1, key, self.batch_size, self.team_size)
                gradient = jax.grad(self.loss)(
                    params, target, self._transitions(problem.examples, rows, price)
                )
                updates, moments = optimiser.update(gradient, moments)
                params = optax.apply_updates(params, updates)
                return (params, optax.incremental_update(params, target, self.target_rate), moments), None

            keys = jax.random.split(train_key, self.steps_per_episode)
            params, target, moments = jax.lax.scan(update, carry[:3], keys)[0]
            return _Carry(params, target, moments, price, buffer)

        blank = experience.blank_episode(problem, self.episode_length)
        row = jax.tree.map(lambda field: field[0, :1], blank)
        params = self.init(jax.random.fold_in(key, 0), problem.examples.summary[0, :1], row)
        buffer = experience.empty_buffer(blank, episodes)
        start = _Carry(params, params, optimiser.init(params), jnp.float32(self.price), buffer)
        return jax.lax.fori_loop(0, episodes, one_round, start).params
